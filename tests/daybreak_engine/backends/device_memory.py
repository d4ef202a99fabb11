"""Makes CPU tensors behave like an accelerator's: asynchronous, and apart from the host's memory.

Under `deferring`, a tensor that is made on `DEVICE` is marked as the device's. An operation on such tensors
only allocates its results and joins the current stream, which runs it later (see `streams`). Whatever would
make a real host wait does so here, and is listed in `Streams.waits`: reading a value, a result whose shape
depends on values, and a copy that is blocking or uses pageable memory. Mixing host and device tensors fails.

The caching allocators' reuse of freed memory is not modelled.
"""

import sys
import threading
from contextlib import ExitStack, contextmanager
from functools import partial
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

aten = torch.ops.aten
DEVICE = torch.device("lazy")  # Only a label, which torch itself never sees.
HOST = torch.device("cpu")
INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
ALLOCATING = (aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty)
NEEDS_VALUES = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}


@contextmanager
def deferring(streams):
    """Defer the device's work in this thread and in those that it starts, and finish the work on exit."""
    run_thread = threading.Thread.run

    @contextmanager
    def modes():
        operators = _Operators(streams)
        with _Placement(operators), operators:
            yield

    with ExitStack() as stack:
        stack.enter_context(patch.object(threading.Thread, "run", modes()(run_thread)))
        stack.enter_context(patch.object(streams, "is_deferring", True))
        if interpreter := sys.modules.get("triton.runtime.interpreter"):
            kernel = interpreter.InterpretedFunction
            stack.enter_context(patch.object(kernel, "run", _deferred_launch(streams, kernel.run)))
        with modes():
            yield
        streams.run_until(streams.compute.record_event())


def _deferred_launch(streams, run):
    def launch(*args, **options):
        if streams.is_executing:
            return run(*args, **options)
        assert all(map(_is_on_device, _tensors((args, options)))), "A kernel was given a host tensor."
        return streams.current.enqueue(partial(run, *args, **options))

    return launch


def _tensors(values):
    return [value for value in tree_leaves(values) if isinstance(value, Tensor)]


def _memory(tensor):
    with torch._C.DisableTorchFunction():
        return getattr(tensor.untyped_storage(), "simulated_memory", "pageable")


def _is_on_device(tensor):
    return _memory(tensor) == "device"


def _allocate(like, memory, dtype=None):
    """Return a tensor of the shape of `like`, whose values show if it is read before it is written."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        tensor = torch.empty_like(like, dtype=dtype, device=HOST)
        tensor.fill_(torch.nan if tensor.is_floating_point() else 99)
        tensor.untyped_storage().simulated_memory = memory
    return tensor


class _Placement(TorchFunctionMode):
    """Decides where each call's results live, and turns moves between host and device into `copy_`."""

    def __init__(self, operators):
        super().__init__()
        self._operators = operators

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if func == Tensor.device.__get__ and _is_on_device(args[0]):
            return DEVICE
        if kwargs.pop("pin_memory", False):
            assert func is torch.empty
            return _allocate(func(*args, **kwargs), "pinned")
        if func in (Tensor.numpy, Tensor.__array__) and _is_on_device(args[0]):
            raise TypeError("A device's tensor cannot be converted to NumPy.")
        if func is Tensor.tolist:
            return self._move(args[0], HOST).tolist()
        if func is Tensor.cpu:
            return self._move(args[0], HOST)
        if func is Tensor.to:
            options = {name: value for name, value in kwargs.items() if name != "copy"}
            device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args[1:], **options)
            if args[1:] and isinstance(args[1], Tensor):
                device = DEVICE if _is_on_device(args[1]) else HOST
            if device in (DEVICE, HOST):
                if (device == DEVICE) != _is_on_device(args[0]):
                    return self._move(args[0], device, dtype, non_blocking)
                args, kwargs = args[:1], {"dtype": dtype, "copy": kwargs.get("copy", False)}

        device = kwargs.get("device")
        if device is not None and torch.device(device) != DEVICE:
            with torch._C._DisableTorchDispatch():
                return func(*args, **kwargs)
        on_device = device is not None or any(map(_is_on_device, _tensors((args, kwargs))))
        if on_device and func in (torch.tensor, torch.as_tensor, Tensor.new_tensor):
            with torch._C._DisableTorchDispatch():
                values = func(*args, **kwargs | {"device": HOST})
            return self._move(values, DEVICE)
        if device is not None:
            kwargs["device"] = HOST
        self._operators.on_device = on_device
        try:
            return func(*args, **kwargs)
        finally:
            self._operators.on_device = False

    def _move(self, tensor, device, dtype=None, non_blocking=False):
        if (device == DEVICE) == _is_on_device(tensor):
            return tensor
        memory = "device" if device == DEVICE else "pinned" if non_blocking else "pageable"
        return _allocate(tensor, memory, dtype).copy_(tensor, non_blocking)


