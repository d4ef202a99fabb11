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
