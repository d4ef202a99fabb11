"""Predicts the time of a step from its traced operator calls, with a roofline model.

An operator call takes the longer of two times: that of its arithmetic, and that of reading its weights and
cached state. The time to read and write its activations and a fixed overhead are added. Calls, collectives
and pipeline messages add up, with no overlap. Tokens are assumed to choose experts uniformly, so a step reads
the expected number of distinct experts.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from daybreak_cli.tools.plan.hardware import Hardware
from daybreak_engine.shape_trace.work import Work

Limit = Literal["compute", "memory", "link"]
EXCHANGE_COLLECTIVES = 3  # One all-to-all each to agree on the layer, to dispatch and to combine.


class TimeBreakdown(NamedTuple):
    """Holds a duration in seconds, split by bottleneck.

    `overhead` is the fixed cost of operator calls, steps and tokens.
    """

    compute: float = 0.0
    memory: float = 0.0
    link: float = 0.0
    overhead: float = 0.0

    @property
    def seconds(self) -> float:
        return sum(self)

    @property
    def limit(self) -> Limit:
        """Return the bottleneck: whichever of "compute", "memory" and "link" takes the most time.

        `overhead` is not a candidate, even if it is the largest part.
        """
        parts: dict[Limit, float] = {"compute": self.compute, "memory": self.memory, "link": self.link}
        return max(parts, key=parts.__getitem__)

    @property
    def largest_part(self) -> str:
        """Describe the largest component of the duration, as in "60% of the time is memory"."""
        name, part = max(self._asdict().items(), key=lambda pair: pair[1])
        return f"{part / self.seconds:.0%} of the time is {name}"

    def plus(self, other: "TimeBreakdown", factor: float = 1.0) -> "TimeBreakdown":
        """Return `self + other * factor`, field by field."""
        return TimeBreakdown(*(mine + factor * theirs for mine, theirs in zip(self, other, strict=True)))


@dataclass(frozen=True)
class StepShape:
    """Describes the batch of one step: its tokens (`rows`), its sequences and their context length."""

    rows: float
    sequences: float
    context: float  # The mean number of tokens that a row attends to.
    is_captured: bool = False  # True if the step is replayed from a captured graph.


@dataclass(frozen=True)
class RankPeers:
    """Holds the tensor, data and expert parallel sizes that determine a rank's communication costs.

    The defaults describe a single rank that communicates with no other.
    """

    tensor: int = 1  # The tensor parallel size.
    replicas: int = 1  # The data-parallel replicas that exchange tokens for their experts.
    expert_ranks: int = 1  # The expert parallel size: the ranks among which whole experts are divided.
    crosses_hosts: bool = False

    def num_local_experts(self, experts: int) -> int:
        """Return how many of an MoE layer's `experts` experts the rank with the most of them holds."""
        return -(-experts // self.expert_ranks)


class CostModel:
    """Converts operator calls and messages into seconds, at the rates of one hardware profile."""

    def __init__(self, hardware: Hardware) -> None:
        def bandwidth(rate: float | None, default: float = hardware.memory_gb_per_second) -> float:
            return (rate or default) * 1e9 * hardware.bandwidth_efficiency

        self._hardware = hardware
        self._products: dict[str, float] = {
            kind: rate * 1e12 / 2 * hardware.compute_efficiency
            for kind, rate in hardware.tera_operations.items()
        }
        self._weights, self._state = bandwidth(None), bandwidth(hardware.state_gb_per_second)
        self._activations = bandwidth(hardware.activation_gb_per_second)
        self._network = bandwidth(hardware.network_gb_per_second)
        self._link = bandwidth(hardware.link_gb_per_second, hardware.network_gb_per_second)

    def host(self, tokens: float) -> TimeBreakdown:
        """Return the CPU time that is spent outside the model to schedule a step and emit `tokens` tokens.

        Emitting a token covers updating its request and streaming it.
        """
        hardware = self._hardware
        return TimeBreakdown(
            overhead=(hardware.step_microseconds + tokens * hardware.token_microseconds) / 1e6
        )

    def message(self, size: float, peers: int, crosses_hosts: bool) -> float:
        """Return the seconds that one rank takes to send a total of `size` bytes to `peers` other ranks.

        If the hardware has a separate link between each pair of a host's devices (`pairwise_links`), only the
        links to those peers contribute bandwidth.
        """
        hardware, rate = self._hardware, self._network if crosses_hosts else self._link
        if hardware.pairwise_links and not crosses_hosts:
            rate *= peers / (hardware.devices_per_host - 1)
        return hardware.collective_microseconds / 1e6 + size / rate

    def time(self, calls: Mapping[Work, int], step: StepShape, ranks: RankPeers) -> TimeBreakdown:
        """Predict the time that one rank takes to run the operator `calls` on a batch of the shape `step`.

        `calls` maps the cost of an operator call to the number of such calls.
        """
        compute = memory = link = 0.0
        for work, count in calls.items():
            rows, weight_bytes = step.rows, float(work.weight_bytes)
            if work.link_bytes:
                link += count * self.message(rows * work.link_bytes, ranks.tensor - 1, False)
            products = rows * work.products
            if work.experts:
                pairs, active_experts = _routed(
                    work, rows * ranks.replicas, ranks.num_local_experts(work.experts)
                )
                products, weight_bytes = pairs * work.products, active_experts * weight_bytes
                link += count * self._exchange(work, rows, ranks)
            attended = min(step.context, work.max_keys or step.context)
            # The rows of one sequence read the same keys.
            keys = min(rows * attended, step.sequences * step.context)
            state_bytes = keys * work.key_bytes + step.sequences * work.slot_bytes
            rate = self._products.get(work.arithmetic) or self._products["float"]
            computing = (products + rows * attended * work.key_products) / rate
            reading = weight_bytes / self._weights + state_bytes / self._state
            memory += count * rows * work.activation_bytes / self._activations
            if computing > reading:
                compute += count * computing
            else:
                memory += count * reading
        each = (
            self._hardware.recorded_call_microseconds
            if step.is_captured
            else self._hardware.eager_call_microseconds
        )
        return TimeBreakdown(compute, memory, link, sum(calls.values()) * each / 1e6)

    def _exchange(self, work: Work, rows: float, ranks: RankPeers) -> float:
        """Return the seconds of one MoE layer's all-to-all dispatch and combine between replicas.

        A token is sent once to each other data-parallel replica that holds any of its experts.
        """
        if ranks.replicas == 1:
            return 0.0
        chance = 1 - (1 - ranks.num_local_experts(work.experts) / work.experts) ** work.top_k
        peers = ranks.replicas - 1
        size = rows * peers * chance * work.exchanged_bytes
        return EXCHANGE_COLLECTIVES * self.message(size / EXCHANGE_COLLECTIVES, peers, ranks.crosses_hosts)


def _routed(work: Work, rows: float, num_local_experts: int) -> tuple[float, float]:
    """Return one rank's expected load in an MoE layer: (token-expert pairs computed, distinct experts read).

    `rows` tokens are routed uniformly at random, and the rank holds `num_local_experts` of the experts. Both
    results are at least 1, because all ranks wait for the busiest one.
    """
    chance = work.top_k / work.experts
    return max(1.0, rows * num_local_experts * chance), max(
        1.0, num_local_experts * (1 - (1 - chance) ** rows)
    )
