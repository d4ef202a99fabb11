"""Fakes `torch.npu`: one device, its streams, and graphs that freeze host values as real ones do."""

import inspect
import threading
from collections import Counter
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.daybreak_engine.backends.ascend.check.stand_in import calls, require
from tests.daybreak_engine.backends.streams import Event, Streams

MIB = 1 << 20
aten = torch.ops.aten
# On a real device, these wait for a result or upload from pageable memory, so a graph cannot hold them.
HOST_OPERATORS = (aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.lift_fresh)
HOST_METHODS = (Tensor.tolist, Tensor.numpy, Tensor.cpu, Tensor.new_tensor, torch.tensor)


class _NoHostReads(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        require(func not in HOST_METHODS, f"a graph cannot hold {func}")
        return func(*args, **(kwargs or {}))


def _tensors(values):
    return [value for value in tree_leaves(values) if torch.is_tensor(value)]


class _Capture(TorchDispatchMode):
    """Records each call with its exact tensors and scalars, for replay.

    As in a real capture, writes to memory that existed before the capture are recorded but not executed.
    """

    def __init__(self, update_stream):
        super().__init__()
        self.calls, self._own_memory, self.update_stream = [], set(), update_stream

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        require(func.overloadpacket not in HOST_OPERATORS, f"a graph cannot hold {func}")
        kwargs, writes = kwargs or {}, func._schema.is_mutable
        if writes and args[0].untyped_storage().data_ptr() not in self._own_memory:
            result = args[0]
        else:
            result = func(*args, **kwargs)
        made = [] if writes or func.is_view or func is aten._unsafe_view.default else _tensors(result)
        self._own_memory.update(tensor.untyped_storage().data_ptr() for tensor in made)
        if made or writes:
            self.calls.append((func, args, dict(kwargs), made))
        return result


class Graph:
    """Replays captured calls on the current stream, and updates their lengths on a stream of its own.

    As in torch_npu, a replay waits for one event that an update sets, and then resets the event.
    """

    def __init__(self, counts, streams, update_stream):
        self.graph_dispatch_mode, self._counts, self._streams = _Capture(update_stream), counts, streams
        self.is_updatable, self._updated = False, Event(streams)
        self._updated.stream = update_stream

    def _updatable_calls(self):
        """Yield the keyword arguments of each call that torch_npu can update, and the names it can update."""
        from torch_npu.npu._npugraph_handlers.npugraph_handler import _NPU_GRAPH_OP_HANDLERS

        for func, _, kwargs, _ in self.graph_dispatch_mode.calls:
            if self.is_updatable and (handler := _NPU_GRAPH_OP_HANDLERS.get(func.__name__)):
                yield kwargs, {name for *_, name in handler.UPDATE_SPECS[func.__name__]}

    def update(self, cpu_update_input):
        require(self.is_updatable, "only a graph with auto_dispatch_capture can be updated")
        (changes,) = cpu_update_input

        def apply():
            for kwargs, names in self._updatable_calls():
                require(set(changes) <= names, "only lengths can be updated")
                kwargs.update({name: value for name, value in changes.items() if name in kwargs})
            self._updated.has_happened = True

        self.graph_dispatch_mode.update_stream.enqueue(apply)

    def replay(self):
        def run():
            self._updated.has_happened = False
            for func, args, kwargs, made in self.graph_dispatch_mode.calls:
                for target, result in zip(made, _tensors(func(*args, **kwargs)), strict=False):
                    target.copy_(result)

        self._counts["replays"] += 1
        if any(self._updatable_calls()):
            self._streams.current.wait_event(self._updated)
        self._streams.current.enqueue(run)


class Runtime:
    """Holds the fake device's state, and counts its operator calls, captures and replays."""

    def __init__(self):
        self.counts, self.calls = Counter(), calls
        self.total, self.held, self.peak = 128 * MIB, 16 * MIB, 20 * MIB
        self.chip, self.config = 221, SimpleNamespace(allow_internal_format=False)
        self.refuses_captures = False
        self.streams, self._thread = Streams(), threading.local()
        self._update_stream = self.streams.new("update")
        calls.clear()

    def installed(self):
        functions = {
            "current_device": lambda: 0,
            "set_device": lambda device: setattr(self._thread, "has_device", True),
            "get_soc_version": lambda: self.chip,
            "get_device_name": lambda device: f"Chip {self.chip}",
            "set_compile_mode": lambda jit_compile: None,
            "Stream": lambda device: self.streams.new("second"),
            "Event": lambda blocking: Event(self.streams, blocking),
            "current_stream": lambda device=None: self.current_stream,
            "set_stream": self.streams.set_current,
            "stream": self._on_stream,
            "empty_cache": lambda: None,
            "reset_peak_memory_stats": lambda device: None,
            "max_memory_reserved": lambda device: self.peak,
            "memory_reserved": lambda device: self.held,
            "mem_get_info": lambda device: (self.total - self.held, self.total),
            "graph_pool_handle": lambda: (0, 1),
            "NPUGraph": lambda: Graph(self.counts, self.streams, self._update_stream),
            "graph": self._capturing,
        }
        checked = {name: _with_signature_of(getattr(torch.npu, name), f) for name, f in functions.items()}
        return patch.multiple(torch.npu, config=self.config, **checked)

    @property
    def current_stream(self):
        return self.streams.current

    def _on_stream(self, stream):
        require(hasattr(self._thread, "has_device"), "each thread sets its device")
        return self.streams.using(stream)

    @contextmanager
    def _capturing(self, graph, pool, auto_dispatch_capture, capture_error_mode):
        graph.is_updatable = auto_dispatch_capture
        self.counts["captures"] += 1
        # Like torch_npu when a capture fails at its end, leave the stream and the dispatch mode active.
        if self.refuses_captures:
            self.streams.set_current(self.streams.new("capture"))
            graph.graph_dispatch_mode.__enter__()
            yield
            raise RuntimeError("error 207008")
        with self.streams.capturing(), _NoHostReads(), graph.graph_dispatch_mode:
            yield


def _with_signature_of(real, function):
    signature = inspect.signature(real)

    def checked(*args, **kwargs):
        signature.bind(*args, **kwargs)
        return function(*args, **kwargs)

    return checked