class _Operators(TorchDispatchMode):
    """Puts the device's operators on the current stream."""

    def __init__(self, streams):
        super().__init__()
        self.on_device = False  # Whether the current call's new tensors are the device's.
        self._streams, self._shapes = streams, {}

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            return self._dispatch(func, args, kwargs or {})

    def _dispatch(self, func, args, kwargs):
        if func.is_view or func is aten._unsafe_view.default or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        if func is aten.copy_.default and _is_on_device(args[0]) != _is_on_device(args[1]):
            return self._copy(*args, **kwargs)
        inputs = _tensors((args, kwargs))
        if not (any(map(_is_on_device, inputs)) or (self.on_device and not inputs)):
            return func(*args, **kwargs)

        stream, is_indexing = self._streams.current, func.overloadpacket in INDEXING
        if is_indexing and not all(map(_is_on_device, inputs)):
            stream.synchronize("pageable upload")
        else:
            assert all(_is_on_device(x) or not x.ndim for x in inputs), f"{func} was given a host tensor."
        if is_indexing:
            needs_values = any(index.dtype == torch.bool for index in _tensors(args[1]))
        else:
            needs_values = NEEDS_VALUES.intersection(func.tags) and "output_size" not in kwargs
        if needs_values:
            stream.synchronize(str(func.overloadpacket))
            result = func(*args, **kwargs)
            for tensor in _tensors(result):
                tensor.untyped_storage().simulated_memory = "device"
            return result

        # A launch takes its scalars and its tensors' shapes as they are now.
        frozen = tree_map_only(
            Tensor, lambda x: x.detach() if _is_on_device(x) else x.clone(), (args, kwargs)
        )
        launch = partial(func, *frozen[0], **frozen[1])
        if func._schema.is_mutable:
            stream.enqueue(launch)
            written = [kwargs[a.name] for a in func._schema.arguments if a.is_out] or args[:1]
            return None if not func._schema.returns else written[0] if len(written) == 1 else tuple(written)
        result = tree_map_only(Tensor, partial(_allocate, memory="device"), self._outline(func, args, kwargs))
        if func.overloadpacket not in ALLOCATING:
            targets = [tensor.detach() for tensor in _tensors(result)]
            stream.enqueue(lambda: list(map(Tensor.copy_, targets, _tensors(launch()))))
        return result

    def _outline(self, func, args, kwargs):
        """Return the results of a call as meta tensors."""
        described = tree_map_only(Tensor, lambda x: (x.shape, x.stride(), x.dtype), (args, kwargs))
        if (key := (func, repr(described))) not in self._shapes:

            def to_meta(x):
                if isinstance(x, Tensor):
                    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")
                return torch.device("meta") if isinstance(x, torch.device) else x

            args, kwargs = tree_map(to_meta, (args, kwargs))
            self._shapes[key] = func(*args, **kwargs)
        return self._shapes[key]

    def _copy(self, target, source, non_blocking=False):
        """Copy between the host and the device. The host's memory is touched when the stream gets there."""
        streams, is_upload = self._streams, _is_on_device(target)
        streams.uploaded_bytes += source.nbytes if is_upload else 0
        streams.downloaded_bytes += 0 if is_upload else source.nbytes
        streams.current.enqueue(partial(Tensor.copy_, target.detach(), source.detach()))
        host = source if is_upload else target
        # Torch makes a temporary copy, in pageable memory, of a host tensor that is not laid out as needed.
        is_direct = _memory(host) == "pinned" and host.is_contiguous() and source.dtype == target.dtype
        if not (is_direct and non_blocking):
            kind = "blocking" if is_direct else "pageable"
            streams.current.synchronize(f"{kind} {'upload' if is_upload else 'download'}")
        return target
