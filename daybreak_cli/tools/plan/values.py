"""A planned cluster as values for the Helm chart."""

import json
import os
from pathlib import Path
from typing import Any

import yaml

from daybreak_cli.launcher.flags import FLAGS
from daybreak_cli.tools.plan.cluster import Cluster, Pool
from daybreak_cli.tools.plan.hardware import Hardware
from daybreak_core.errors import SetupError
from daybreak_core.settings import Settings

PASSED_ON = (
    "hf_overrides",
    "max_model_len",
    "quantization",
    "dtype",
    "kv_cache_dtype",
    "kv_cache_memory_bytes",
)
HEADROOM = 1.25  # On a pod's predicted memory.
MIB = 2**20


def write_values(path: Path, cluster: Cluster, settings: Settings, hardware: Hardware) -> None:
    remarks = "# Predicted by `daybreak plan`, and not measured.\n"
    model: dict[str, Any] = {"source": settings.model}
    if settings.revision:
        model["revision"] = settings.revision
    if os.path.isdir(os.path.expanduser(settings.model)):
        folder = Path(os.path.abspath(os.path.expanduser(settings.model)))
        volume = {"hostPath": {"path": str(folder), "type": "Directory"}}
        model = {"source": "/models", "name": folder.name, "volume": volume}
        remarks += "# Unless every node has the model's folder at this path, change model.volume.\n"
    values = {"model": model, "gateway": {"options": _spelt(_given(settings, "gateway"))}}
    values |= {role: _role(role, pool, settings, hardware) for role, pool in cluster.roles.items()}
    try:
        path.write_text(remarks + yaml.safe_dump(values, sort_keys=False))
    except OSError as error:
        raise SetupError(f"Cannot write --helm-values {path}: {error.strerror}. Choose another.") from error


def _role(role: str, pool: Pool, settings: Settings, hardware: Hardware) -> dict[str, Any]:
    if not pool.count:
        return {"replicas": 0}
    if role == "kvstore":
        size = int(hardware.store_gib * 2**30)
        store = {"kv-store-memory-bytes": f"{size // MIB}M"}
        return {"replicas": pool.count, "options": store, "resources": _resources(size)}
    options = _given(settings, role) | {"device": hardware.device, "threads": hardware.threads}
    resources = {}
    if pool.widths and pool.memory:
        # Defaults too, so that the file can go over another that has other widths.
        options |= vars(pool.widths)
        options |= {"max_num_seqs": pool.max_num_seqs, "max_num_batched_tokens": pool.max_num_batched_tokens}
        if hardware.device == "cpu":
            # By default the pool would follow its container's memory, which here follows the pool.
            options["kv_cache_memory_bytes"] = f"{-(-pool.memory.pool // MIB)}M"
            ranks = pool.devices // pool.count // pool.widths.nnodes
            resources = {"resources": _resources(pool.memory.total * ranks, (hardware.threads or 0) * ranks)}
    return {"replicas": pool.count, "options": _spelt(options)} | resources


def _given(settings: Settings, role: str) -> dict[str, Any]:
    values = {name: getattr(settings, name) for name in PASSED_ON if role in FLAGS[name].used_by}
    return {name: value for name, value in values.items() if value != getattr(Settings(), name)}


def _spelt(options: dict[str, Any]) -> dict[str, Any]:
    return {
        name.replace("_", "-"): json.dumps(value) if isinstance(value, dict) else value
        for name, value in options.items()
        if value is not None
    }


def _resources(size: int, cores: int = 0) -> dict[str, Any]:
    memory = f"{int(size * HEADROOM) // MIB}Mi"
    return {
        "requests": {"memory": memory} | ({"cpu": str(cores)} if cores else {}),
        "limits": {"memory": memory},
    }
