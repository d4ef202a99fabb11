"""Wraps the collectives that layers use: all-reduce, all-gather, all-to-all, send and receive."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import reduce

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor


@dataclass
class WaitTimer:
    """Accumulates the seconds spent inside its `running` context."""

    seconds: float = 0.0

    @contextmanager
    def running(self) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self.seconds += time.perf_counter() - start


@dataclass(frozen=True)
class GroupCoordinator:
    """Runs collectives among a group of `size` ranks, in which this rank is number `rank_in_group`.

    The default is a group of one, which has no process group, so callers must skip its collectives. Time
    spent waiting is added to `waiting`.
    """

    size: int = 1
    rank_in_group: int = 0
    handle: dist.ProcessGroup | None = None
    waiting: WaitTimer = field(default_factory=WaitTimer)

    def all_gather(self, x: Tensor) -> Tensor:
        """Return every rank's `x`, stacked along a new first dimension."""
        out = x.new_empty(self.size, *x.shape)
        with self.waiting.running():
            dist.all_gather(list(out), x.contiguous(), self.handle)
        return out

    def all_gather_columns(self, x: Tensor, widths: Sequence[int]) -> Tensor:
        """Return every rank's `x` concatenated along the columns.

        `widths` has each rank's number of columns.
        """
        parts = self.all_gather(F.pad(x, (0, max(widths) - x.shape[1])))
        return torch.cat([part[:, :width] for part, width in zip(parts, widths, strict=True)], dim=1)

    def all_reduce(self, *xs: Tensor) -> Tensor:
        """Concatenate `xs` along the columns, and return the result's sum over all ranks."""
        x = torch.cat(xs, dim=1)
        # A ring all-reduce adds in an order that depends on a value's place in the batch, which would break
        # batch invariance. So the CPU gathers, and adds in rank order. With two ranks the order cannot
        # matter.
        if x.is_cpu and self.size > 2:
            return reduce(torch.add, self.all_gather(x).unbind())
        with self.waiting.running():
            dist.all_reduce(x, group=self.handle)
        return x

    def all_to_all(self, x: Tensor) -> Tensor:
        """Send `x[r]` to rank r, and return a tensor whose entry r came from rank r."""
        return self.start_all_to_all(x, [1] * self.size, [1] * self.size)()

    def start_all_to_all(self, x: Tensor, sent: list[int], received: list[int]) -> Callable[[], Tensor]:
        """Start an asynchronous all-to-all, and return a function that waits for its result.

        `sent[r]` rows of `x` go to rank r, and `received[r]` rows come from it.
        """
        out = x.new_empty(sum(received), *x.shape[1:])
        work = dist.all_to_all_single(out, x.contiguous(), received, sent, self.handle, async_op=True)

        def result() -> Tensor:
            with self.waiting.running():
                work.wait()
            return out

        return result

    def send(self, x: Tensor, target: int) -> None:
        assert self.handle is not None
        with self.waiting.running():
            self.handle.send([x], target, 0).wait()

    def receive(self, out: Tensor, source: int) -> Tensor:
        assert self.handle is not None
        with self.waiting.running():
            self.handle.recv([out], source, 0).wait()
        return out
