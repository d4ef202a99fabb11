"""Prints the result of `daybreak plan` as tables."""

from rich.text import Text

from daybreak_cli.output import Cell, console, print_table, seconds_text, size_text
from daybreak_cli.tools.plan.cluster import Cluster, NodePool
from daybreak_cli.tools.plan.footprint import Footprint
from daybreak_cli.tools.plan.plan import CapacityPlan
from daybreak_cli.tools.plan.request import Phase
from daybreak_cli.tools.plan.timing import TimeBreakdown
from daybreak_cli.tools.plan.workers import MemoryEstimate

PHASES = {
    "vision": "Vision, an image",
    "prefill": "Prefill",
    "hand_over": "KV transfer",
    "decode": "Decode, a token",
}
MEMORY_COLUMNS = [">Weights", ">KV pool", ">Steps", ">Runtime", ">Total", "Pool's tokens"]


def print_plan(plan: CapacityPlan) -> None:
    output, traffic = console(), plan.traffic
    output.print(f"{plan.model} on {plan.hardware['name']}", style="bold")
    output.print("Every figure is a prediction.\n")
    _print_footprint(plan.footprint)
    lengths = f"{traffic.prefix_len:,} cached, " * bool(traffic.prefix_len)
    lengths += f"{_counted(traffic.images, 'image')}, " * bool(traffic.images)
    lengths += f"{traffic.input_len:,} tokens in and {traffic.output_len:,} out"
    print_table(
        f"Predicted for one request alone ({lengths}) on {plan.alone.widths}",
        [
            "Phase",
            ">Time",
            "Tokens per second",
            "Limit",
            *(f">{name.title()}" for name in TimeBreakdown._fields),
        ],
        (_phase_row(name, phase) for name, phase in plan.alone.phases.items()),
    )
    if plan.cluster:
        _print_cluster(plan.cluster, traffic.request_rate)
    elif plan.alone.memory:
        print_table(
            "Predicted memory of its fullest device", MEMORY_COLUMNS, [_memory_row(plan.alone.memory)]
        )
    for note in plan.notes:
        output.print(note)
    for problem in plan.problems:
        output.print(Text.assemble(("The target is out of reach. ", "red"), problem))


def _print_footprint(footprint: Footprint) -> None:
    title = f"Weights in memory, from {size_text(footprint.checkpoint_bytes)} on disk"
    if footprint.stored_as:
        title += f" ({footprint.stored_as}: a scheme applies only to its float matrices)"
    rows: list[list[Cell]] = [
        [
            scheme,
            size_text(size.text),
            size_text(size.vision) if size.vision else None,
            "planned" * (scheme == footprint.scheme),
        ]
        for scheme, size in footprint.weight_bytes.items()
    ]
    print_table(title, ["Scheme", ">Text", ">Vision", ""], rows)
    token, sequence = footprint.kv_bytes_per_token, footprint.state_bytes_per_sequence
    full_context = token * footprint.max_model_len + sequence
    totals = {"token": token, "sequence": sequence, f"context of {footprint.max_model_len:,}": full_context}
    rows = [
        [each.name, each.per, each.layers, each.dtype, each.bytes, size_text(each.bytes)]
        for each in footprint.states
    ]
    rows += [["all", per, None, None, size, size_text(size)] for per, size in totals.items() if size]
    print_table("State", ["Name", "For each", "Layers", "Type", "Bytes", ">"], rows)


def _phase_row(name: str, phase: Phase) -> list[Cell]:
    percentages = (f"{share:.0%}" for share in phase.shares.values())
    return [PHASES[name], seconds_text(phase.seconds), phase.tokens_per_second, phase.limit, *percentages]


def _memory_row(memory: MemoryEstimate) -> list[Cell]:
    sizes = memory.weights, memory.pool, memory.steps, memory.runtime, memory.total
    return [*map(size_text, sizes), memory.tokens]


def _print_cluster(cluster: Cluster, rate: float) -> None:
    traffic = f"{_counted(rate, 'request')} per second" if rate else "one request at a time"
    size = f"{_counted(cluster.devices, 'device')} in {_counted(cluster.hosts, 'host')}"
    print_table(
        f"Predicted for {traffic}: {size}",
        ["Role", "Nodes", "Devices", "Each", "Batch", "Chunk", ">Busy", "Limit"],
        (_pool_row(role, pool) for role, pool in cluster.roles.items()),
    )
    rows = [[role, *_memory_row(pool.memory)] for role, pool in cluster.roles.items() if pool.memory]
    print_table("Predicted memory of the fullest device", ["Role", *MEMORY_COLUMNS], rows)
    latencies = {"First token": cluster.ttft_seconds, "Each further token": cluster.tpot_seconds}
    print_table(
        "Predicted mean latency", ["", ">"], ([name, seconds_text(t)] for name, t in latencies.items())
    )


def _pool_row(role: str, pool: NodePool) -> list[Cell]:
    hosts = pool.widths.nnodes if pool.widths else 1
    layout = f"{pool.widths or ''}" + f", on {hosts} hosts" * (hosts > 1)
    sizes = pool.max_num_seqs, pool.max_num_batched_tokens
    return [role, pool.count, pool.devices, layout, *sizes, f"{pool.busy:.0%}", pool.limit]


def _counted(count: float, noun: str) -> str:
    """Return the count and the noun, in the plural unless the count is 1."""
    return f"{count:,.10g} {noun}" + "s" * (count != 1)
