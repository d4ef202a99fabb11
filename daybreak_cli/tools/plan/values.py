"""Writes a planned cluster as a values file for the Helm chart."""

import json
import os
from pathlib import Path
from typing import Any

import yaml

from daybreak_cli.launcher.flags import FLAGS
from daybreak_cli.tools.plan.cluster import Cluster, NodePool
from daybreak_cli.tools.plan.hardware import Hardware
from daybreak_core.errors import SetupError
from daybreak_core.settings import Settings

FORWARDED_SETTINGS = (
    "hf_overrides",
    "max_model_len",
    "quantization",
    "dtype",
    "kv_cache_dtype",
    "kv_cache_memory_bytes",
)
HEADROOM = 1.25  # A pod's memory limit is its predicted memory times this.
MIB = 2**20


def write_values(path: Path, cluster: Cluster, settings: Settings, hardware: Hardware) -> None:
    """Write the model, and each role's replicas and options, to `path` as Helm values.

    An existing file is overwritten. A local model folder becomes a `hostPath` volume, which assumes the same
    path on every node.
    """
    remarks = "# Predicted by `daybreak plan`, and not measured.\n"
    model: dict[str, Any] = {"source": settings.model}
    if settings.revision:
        model["revision"] = settings.revision
    if os.path.isdir(os.path.expanduser(settings.model)):
        folder = Path(os.path.abspath(os.path.expanduser(settings.model)))
        volume = {"hostPath": {"path": str(folder), "type": "Directory"}}
        model = {"source": "/models", "name": folder.name, "volume": volume}
        remarks += "# Unless every node has the model's folder at this path, change model.volume.\n"
    values = {"model": model, "gateway": {"options": _as_flags(_forwarded_settings(settings, "gateway"))}}
    values |= {role: _role_values(role, pool, settings, hardware) for role, pool in cluster.roles.items()}
    try:
        path.write_text(remarks + yaml.safe_dump(values, sort_keys=False))
    except OSError as error:
        raise SetupError(f"Cannot write --helm-values {path}: {error.strerror}. Choose another.") from error


def _role_values(role: str, pool: NodePool, settings: Settings, hardware: Hardware) -> dict[str, Any]:
    """Return the Helm values for one role, such as decode: its replica count, options and pod resources.

    Pod resources are set only for KV store nodes and for workers that run on CPUs.
    """
    if not pool.count:
        return {"replicas": 0}
    if role == "kvstore":
        size = int(hardware.store_gib * 2**30)
        store = {"kv-store-memory-bytes": f"{size // MIB}M"}
        return {"replicas": pool.count, "options": store, "resources": _resources(size)}
    options = _forwarded_settings(settings, role) | {"device": hardware.device, "threads": hardware.threads}
    resources = {}
    if pool.widths and pool.memory:
        # Write even the default sizes, so that this file overrides those of an earlier values file.
        options |= vars(pool.widths)
        options |= {"max_num_seqs": pool.max_num_seqs, "max_num_batched_tokens": pool.max_num_batched_tokens}
        if hardware.device == "cpu":
            # Set the KV cache's size explicitly. The default is derived from the pod's memory limit, and
            # that limit is derived from the cache's size below.
            options["kv_cache_memory_bytes"] = f"{-(-pool.memory.pool // MIB)}M"
            ranks = pool.devices // pool.count // pool.widths.nnodes
            resources = {"resources": _resources(pool.memory.total * ranks, (hardware.threads or 0) * ranks)}
    return {"replicas": pool.count, "options": _as_flags(options)} | resources


def _forwarded_settings(settings: Settings, role: str) -> dict[str, Any]:
    """Return the user's model settings, such as --quantization, to copy into the Helm values of `role`.

    These are the `FORWARDED_SETTINGS` that the role uses and that differ from their defaults.
    """
    values = {name: getattr(settings, name) for name in FORWARDED_SETTINGS if role in FLAGS[name].used_by}
    return {name: value for name, value in values.items() if value != getattr(Settings(), name)}


def _as_flags(options: dict[str, Any]) -> dict[str, Any]:
    """Convert settings to Helm options: hyphenate the names, encode dicts as JSON, and drop None values."""
    return {
        name.replace("_", "-"): json.dumps(value) if isinstance(value, dict) else value
        for name, value in options.items()
        if value is not None
    }


def _resources(size: int, cores: int = 0) -> dict[str, Any]:
    """Return a pod's Kubernetes resources, for `size` bytes of memory plus headroom and for `cores` CPUs."""
    memory = f"{int(size * HEADROOM) // MIB}Mi"
    return {
        "requests": {"memory": memory} | ({"cpu": str(cores)} if cores else {}),
        "limits": {"memory": memory},
    }
