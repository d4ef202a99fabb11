from daybreak_engine.kv_agent.calls import BATCH_BYTES
from daybreak_engine.worker.kv_transfer.call_sizes import CALL_BYTES, CallSizes


def test_calls_shrink_after_a_slowed_one_and_double_back_to_the_full_size():
    sizes, seen = CallSizes(parts=2), []
    for was_slowed in (False, True, False, False, False, False, False):
        seen.append((sizes.next_size(True) / 2 / BATCH_BYTES, sizes.max_in_flight(True)))
        assert (sizes.next_size(False), sizes.max_in_flight(False)) == (2 * CALL_BYTES, 2)
        sizes.record(sizes.next_size(True), was_slowed)
    assert seen == [(8, 2), (8, 2), (1, 1), (2, 1), (4, 1), (8, 2), (8, 2)]


def test_small_calls_do_not_show_that_the_host_has_recovered():
    sizes = CallSizes(copies=4)
    sizes.record(CALL_BYTES, True)
    sizes.record(BATCH_BYTES - 1, False)
    assert (sizes.next_size(True), sizes.max_in_flight(True)) == (BATCH_BYTES, 4)
