"""The collectives that layers use, on torch.distributed."""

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
class Stopwatch:
    seconds: float = 0.0

    @contextmanager
    def running(self) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self.seconds += time.perf_counter() - start


@dataclass(frozen=True)
class Group:
    """Some ranks, of which this is number `index`. One rank alone needs no handle, and no collective."""

    size: int = 1
    index: int = 0
    handle: dist.ProcessGroup | None = None
    waiting: Stopwatch = field(default_factory=Stopwatch)

    def gather(self, x: Tensor) -> Tensor:
        """[ranks, ...]: every rank's `x`."""
        out = x.new_empty(self.size, *x.shape)
        with self.waiting.running():
            dist.all_gather(list(out), x.contiguous(), self.handle)
        return out

    def join(self, x: Tensor, widths: Sequence[int]) -> Tensor:
        """Every rank's columns, side by side."""
        parts = self.gather(F.pad(x, (0, max(widths) - x.shape[1])))
        return torch.cat([part[:, :width] for part, width in zip(parts, widths, strict=True)], dim=1)

    def sum(self, *xs: Tensor) -> Tensor:
        """The sum over the ranks of each of `xs`, side by side, in one collective."""
        x = torch.cat(xs, dim=1)
        # A ring adds in an order that depends on a value's place in the batch. Two terms have but one.
        if x.is_cpu and self.size > 2:
            return reduce(torch.add, self.gather(x).unbind())
        with self.waiting.running():
            dist.all_reduce(x, group=self.handle)
        return x

    def swap(self, x: Tensor) -> Tensor:
        """Entry r of the first dimension goes to rank r, and entry r of the result comes from it."""
        return self.start_swap(x, [1] * self.size, [1] * self.size)()

    def start_swap(self, x: Tensor, sent: list[int], received: list[int]) -> Callable[[], Tensor]:
        """The same with runs of any length. It goes on beside other work, until its result is asked for."""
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
