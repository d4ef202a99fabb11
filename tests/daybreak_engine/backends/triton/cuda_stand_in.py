"""Fakes `torch.cuda` for Triton's interpreter.

Like real CUDA graphs, the fake graphs replay the captured launches without running the model's Python code.
"""

from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.daybreak_engine.backends.streams import Event, Streams


class Graph(TorchDispatchMode):
    def __init__(self, streams):
        super().__init__()
        self._streams, self._launches, self._capture = streams, [], ExitStack()

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        launch = partial(func, *args, **kwargs or {})
        assert func is not torch.ops.aten.lift_fresh.default, "A graph cannot upload from the host."
        if func._schema.is_mutable:
            self._launches.append(launch)
            return args[0]
        result = launch()
        # Poison new memory, so that reading it before a write changes the result.
        if func is torch.ops.aten.empty.memory_format:
            self._launches.append(partial(result.fill_, torch.nan if result.is_floating_point() else 99))
        elif not func.is_view:
            self._launches.append(
                lambda: list(map(torch.Tensor.copy_, *map(tree_leaves, (result, launch()))))
            )
        return result

    def capture_begin(self, pool, capture_error_mode):
        from triton.runtime.interpreter import InterpretedFunction

        def keep(*args, run=InterpretedFunction.run, **options):
            self._launches.append(partial(run, *args, **options))

        self._capture.enter_context(patch.object(InterpretedFunction, "run", keep))
        self._capture.enter_context(self._streams.capturing())
        self._capture.enter_context(self)

    def capture_end(self):
        self._capture.close()

    def replay(self):
        self._streams.current.enqueue(lambda: [launch() for launch in self._launches])


def cuda():
    """Return a fake `torch.cuda`. Its `streams` lists the host's waits."""

    def nothing(*_):
        return 0

    streams = Streams()
    idle = "current_device set_device empty_cache reset_peak_memory_stats max_memory_reserved memory_reserved"
    return SimpleNamespace(
        **dict.fromkeys([*idle.split(), "graph_pool_handle"], nothing),
        streams=streams,
        Stream=lambda *_: streams.new("second"),
        Event=partial(Event, streams),
        current_stream=lambda _: streams.current,
        stream=streams.using,
        mem_get_info=lambda _: (64 << 20, 64 << 20),
        CUDAGraph=partial(Graph, streams),
    )
