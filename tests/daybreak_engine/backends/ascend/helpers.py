import os
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import torch

from daybreak_engine.backends.ascend.metadata import PAGE_TOKENS
from daybreak_engine.runner.persistent_batch import SequenceSpan
from testkit.engine import make_runner, random_tokens
from tests.daybreak_engine.backends.ascend.check.wheel import unpacked

LIMITS = {"max_num_batched_tokens": 64, "max_model_len": 512, "max_num_seqs": 8}
# Each step gives the number of rows for each of three sequences. The first sequence crosses a page boundary
# in decode, and grows far longer than the test checkpoints' top-k.
PREFILL = [(45, 19, 0), (60, 1, 3), (20, 0, 0)]
DECODE = [(1, 1, 1)] * 5


def runner_on(device, folder, **options):
    """Return a model runner on "npu", or on the reference backend on the CPU for "reference"."""
    place = {"device": "npu"} if device == "npu" else {"backend": "reference"}
    return make_runner(folder, **place | LIMITS | options)


def with_checked_npu():
    """Return a PYTHONPATH under which a subprocess with `--device npu` uses the simulated NPU."""
    unpacked()
    here = Path(__file__).parent
    return os.pathsep.join(map(str, (here / "check" / "site", here.parents[3])))


class Sequences:
    """Advances several sequences of fixed random tokens through a runner. Their pages are interleaved."""

    def __init__(self, runner, count=3):
        self._runner, self._lengths = runner, [0] * count
        self._tokens = [np.array(random_tokens(256, seed), np.int32) for seed in range(count)]
        self.pages = np.arange(256 // runner.page_tokens * count, dtype=np.int32)[::-1].reshape(-1, count).T

    def run(self, steps):
        """Run the steps, and return the logits of every row."""
        return torch.cat([self._runner.logits(self.chunks(step)) for step in steps])

    def chunks(self, step):
        chunks = []
        for number, rows in enumerate(step):
            if rows:
                start, end = self._lengths[number], self._lengths[number] + rows
                slot = len(step) - 1 - number if self._runner.num_slots else 0
                chunks.append(SequenceSpan(self._tokens[number][start:end], start, self.pages[number], slot))
                self._lengths[number] = end
        return chunks


def worst_median(rows):
    """Return the largest median error of any group of rows, given the row errors of `PREFILL + DECODE`.

    Rows are grouped by phase, by step, by sequence within a phase, and by page. A single row may be far off
    where rounding selects another expert or key, but a whole group must not be.
    """
    groups, lengths, errors = defaultdict(list), Counter(), iter(rows)
    for number, step in enumerate(PREFILL + DECODE):
        phase = "prefill" if number < len(PREFILL) else "decode"
        for sequence in np.repeat(range(len(step)), step):
            error, page = next(errors), lengths[sequence] // PAGE_TOKENS
            lengths[sequence] += 1
            for group in (phase, f"step {number}", f"{phase} of {sequence}", f"page {page} of {sequence}"):
                groups[group].append(error)
    return torch.stack([torch.stack(group).median() for group in groups.values()]).max()


def errors(actual, expected):
    """Return each row's relative L2 error."""
    return (actual - expected).norm(dim=-1) / expected.norm(dim=-1)
