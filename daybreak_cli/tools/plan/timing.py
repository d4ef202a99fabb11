"""How long a step takes. Each call is bound by its arithmetic or by its reading, and calls add up."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from daybreak_cli.tools.plan.hardware import Hardware
from daybreak_engine.shape_trace.work import Work

Limit = Literal["compute", "memory", "link"]
EXCHANGE_COLLECTIVES = 3  # Whose turn it is, the rows, and the results.


class Time(NamedTuple):
    """Seconds, by what they are spent waiting for. Overhead is the fixed cost of calls, steps and tokens."""

    compute: float = 0.0
    memory: float = 0.0
    link: float = 0.0
    overhead: float = 0.0

    @property
    def seconds(self) -> float:
        return sum(self)

    @property
    def limit(self) -> Limit:
        parts: dict[Limit, float] = {"compute": self.compute, "memory": self.memory, "link": self.link}
        return max(parts, key=parts.__getitem__)

    @property
    def largest_part(self) -> str:
        name, part = max(self._asdict().items(), key=lambda pair: pair[1])
        return f"{part / self.seconds:.0%} of the time is {name}"

    def plus(self, other: "Time", factor: float = 1.0) -> "Time":
        return Time(*(mine + factor * theirs for mine, theirs in zip(self, other, strict=True)))


@dataclass(frozen=True)
class Step:
    rows: float
    sequences: float
    context: float  # The tokens that a row sees, on average.
    is_captured: bool = False


@dataclass(frozen=True)
class RankPeers:
    """Whom a rank works with."""

    tensor: int = 1
    replicas: int = 1  # That step together.
    expert_ranks: int = 1  # That whole experts are shared out over.
    crosses_hosts: bool = False

    def held(self, experts: int) -> int:
        return -(-experts // self.expert_ranks)


class Timer:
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

    def host(self, tokens: float) -> Time:
        """Scheduling a step, and drawing and sending its tokens."""
        hardware = self._hardware
        return Time(overhead=(hardware.step_microseconds + tokens * hardware.token_microseconds) / 1e6)

    def message(self, size: float, peers: int, crosses_hosts: bool) -> float:
        hardware, rate = self._hardware, self._network if crosses_hosts else self._link
        if hardware.pairwise_links and not crosses_hosts:
            rate *= peers / (hardware.devices_per_host - 1)
        return hardware.collective_microseconds / 1e6 + size / rate

    def time(self, calls: Mapping[Work, int], step: Step, ranks: RankPeers) -> Time:
        compute = memory = link = 0.0
        for work, count in calls.items():
            rows, weight_bytes = step.rows, float(work.weight_bytes)
            if work.link_bytes:
                link += count * self.message(rows * work.link_bytes, ranks.tensor - 1, False)
            products = rows * work.products
            if work.experts:
                pairs, touched = _routed(work, rows * ranks.replicas, ranks.held(work.experts))
                products, weight_bytes = pairs * work.products, touched * weight_bytes
                link += count * self._exchange(work, rows, ranks)
            seen = min(step.context, work.max_keys or step.context)
            # The rows of one sequence read the same keys.
            keys = min(rows * seen, step.sequences * step.context)
            state_bytes = keys * work.key_bytes + step.sequences * work.slot_bytes
            rate = self._products.get(work.arithmetic) or self._products["float"]
            computing = (products + rows * seen * work.key_products) / rate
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
        return Time(compute, memory, link, sum(calls.values()) * each / 1e6)

    def _exchange(self, work: Work, rows: float, ranks: RankPeers) -> float:
        """A row goes once to each other replica that holds any of its experts."""
        if ranks.replicas == 1:
            return 0.0
        chance = 1 - (1 - ranks.held(work.experts) / work.experts) ** work.top_k
        peers = ranks.replicas - 1
        size = rows * peers * chance * work.exchanged_bytes
        return EXCHANGE_COLLECTIVES * self.message(size / EXCHANGE_COLLECTIVES, peers, ranks.crosses_hosts)


def _routed(work: Work, rows: float, held: int) -> tuple[float, float]:
    """How many (row, expert) pairs a rank computes, and how many experts it reads, if choices are even.

    All wait for the busiest rank, which has at least one.
    """
    chance = work.top_k / work.experts
    return max(1.0, rows * held * chance), max(1.0, held * (1 - (1 - chance) ** rows))
