"""Tests that a reply's deltas join to the same text, however it is cut into tokens and updates."""

from itertools import pairwise

import psutil
from hypothesis import given, settings
from hypothesis import strategies as st

from daybreak.v1.sequence_pb2 import Sampling, SequenceUpdate
from daybreak.v1.worker_stream_pb2 import OutputBatch
from daybreak_core.tokenizer.detokenizer import Detokenizer
from gateway.requests.prompts import Prompt
from gateway.streaming.output_processor import Choice

LETTERS = "ab é日🙂"


class Pieces:
    """Acts as a tokenizer in which token i is the reply's piece i."""

    def __init__(self, pieces):
        self.token_bytes = pieces.__getitem__


def cut_before_first_stop(text, stops):
    for end in range(1, len(text) + 1):
        if ending := [stop for stop in stops if stop and text[:end].endswith(stop)]:
            return text[: end - max(map(len, ending))], "stop"
    return text, "length"


def deltas_of(pieces, stops, spans, min_tokens=0):
    choice = Choice(Prompt([0]), Sampling(min_tokens=min_tokens), 0, Detokenizer(Pieces(pieces)), stops)
    for start, end in spans:
        reason = "length" if end == len(pieces) else ""
        if delta := choice.absorb(
            SequenceUpdate(offset=start, token_ids=range(start, end), finish_reason=reason)
        ):
            yield delta
        if choice.finish_reason:
            return


def cuts(draw, length):
    return [0, *sorted(draw(st.lists(st.integers(0, length)))), length]


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.sampled_from([*map(str.encode, LETTERS), b"\xf0\x9f", b"\xff"]), max_size=20).map(b"".join),
    st.lists(st.text(LETTERS, max_size=4), max_size=3),
    st.data(),
)
def test_joined_deltas_equal_the_whole_text(reply, stops, data):
    pieces = [reply[start:end] for start, end in pairwise(cuts(data.draw, len(reply)))]
    # Each update may repeat tokens that an earlier one gave.
    spans = [(data.draw(st.integers(0, start)), end) for start, end in pairwise(cuts(data.draw, len(pieces)))]
    deltas = list(deltas_of(pieces, stops, spans))

    text, reason = cut_before_first_stop(reply.decode(errors="replace"), stops)
    assert "".join(delta.text for delta in deltas) == text
    assert [delta.finish_reason for delta in deltas] == [None] * (len(deltas) - 1) + [reason]
    token_ids = [token_id for delta in deltas for token_id in delta.token_ids]
    assert token_ids == list(range(len(pieces) if reason == "length" else len(token_ids)))
    assert all(delta.offset == delta.token_ids[0] for delta in deltas if delta.token_ids)


def test_only_a_possible_start_of_a_stop_string_is_held_back():
    deltas = deltas_of([b"x", b"a", b"a", b"y"], ["ab"], [(i, i + 1) for i in range(4)])
    assert [delta.text for delta in deltas] == ["x", "", "a", "ay"]


def test_stop_strings_wait_for_min_tokens():
    (delta,) = deltas_of([b".", b"a", b".", b"b"], ["."], [(0, 4)], min_tokens=2)
    assert (delta.text, delta.token_ids) == (".a", [0, 1, 2])


def test_a_deltas_logprobs_do_not_keep_the_workers_whole_message_in_memory():
    choice = Choice(Prompt([0]), Sampling(), 0, Detokenizer(Pieces([b"a"])), ())
    batch, deltas = OutputBatch(), []
    batch.events.add().end.details = "x" * 200_000  # Stands for the other sequences' output.
    update = batch.events.add(update={"token_ids": [0], "logprobs": [{}]}).update
    before = psutil.Process().memory_info().rss
    for offset in range(2000):
        update.offset, update.logprobs[0].logprob = offset, -offset
        deltas.append(choice.absorb(OutputBatch.FromString(batch.SerializeToString()).events[1].update))
    assert psutil.Process().memory_info().rss - before < 2000 * 200_000 / 10
    assert [entry.logprob for delta in deltas for entry in delta.logprobs] == list(range(0, -2000, -1))
