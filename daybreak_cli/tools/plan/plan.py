"""Assembles the result of `daybreak plan`.

The result has the model's memory needs, the latency of a single request, a proposed cluster if a target was
given, and caveats about the predictions.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from daybreak_cli.tools.plan.cluster import (
    Cluster,
    UnreachableTargetError,
    out_of_memory_message,
    plan_cluster,
    smallest_worker,
)
from daybreak_cli.tools.plan.footprint import Footprint, footprint_of
from daybreak_cli.tools.plan.hardware import Hardware
from daybreak_cli.tools.plan.request import Phase, PlannedRequest
from daybreak_cli.tools.plan.traffic import Target, Traffic
from daybreak_cli.tools.plan.workers import CapacityPlanner, MemoryEstimate, ParallelSizes
from daybreak_core.architectures.description import Model
from daybreak_core.settings import Settings
from daybreak_engine.shape_trace.backends import coverage


@dataclass(frozen=True)
class SingleRequestPlan:
    """Holds the predictions for a single request on the smallest worker that has enough memory.

    If no worker has enough, `memory` is None and the times are for one device as if it did.
    """

    widths: ParallelSizes
    memory: MemoryEstimate | None
    phases: dict[str, Phase]


@dataclass
class CapacityPlan:
    """Holds the result of `daybreak plan`. The fields are the keys of `--json`."""

    model: str
    hardware: dict[str, Any]
    traffic: Traffic
    target: Target | None
    footprint: Footprint
    alone: SingleRequestPlan
    cluster: Cluster | None = None
    predicted: bool = True  # Tells readers of the JSON that no figure was measured on the model.
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def make_plan(
    settings: Settings, model: Model, hardware: Hardware, traffic: Traffic, target: Target | None = None
) -> CapacityPlan:
    """Predict the model's memory use and latency for `traffic` on `hardware`, and optionally size a cluster.

    A cluster is proposed whenever `target` is not None, even if the target sets no limits. If no cluster
    meets the target, the result's `problems` say why.
    """
    planner = CapacityPlanner(settings, model, hardware)
    footprint = footprint_of(planner.unsharded)
    request = PlannedRequest(planner, footprint, traffic)
    worker, memory = smallest_worker(planner, request) or (next(planner.workers(1)), None)
    alone = SingleRequestPlan(worker.parallel_sizes, memory, request.alone(worker))
    plan = CapacityPlan(
        settings.model, hardware.model_dump(exclude_none=True), traffic, target, footprint, alone
    )
    if target:
        try:
            plan.cluster = plan_cluster(planner, request, target)
        except UnreachableTargetError as reason:
            plan.problems.append(str(reason))
    elif not memory:
        plan.notes.append(f"{out_of_memory_message(planner, request)} The times are as if one device did.")
    if slow := _slow_operators(planner):
        plan.notes.append(
            f"These run on the reference backend, which is slower than predicted: {', '.join(slow)}."
        )
    pools = plan.cluster.roles.values() if plan.cluster else ()
    if any(each.widths and each.widths.decode_context_parallel_size > 1 for each in (alone, *pools)):
        plan.notes.append(
            "Only decode context parallelism fits. On accelerators, its attention is slower than predicted."
        )
    plan.notes += _pool_notes(plan, hardware)
    if planner.on_cpu:
        plan.notes.append("A KV pool takes memory only as it fills.")
    else:
        plan.notes.append(
            "No prediction has been compared with a real accelerator. Check it with `daybreak bench`."
        )
    return plan


def _pool_notes(plan: CapacityPlan, hardware: Hardware) -> Iterator[str]:
    """Yield a remark for the user about each of two bottlenecks, if the prediction has it.

    One is a KV cache too small for the model's full context length. The other is a node count that is
    determined by the KV transfer rate.
    """
    roles = plan.cluster.roles if plan.cluster else {}
    memories = [pool.memory for pool in roles.values()] or [plan.alone.memory]
    max_model_len = plan.footprint.max_model_len
    if (
        capacity := min((memory.tokens for memory in memories if memory), default=max_model_len)
    ) < max_model_len:
        yield (
            f"The smallest KV pool limits a request to {capacity:,} tokens, of the model's "
            f"{max_model_len:,}. To plan for longer ones, give --max-model-len."
        )
    if transfer_bound := [role for role, pool in roles.items() if pool.follows_transfers]:
        yield (
            f"The number of {' and '.join(transfer_bound)} nodes follows from the profile's "
            "transfer_gb_per_second: each rank transfers its shard of the KV at "
            f"{hardware.transfer_gb_per_second:g} GB per second. "
            "Measure that on your hosts with `python -m benchmarks.kv_cache.transfer`."
        )


def _slow_operators(planner: CapacityPlanner) -> list[str]:
    """List the model's operators for which the planned backend falls back to slower, plain torch code.

    Each entry is an operator's name, followed by the cause in parentheses if that is known.
    """
    traits, numerics = planner.packing.traits, planner.packing.numerics
    found = {
        name: coverage(traits, numerics, name, calls)
        for name, calls in planner.unsharded.tracer.calls.items()
    }
    return sorted(
        name + (f" ({each.note})" if each.note else "") for name, each in found.items() if each.slow
    )
