import os
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import torch

from daybreak_core.sampling_params import SamplingParams
from daybreak_engine.backends.ascend.metadata import PAGE_TOKENS
from daybreak_engine.scheduler.step import ScheduledRequest
from testkit.engine import make_runner, random_tokens
from tests.daybreak_engine.backends.ascend.check.wheel import unpacked

LIMITS = {"max_num_batched_tokens": 64, "max_model_len": 512, "max_num_seqs": 8}
# Each step's rows by sequence. The first crosses a page in decode, and goes far past the fixtures' top-k.
PREFILL = [(45, 19, 0), (60, 1, 3), (20, 0, 0)]
DECODE = [(1, 1, 1)] * 5


def runner_on(device, folder, **options):
    """`device` is "npu", or "reference" for the CPU."""
    place = {"device": "npu"} if device == "npu" else {"backend": "reference"}
    return make_runner(folder, **place | LIMITS | options)


def with_checked_npu():
    """A PYTHONPATH under which a command that has `--device npu` gets the checked one."""
    unpacked()
    here = Path(__file__).parent
    return os.pathsep.join(map(str, (here / "check" / "site", here.parent.parent)))


class Sequences:
    """Some sequences in interleaved pages, which go on step by step over given tokens."""

    def __init__(self, runner, count=3):
        self._runner, self._lengths = runner, [0] * count
        self._tokens = [np.array(random_tokens(256, seed), np.int32) for seed in range(count)]
        self.pages = np.arange(256 // runner.page_tokens * count, dtype=np.int32)[::-1].reshape(-1, count).T

    def run(self, steps):
        """The logits of every row."""
        return torch.stack(
            [torch.tensor(row) for step in steps for row in self._runner.logits(self.chunks(step))]
        )

    def chunks(self, step):
        chunks = []
        for number, rows in enumerate(step):
            if rows:
                start, end = self._lengths[number], self._lengths[number] + rows
                slot = len(step) - 1 - number if self._runner.num_slots else None
                place = start, end, self.pages[number], slot
                chunks.append(
                    ScheduledRequest(
                        self._tokens[number], end, *place, SamplingParams(1), True, needs_prompt_logprobs=True
                    )
                )
                self._lengths[number] = end
        return chunks


def worst_median(rows):
    """Of the errors of PREFILL and then DECODE: by step, by sequence in either phase, and past a page's end.

    Where rounding flips a choice of experts or keys, that row is far off. No whole group may be.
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
    """Of each row, by its length."""
    return (actual - expected).norm(dim=-1) / expected.norm(dim=-1)
