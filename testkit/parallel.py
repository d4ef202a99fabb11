"""Turns a shorthand such as "tp2 pp2 ep" into settings and flags, and connects ranks that are threads."""

from datetime import timedelta

import torch
import torch.distributed as dist

from daybreak_core.settings import Settings

NAMES = {
    "tp": "tensor_parallel_size",
    "pp": "pipeline_parallel_size",
    "dp": "data_parallel_size",
    "cp": "decode_context_parallel_size",
}


def parallel_sizes(kinds):
    """Return the `Settings` fields for a shorthand such as "tp2 ep"."""
    return {NAMES[kind[:2]]: int(kind[2:]) for kind in kinds.split() if kind != "ep"} | (
        {"enable_expert_parallel": True} if "ep" in kinds.split() else {}
    )


def flags(kinds):
    """Return the command-line flags for a shorthand such as "tp2 ep"."""
    return [
        f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}")
        for name, value in parallel_sizes(kinds).items()
    ]


def settings_for(folder, kinds="", **options):
    """Return settings for a checkpoint with these parallel sizes, in float32 unless quantized."""
    exact = {} if "quantization" in options else {"quantization": "none", "dtype": "float32"}
    common = {"cache_dir": folder.parent / "cache", "max_model_len": 1024, "threads": 1}
    return Settings(**{"model": str(folder)} | common | exact | parallel_sizes(kinds) | options)


def gloo_group(store, rank, size):
    """Return a gloo process group that needs no default group, so that several ranks can share a process."""
    group, gloo = dist.ProcessGroup(store, rank, size), dist.ProcessGroup.BackendType.GLOO
    group._set_default_backend(gloo)
    group._register_backend(
        torch.device("cpu"), gloo, dist.ProcessGroupGloo(store, rank, size, timedelta(seconds=30))
    )
    return group
