"""The workers that the engine accepts for a model, each with its memory and the time of its steps."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import astuple, dataclass, replace
from functools import cache, cached_property
from itertools import product

from daybreak_cli.tools.plan.hardware import Hardware
from daybreak_cli.tools.plan.timing import RankPeers, Step, Time, Timer
from daybreak_core.architectures.description import Model
from daybreak_core.architectures.state import StateLayout
from daybreak_core.errors import SetupError
from daybreak_core.settings import Settings
from daybreak_engine.accelerator import DeviceMemory
from daybreak_engine.backends import FASTEST
from daybreak_engine.distributed.parallel_config import ParallelConfig
from daybreak_engine.distributed.placement import ShardedDimension
from daybreak_engine.distributed.size_checks import check_parallel_sizes
from daybreak_engine.kv_cache.capacity import max_addressable_pages, plan_capacity
from daybreak_engine.kv_cache.pools import slot_bytes, token_bytes
from daybreak_engine.numerics import choose_numerics
from daybreak_engine.shape_trace.backends import traits_of
from daybreak_engine.shape_trace.packing import Packing
from daybreak_engine.shape_trace.rank import RankTrace
from daybreak_engine.shape_trace.work import Work

STAGES = (1, 2, 3, 4, 6, 8, 12, 16)
REPLICAS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
MAX_RANKS = 512


@dataclass(frozen=True)
class ParallelSizes:
    """Under the names of the flags."""

    tensor_parallel_size: int
    pipeline_parallel_size: int
    data_parallel_size: int
    decode_context_parallel_size: int
    enable_expert_parallel: bool
    nnodes: int

    def __str__(self) -> str:
        names = ("tensor", "pipeline", "data", "context")
        parts = [f"{name} {width}" for name, width in zip(names, astuple(self), strict=False) if width > 1]
        return ", ".join(parts + ["expert parallel"] * self.enable_expert_parallel) or "one device"


@dataclass(frozen=True)
class Memory:
    """In bytes, on a worker's fullest device."""

    weights: int
    pool: int
    steps: int
    runtime: int
    total: int
    # What the pool holds, for each replica.
    tokens: int
    slots: int


@dataclass(frozen=True)
class PlannedStage:
    """One rank's part of a pipeline stage."""

    work: Counter[Work]
    transfer_bytes: int
    weight_bytes: int  # Without the routed experts,
    expert_bytes: Counter[int]  # and, by how many a layer has, those of one expert in each layer.
    state: StateLayout


