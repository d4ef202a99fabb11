"""Everything that `daybreak plan` predicts. Its fields are the keys of `--json`."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from daybreak_cli.tools.plan.cluster import Cluster, OutOfReach, narrowest_worker, no_room, plan_cluster
from daybreak_cli.tools.plan.footprint import Footprint, footprint_of
from daybreak_cli.tools.plan.hardware import Hardware
from daybreak_cli.tools.plan.request import Phase, PlannedRequest
from daybreak_cli.tools.plan.traffic import Target, Traffic
from daybreak_cli.tools.plan.workers import Memory, ParallelSizes, Planner
from daybreak_core.architectures.description import Model
from daybreak_core.settings import Settings
from daybreak_engine.shape_trace.backends import coverage


@dataclass(frozen=True)
class Alone:
    """One request on the narrowest worker that holds it, or else on one device as if it did."""

    widths: ParallelSizes
    memory: Memory | None
    phases: dict[str, Phase]


@dataclass
class CapacityPlan:
    model: str
    hardware: dict[str, Any]
    traffic: Traffic
    target: Target | None
    footprint: Footprint
    alone: Alone
    cluster: Cluster | None = None
    predicted: bool = True  # No figure in a plan was measured on the model.
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def make_plan(
    settings: Settings, model: Model, hardware: Hardware, traffic: Traffic, target: Target | None = None
) -> CapacityPlan:
    """A cluster is proposed only for a target, which may be empty."""
    planner = Planner(settings, model, hardware)
    footprint = footprint_of(planner.whole)
    request = PlannedRequest(planner, footprint, traffic)
    worker, memory = narrowest_worker(planner, request) or (next(planner.workers(1)), None)
    alone = Alone(worker.widths, memory, request.alone(worker))
    plan = CapacityPlan(
        settings.model, hardware.model_dump(exclude_none=True), traffic, target, footprint, alone
    )
    if target:
        try:
            plan.cluster = plan_cluster(planner, request, target)
        except OutOfReach as reason:
            plan.problems.append(str(reason))
    elif not memory:
        plan.notes.append(f"{no_room(planner, request)} The times are as if one device did.")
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
    roles = plan.cluster.roles if plan.cluster else {}
    memories = [pool.memory for pool in roles.values()] or [plan.alone.memory]
    longest = plan.footprint.max_model_len
    if (room := min((memory.tokens for memory in memories if memory), default=longest)) < longest:
        yield (
            f"The smallest KV pool limits a request to {room:,} tokens, of the model's {longest:,}. "
            "To plan for longer ones, give --max-model-len."
        )
    if moving := [role for role, pool in roles.items() if pool.follows_transfers]:
        yield (
            f"The number of {' and '.join(moving)} nodes follows from the profile's transfer_gb_per_second: "
            f"each moves state through one process, at {hardware.transfer_gb_per_second:g} GB a second. "
            "Measure that on your hosts with `python -m benchmarks.kv_cache.transfer`."
        )


def _slow_operators(planner: Planner) -> list[str]:
    traits, numerics = planner.packing.traits, planner.packing.numerics
    found = {
        name: coverage(traits, numerics, name, calls) for name, calls in planner.whole.tracer.calls.items()
    }
    return sorted(
        name + (f" ({each.note})" if each.note else "") for name, each in found.items() if each.slow
    )
