import random

from daybreak_engine.runner.step_shapes import profile_run_steps


def test_the_profile_run_has_the_largest_steps_and_each_is_one_that_could_be_scheduled():
    draw = random.Random(0)
    for _ in range(300):
        rows, sequences, longest = (draw.randint(1, most) for most in (600, 40, 300))
        page, widest = draw.choice([32, 128]), min(rows, sequences)
        steps = profile_run_steps(rows, sequences, longest, page)
        assert {(sum(map(len, spans)), len(spans)) for spans in steps} == {
            (min(rows, longest), 1),
            (min(rows, widest * longest), widest),
            (widest, widest),
            (1, 1),
        }
        for spans in steps:
            places = [place for span in spans for place in span]
            assert places == sorted(set(places))
            assert all(span and span.start % page + len(span) <= longest for span in spans)
