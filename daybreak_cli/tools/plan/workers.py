"""Lists candidate parallel sizes for a model, and predicts the memory and speed of a worker with each.

A device's memory is the sum of the weights in the backend's formats, the KV cache that the engine's own
`plan_capacity` chooses, a step's activations and logits, the sampler's state, and the runtime. On a CPU, the
KV cache becomes resident only as it fills.
"""

import contextlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import astuple, dataclass, replace
from functools import cache, cached_property
from itertools import product

from daybreak_cli.tools.plan.hardware import Hardware
from daybreak_cli.tools.plan.timing import CostModel, RankPeers, StepShape, TimeBreakdown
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
from daybreak_engine.shape_trace.packing import PackingEstimator
from daybreak_engine.shape_trace.rank import RankTrace
from daybreak_engine.shape_trace.work import Work

PIPELINE_PARALLEL_SIZES = (1, 2, 3, 4, 6, 8, 12, 16)
DATA_PARALLEL_SIZES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
MAX_RANKS = 512


@dataclass(frozen=True)
class ParallelSizes:
    """Holds a worker's parallel sizes. The fields are named after the flags of `daybreak serve`."""

    tensor_parallel_size: int
    pipeline_parallel_size: int
    data_parallel_size: int
    decode_context_parallel_size: int
    enable_expert_parallel: bool
    nnodes: int

    def __str__(self) -> str:
        names = ("tensor", "pipeline", "data", "context")
        parts = [f"{name} {size}" for name, size in zip(names, astuple(self), strict=False) if size > 1]
        return ", ".join(parts + ["expert parallel"] * self.enable_expert_parallel) or "one device"


@dataclass(frozen=True)
class MemoryEstimate:
    """Holds the predicted memory use of a worker's fullest device, in bytes, and its KV cache's capacity."""

    weights: int
    pool: int  # The KV cache pages and state slots.
    steps: int  # A step's activations and logits, and the sampler's state.
    runtime: int  # The process without a model.
    total: int
    # The tokens and state slots that each data-parallel replica's KV cache holds.
    tokens: int
    slots: int


@dataclass(frozen=True)
class PlannedStage:
    """Describes one rank of a pipeline stage: its operator calls, weight sizes and KV cache layout."""

    work: Counter[Work]
    transfer_bytes: int  # Sent to the next stage, per token.
    weight_bytes: int  # Excludes the routed experts.
    # Maps an expert count to the bytes of one expert, summed over the layers that have that many experts.
    expert_bytes: Counter[int]
    state: StateLayout