class Planner:
    """One model on one kind of hardware. It keeps the surveys, which many workers share."""

    def __init__(self, settings: Settings, model: Model, hardware: Hardware) -> None:
        self.settings, self.model, self.hardware = settings, model, hardware
        self.timer, self.on_cpu = Timer(hardware), hardware.device == "cpu"
        numerics = choose_numerics(settings, model, self.on_cpu)
        self.packing = Packing(model, numerics, traits_of(FASTEST[hardware.device]))
        self.rank_trace, self.stages = cache(self._rank_trace), cache(self._stages)
        self.whole = self.rank_trace(1, 1, False)

    def workers(self, max_ranks: int, context_parallel: bool = False) -> Iterator["Worker"]:
        """The narrowest first. Tensor ranks stay within a host, and workers fill hosts evenly."""
        per_host = self.hardware.devices_per_host
        tensors = [n for n in range(1, per_host + 1) if per_host % n == 0]
        choices = sorted(
            product(REPLICAS, STAGES, tensors), key=lambda widths: widths[0] * widths[1] * widths[2]
        )
        for (replicas, stages, tensor), expert_parallel in product(choices, (False, True)):
            ranks = replicas * stages * tensor
            leaves_gaps = ranks % per_host and per_host % ranks
            # Replicas that share no experts are no better than as many workers.
            if ranks > max_ranks or leaves_gaps or (replicas > 1 and not expert_parallel):
                continue
            for context in [n for n in tensors if tensor % n == 0 and (n > 1) == context_parallel]:
                widths = ParallelSizes(
                    tensor, stages, replicas, context, expert_parallel, -(-ranks // per_host)
                )
                settings = replace(self.settings, role="decode", **vars(widths))
                try:
                    check_parallel_sizes(
                        ParallelConfig.of(settings), self.whole.scope.divisions, self.whole.network.num_layers
                    )
                except SetupError:
                    continue
                yield Worker(self, settings, widths)

    def _rank_trace(self, tensor: int, context: int, expert_parallel: bool) -> RankTrace:
        return RankTrace(self.model, self.packing, tensor, context, expert_parallel)

    def _stages(self, rank_trace: RankTrace, count: int) -> list[PlannedStage]:
        depth, stages = rank_trace.network.num_layers, []
        for layers in ShardedDimension(depth, "layers", units=(1,)).shards(count):
            plain, routed = 0, Counter[int]()
            for each in rank_trace.scope.held:
                if (
                    each.part == "text"
                    and (depth - 1 if each.layer_index is None else each.layer_index) in layers
                ):
                    if each.experts:
                        routed[each.experts] += rank_trace.sizes[id(each)]
                    else:
                        plain += rank_trace.sizes[id(each)]
            work = sum((rank_trace.text.layers[number] for number in layers), Counter[Work]())
            stages.append(
                PlannedStage(
                    work, rank_trace.text.transfer_bytes[layers[-1]], plain, routed, rank_trace.state(layers)
                )
            )
        return stages


class Worker:
    def __init__(self, planner: Planner, settings: Settings, widths: ParallelSizes) -> None:
        self._planner, self.settings, self.widths = planner, settings, widths
        self.grid = grid = ParallelConfig.of(settings)
        sharers = grid.dp_size * grid.tp_size if grid.expert_parallel else 1
        self._peers = RankPeers(grid.tp_size, grid.dp_size, sharers, grid.nnodes > 1)
        self.rank_trace = planner.rank_trace(grid.tp_size, grid.dcp_size, grid.expert_parallel)
        self._stages = planner.stages(self.rank_trace, grid.pp_size)
        self.weight_bytes = [
            stage.weight_bytes + sum(size * self._peers.held(n) for n, size in stage.expert_bytes.items())
            for stage in self._stages
        ]

    def memory(self, sequences: int, rows: int) -> Memory | None:
        """With these as --max-num-seqs and --max-num-batched-tokens. None if the engine would not start."""
        settings = replace(self.settings, max_num_seqs=sequences, max_num_batched_tokens=rows)
        if max(self.weight_bytes) < self._planner.hardware.memory_gib * 2**30:
            with contextlib.suppress(SetupError):
                ranks = [
                    self._rank_memory(settings, *each)
                    for each in zip(self._sizes, self.weight_bytes, strict=True)
                ]
                # On an accelerator, every pool grows to the same total.
                fullest = max(ranks, key=lambda rank: rank.total if self._planner.on_cpu else rank.weights)
                slots = min((rank.slots for rank in ranks if rank.slots), default=0)
                if max(rank.total for rank in ranks) <= self._planner.hardware.memory_gib * 2**30:
                    return replace(fullest, tokens=min(rank.tokens for rank in ranks), slots=slots)
        return None

    @cached_property
    def _sizes(self) -> list[tuple[int, int, int | None]]:
        """For each stage, a page's bytes, a slot's, and the most pages."""
        traits, dtype = self._planner.packing.traits, self._planner.packing.numerics.kv_dtype
        return [
            (
                traits.page_tokens * token_bytes(stage.state, dtype),
                slot_bytes(stage.state),
                max_addressable_pages(stage.state, traits.page_tokens, traits.largest_state),
            )
            for stage in self._stages
        ]

    def _rank_memory(self, settings: Settings, sizes: tuple[int, int, int | None], weights: int) -> Memory:
        planner, (page, slot, addressable) = self._planner, sizes
        total, runtime = (
            int(gib * 2**30) for gib in (planner.hardware.memory_gib, planner.hardware.runtime_gib)
        )
        logits = settings.max_num_seqs * planner.model.architecture.vocab_size * 4
        # Twice: an accelerator's graphs keep their own memory, and the CPU's blocks are powers of two.
        steps = 2 * (settings.max_num_batched_tokens * self.rank_trace.text.peak_bytes + logits)
        device = None if planner.on_cpu else DeviceMemory(total, total - runtime - weights, weights, steps)
        page_tokens = planner.packing.traits.page_tokens * self.grid.dcp_size
        longest = -(-planner.model.max_model_len // page_tokens)
        host = total * len(self.grid.ranks_on(0))
        capacity = plan_capacity(
            settings, device, page, slot, longest, host_memory=host, weight_bytes=weights
        )
        pages = min(capacity.pages, addressable or capacity.pages)
        pool = pages * page + capacity.slots * slot
        return Memory(
            weights,
            pool,
            steps,
            runtime,
            weights + pool + steps + runtime,
            pages * page_tokens,
            capacity.slots,
        )

    def stage_times(self, step: Step, sampled: float) -> list[Time]:
        """`sampled` of the step's rows give a token."""
        timer, grid = self._planner.timer, self.grid
        step = replace(step, is_captured=step.is_captured and not grid.exchanges_tokens)
        times = [timer.time(stage.work, step, self._peers) for stage in self._stages]
        for number, stage in enumerate(self._stages[:-1]):
            sending = timer.message(step.rows * stage.transfer_bytes, 1, grid.nnodes > 1)
            times[number] = times[number].plus(Time(link=sending))
        if sampled:
            times[-1] = times[-1].plus(
                timer.time(self.rank_trace.text.logits, replace(step, rows=sampled), self._peers)
            )
        return [*times[:-1], times[-1].plus(timer.host(sampled))]

    def decode(self, sequences: int, context: float) -> Time:
        """From one token of a reply to its next. Each stage has a share of the sequences in flight."""
        in_flight = min(sequences, self.grid.pp_size)
        rows = -(-sequences // in_flight)
        times = self.stage_times(Step(rows, rows, context, is_captured=True), rows)
        return max(_total(times), Time().plus(_slowest(times), in_flight), key=sum)

    def prefill(self, cached: int, new: int, rows: int, prompts: int = 1) -> tuple[Time, float]:
        """For prompts that start together, in chunks of `rows`: how long they take, and occupy the worker."""
        chunks, rest = divmod(new * prompts, rows)
        if not rest:
            chunks, rest = chunks - 1, rows
        before = chunks * rows / prompts
        last = self.stage_times(Step(rest, prompts, cached + (before + new) / 2), prompts)
        if not chunks:
            return _total(last), _slowest(last).seconds
        full = self.stage_times(Step(rows, prompts, cached + before / 2), 0)
        busy = _slowest(last).seconds + chunks * _slowest(full).seconds
        # Chunks follow each other down the stages.
        return _total(full).plus(_slowest(full), chunks - 1).plus(_slowest(last)), busy


def _slowest(times: list[Time]) -> Time:
    return max(times, key=sum)


def _total(times: list[Time]) -> Time:
    return Time(*map(sum, zip(*times, strict=True)))
