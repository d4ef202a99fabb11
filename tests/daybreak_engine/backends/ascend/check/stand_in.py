"""Registers Python functions as the CPU kernels of torch_npu's operators."""

import inspect
from collections import Counter
from functools import cache

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

HALF = (torch.bfloat16, torch.float16)
FLOAT = (*HALF, torch.float32)
# A dtype reaches a kernel as its number.
DTYPES = {1: torch.int8, 5: torch.float16, 6: torch.float32, 15: torch.bfloat16}
# torch_npu has no Meta kernel for these.
OWN_META = {
    "npu_format_cast": lambda weight, acl_format: torch.empty_like(weight),
    "npu_convert_weight_to_int4pack": lambda weight: weight.new_empty(len(weight), weight.shape[1] // 8),
}

STAND_INS = {}
calls = Counter()


class OutsideLimits(Exception):
    """Reports a call that breaks one of an operator's documented limits.

    It is not a RuntimeError, because the backend would handle that as a failed graph capture.
    """


def require(condition, limit):
    if not condition:
        raise OutsideLimits(limit)


def stand_in(function):
    """Declare `function` as the stand-in for the operator of the same name.

    Its parameters are the arguments that it models. A call must leave all other arguments at their defaults.
    """
    STAND_INS[function.__name__] = function
    return function


@cache
def register():
    import torch_npu

    library = torch.library.Library("npu", "IMPL")
    for name, function in STAND_INS.items():
        assert getattr(torch_npu, name) is getattr(torch.ops.npu, name)
        library.impl(name, _kernel(getattr(torch.ops.npu, name).default, function), "CPU")
    for name, function in OWN_META.items():
        library.impl(name, function, "Meta")
    return library


def _kernel(operator, function):
    name, modelled = function.__name__, inspect.signature(function).parameters
    defaults = {argument.name: argument.default_value for argument in operator._schema.arguments}
    outlines = {}

    def kernel(*args, **kwargs):
        calls[name] += 1
        given = defaults | dict(zip(defaults, args, strict=False)) | kwargs
        for key, value in given.items():
            require(key in modelled or _outline(value) == _outline(defaults[key]), f"{key} is not modelled")
            for tensor in filter(torch.is_tensor, tree_leaves(value)):
                require(tensor.is_contiguous() and tensor.numel(), f"{key} must be contiguous, and not empty")
        result = function(**{key: given[key] for key in modelled})
        if name not in OWN_META:
            if (key := repr(_outline(given))) not in outlines:
                args, kwargs = tree_map_only(torch.Tensor, lambda x: x.to("meta"), (args, kwargs))
                outlines[key] = _outline(operator(*args, **kwargs))
            assert _outline(result) == outlines[key], f"{name}: {_outline(result)}, not {outlines[key]}"
        return result

    return kernel


def _outline(value):
    return [(x.shape, x.dtype) if torch.is_tensor(x) else x for x in tree_leaves(value)]