class CapacityPlanner:
    """Lists the worker configurations (parallel sizes) that could run one model on one kind of hardware.

    Many configurations shard the model in the same way, so the traced forward passes and the pipeline stage
    splits are cached. `unsharded` is the trace of the whole model on one rank.
    """

    def __init__(self, settings: Settings, model: Model, hardware: Hardware) -> None:
        self.settings, self.model, self.hardware = settings, model, hardware
        self.cost_model, self.on_cpu = CostModel(hardware), hardware.device == "cpu"
        numerics = choose_numerics(settings, model, self.on_cpu)
        self.packing = PackingEstimator(model, numerics, traits_of(FASTEST[hardware.device]))
        self.rank_trace, self.stages = cache(self._rank_trace), cache(self._stages)
        self.unsharded = self.rank_trace(1, 1, False)

    def workers(self, max_ranks: int, context_parallel: bool = False) -> Iterator["PlannedWorker"]:
        """Yield the candidate workers of at most `max_ranks` ranks, those with the fewest ranks first.

        The candidates are the combinations of `DATA_PARALLEL_SIZES`, `PIPELINE_PARALLEL_SIZES` and tensor
        parallel sizes that the engine accepts for the model. Their memory is not checked. Data parallelism is
        tried only with expert parallelism, tensor-parallel ranks stay within a host, and a worker takes
        either whole hosts or an even fraction of one. If `context_parallel` is true, every result uses decode
        context parallelism. Otherwise none does.
        """
        per_host = self.hardware.devices_per_host
        tensors = [n for n in range(1, per_host + 1) if per_host % n == 0]
        choices = sorted(
            product(DATA_PARALLEL_SIZES, PIPELINE_PARALLEL_SIZES, tensors),
            key=lambda sizes: sizes[0] * sizes[1] * sizes[2],
        )
        for (replicas, stages, tensor), expert_parallel in product(choices, (False, True)):
            ranks = replicas * stages * tensor
            leaves_gaps = ranks % per_host and per_host % ranks
            # Without expert parallelism, data-parallel replicas are no better than separate workers.
            if ranks > max_ranks or leaves_gaps or (replicas > 1 and not expert_parallel):
                continue
            for context in [n for n in tensors if tensor % n == 0 and (n > 1) == context_parallel]:
                parallel_sizes = ParallelSizes(
                    tensor, stages, replicas, context, expert_parallel, -(-ranks // per_host)
                )
                settings = replace(
                    self.settings, role="decode", device=self.hardware.device, **vars(parallel_sizes)
                )
                try:
                    check_parallel_sizes(
                        ParallelConfig.of(settings),
                        self.unsharded.scope.divisions,
                        self.unsharded.network.num_layers,
                    )
                except SetupError:
                    continue
                yield PlannedWorker(self, settings, parallel_sizes)

    def _rank_trace(self, tensor: int, context: int, expert_parallel: bool) -> RankTrace:
        return RankTrace(self.model, self.packing, tensor, context, expert_parallel)

    def _stages(self, rank_trace: RankTrace, count: int) -> list[PlannedStage]:
        """Split the traced layers into `count` pipeline stages, as the engine would."""
        depth, stages = rank_trace.network.num_layers, []
        for layers in ShardedDimension(depth, "layers", units=(1,)).shards(count):
            plain, routed = 0, Counter[int]()
            for each in rank_trace.scope.declarations:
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


class PlannedWorker:
    """Predicts the memory and step times of a worker with given parallel sizes.

    `weight_bytes` has the size of one rank's weights for each pipeline stage.
    """

    def __init__(self, planner: CapacityPlanner, settings: Settings, parallel_sizes: ParallelSizes) -> None:
        self._planner, self.settings, self.parallel_sizes = planner, settings, parallel_sizes
        self.parallel_config = config = ParallelConfig.of(settings)
        expert_ranks = config.dp_size * config.tp_size if config.expert_parallel else 1
        self._peers = RankPeers(config.tp_size, config.dp_size, expert_ranks, config.nnodes > 1)
        self.rank_trace = planner.rank_trace(config.tp_size, config.dcp_size, config.expert_parallel)
        self._stages = planner.stages(self.rank_trace, config.pp_size)
        self.weight_bytes = [
            stage.weight_bytes
            + sum(size * self._peers.num_local_experts(n) for n, size in stage.expert_bytes.items())
            for stage in self._stages
        ]

    def memory(self, sequences: int, rows: int) -> MemoryEstimate | None:
        """Return the memory use of the fullest device, or None if the worker does not fit in memory.

        `sequences` and `rows` are --max-num-seqs and --max-num-batched-tokens. The result's `tokens` and
        `slots` are the smallest over the pipeline stages, and `slots` is 0 for a model without recurrent
        state.
        """
        settings = replace(self.settings, max_num_seqs=sequences, max_num_batched_tokens=rows)
        if max(self.weight_bytes) < self._planner.hardware.memory_gib * 2**30:
            with contextlib.suppress(SetupError):
                ranks = [
                    self._rank_memory(settings, *each)
                    for each in zip(self._sizes, self.weight_bytes, strict=True)
                ]
                # On accelerators, each KV cache fills its device to the same total, so compare weights.
                fullest = max(ranks, key=lambda rank: rank.total if self._planner.on_cpu else rank.weights)
                slots = min((rank.slots for rank in ranks if rank.slots), default=0)
                if max(rank.total for rank in ranks) <= self._planner.hardware.memory_gib * 2**30:
                    return replace(fullest, tokens=min(rank.tokens for rank in ranks), slots=slots)
        return None

    @cached_property
    def _sizes(self) -> list[tuple[int, int, int | None]]:
        """Return, for each stage, the bytes of a page and of a state slot, and the backend's page limit."""
        traits, dtype = self._planner.packing.traits, self._planner.packing.numerics.kv_dtype
        return [
            (
                traits.page_tokens * token_bytes(stage.state, dtype),
                slot_bytes(stage.state),
                max_addressable_pages(stage.state, traits.page_tokens, traits.largest_state),
            )
            for stage in self._stages
        ]

    def rank_kv_bytes(self, tokens: int) -> float:
        """Return the most KV and recurrent state that any one rank holds for a request of `tokens` tokens."""
        page_tokens = self._planner.packing.traits.page_tokens * self.parallel_config.dcp_size
        return max(tokens / page_tokens * page + slot for page, slot, _ in self._sizes)

    def _rank_memory(
        self, settings: Settings, sizes: tuple[int, int, int | None], weights: int
    ) -> MemoryEstimate:
        """Predict the memory use of one rank that holds `weights` bytes of weights.

        `sizes` has the bytes of one KV cache page, the bytes of one sequence's recurrent state, and the most
        pages that the backend can address (None for no limit).
        """
        planner, (page, slot, addressable) = self._planner, sizes
        total, runtime = (
            int(gib * 2**30) for gib in (planner.hardware.memory_gib, planner.hardware.runtime_gib)
        )
        sequences, rows = settings.batch_limits
        row_bytes = 4 * len(self.rank_trace.network.head.shard.token_ids)  # One row of this rank's logits.
        logits = sequences * row_bytes * planner.packing.traits.sampling_copies
        # Doubled, because an accelerator's graphs have their own memory, and the CPU rounds allocations up to
        # powers of two.
        steps = 2 * (rows * self.rank_trace.text.peak_bytes + logits)
        # Each sequence has a row of logit biases and one of token counts. A CPU touches only those in use.
        steps += 0 if planner.on_cpu else 2 * (sequences + 1) * row_bytes
        device = None if planner.on_cpu else DeviceMemory(total, total - runtime - weights, weights, steps)
        page_tokens = planner.packing.traits.page_tokens * self.parallel_config.dcp_size
        pages_per_sequence = -(-planner.model.max_model_len // page_tokens)
        host = total * len(self.parallel_config.ranks_on(0))
        capacity = plan_capacity(
            settings, device, page, slot, pages_per_sequence, host_memory=host, weight_bytes=weights
        )
        pages = min(capacity.pages, addressable or capacity.pages)
        pool = pages * page + capacity.slots * slot
        return MemoryEstimate(
            weights,
            pool,
            steps,
            runtime,
            weights + pool + steps + runtime,
            pages * page_tokens,
            capacity.slots,
        )

    def stage_times(self, step: StepShape, sampled: float) -> list[TimeBreakdown]:
        """Predict each pipeline stage's time for the batch `step`, which samples `sampled` tokens."""
        cost_model, config = self._planner.cost_model, self.parallel_config
        step = replace(step, is_captured=step.is_captured and not config.exchanges_tokens)
        times = [cost_model.time(stage.work, step, self._peers) for stage in self._stages]
        for number, stage in enumerate(self._stages[:-1]):
            sending = cost_model.message(step.rows * stage.transfer_bytes, 1, config.nnodes > 1)
            times[number] = times[number].plus(TimeBreakdown(link=sending))
        if sampled:
            times[-1] = times[-1].plus(
                cost_model.time(self.rank_trace.text.logits, replace(step, rows=sampled), self._peers)
            )
        host = cost_model.host(sampled)
        # An accelerator runs a step while the host prepares the next, unless every MoE layer makes it wait.
        if not self._planner.on_cpu and not config.exchanges_tokens:
            host = TimeBreakdown(overhead=max(0.0, host.seconds - times[-1].seconds))
        return [*times[:-1], times[-1].plus(host)]

    def decode(self, sequences: int, context: float) -> TimeBreakdown:
        """Return the time per output token, for a batch of `sequences` with `context` tokens each.

        The batch is that of one data-parallel replica. With pipeline parallelism, it is split into
        micro-batches that are in different stages at once.
        """
        in_flight = min(sequences, self.parallel_config.pp_size)
        rows = -(-sequences // in_flight)
        times = self.stage_times(StepShape(rows, rows, context, is_captured=True), rows)
        return max(_total(times), TimeBreakdown().plus(_slowest(times), in_flight), key=sum)

    def prefill(self, cached: int, new: int, rows: int, prompts: int = 1) -> tuple[TimeBreakdown, float]:
        """Predict the prefill of `prompts` prompts that start together, in chunks of `rows` tokens.

        Each prompt has `cached` tokens in the KV cache already, and `new` tokens to compute. Return the
        batch's latency, and the seconds for which the batch occupies the worker. The two differ with pipeline
        parallelism, where a chunk occupies the worker only for the slowest stage's time.
        """
        chunks, rest = divmod(new * prompts, rows)
        if not rest:
            chunks, rest = chunks - 1, rows
        before = chunks * rows / prompts
        last = self.stage_times(StepShape(rest, prompts, cached + (before + new) / 2), prompts)
        if not chunks:
            return _total(last), _slowest(last).seconds
        full = self.stage_times(StepShape(rows, prompts, cached + before / 2), 0)
        busy = _slowest(last).seconds + chunks * _slowest(full).seconds
        # Chunks are pipelined, so each one after the first adds only its slowest stage's time.
        return _total(full).plus(_slowest(full), chunks - 1).plus(_slowest(last)), busy


def _slowest(times: list[TimeBreakdown]) -> TimeBreakdown:
    return max(times, key=sum)


def _total(times: list[TimeBreakdown]) -> TimeBreakdown:
    return TimeBreakdown(*map(sum, zip(*times, strict=True)))
