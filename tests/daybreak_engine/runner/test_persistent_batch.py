"""Tests the rows and input buffers that a runner keeps between steps."""

import numpy as np
import pytest

from daybreak_engine.runner.persistent_batch import PersistentBatch, SequenceSpan, StepShape, step_of
from daybreak_engine.scheduler.step import SchedulerOutput
from daybreak_engine.staging import HOST, Staging

SPARE_PAGE = 9


def test_padding_writes_to_the_spare_page_even_after_a_step_that_failed(monkeypatch):
    staging = Staging(HOST)
    batch = PersistentBatch(8, 2, 4, {}, staging, spare=(SPARE_PAGE, 0))
    batch.fill(step_of([SequenceSpan([1], 0, [3]), SequenceSpan([1], 0, [5])]))
    first_alone = SchedulerOutput(decoding=np.array([[0], [0], [1], [1]], np.int32))

    def out_of_memory(*_):
        raise MemoryError

    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(staging, "upload", out_of_memory)
        batch.fill(first_alone, padding=1)
    batch.fill(first_alone, padding=1)
    assert batch.forward_batch(StepShape(2, 2, 2)).page_table[:, 0].tolist() == [3, SPARE_PAGE]


def test_the_page_table_for_context_parallel_writes_is_kept_up_to_date_in_place():
    batch = PersistentBatch(8, 2, 1000, {}, Staging(HOST), spare=(SPARE_PAGE, 0), context=(1, 2))
    table = batch.forward_batch(StepShape(2, 2, 2)).write_page_table  # As a captured graph holds it.
    batch.fill(step_of([SequenceSpan([1], 0, [3, 4]), SequenceSpan([1], 0, [5, 6])]))
    assert table[:, :4].tolist() == [[SPARE_PAGE, 3, SPARE_PAGE, 4], [SPARE_PAGE, 5, SPARE_PAGE, 6]]
    table[:, 6:] = -1  # No step may touch what lies beyond the contexts.
    new_page, second_alone = np.array([[1], [2], [7]], np.int32), np.array([[1], [0], [1], [1]], np.int32)
    batch.fill(SchedulerOutput(new_pages=new_page, decoding=second_alone), padding=1)
    assert table[0, :6].tolist() == [SPARE_PAGE, 5, SPARE_PAGE, 6, SPARE_PAGE, 7]
    assert table[1, :4].tolist() == [SPARE_PAGE] * 4 and (table[:, 6:] == -1).all()
