"""Sizes a disaggregated cluster to serve the traffic within a latency target, on as few devices as it can.

Each role is sized separately:

- Vision, prefill and decode get enough nodes that none exceeds `MAX_UTILIZATION`, in computing or in KV
  transfer. Vision and prefill also get enough that the mean queueing delay of random arrivals fits --ttft.
- Decode uses the largest batch, up to `MAX_SEQUENCES`, that fits both --tpot and the KV cache.
- The shared KV store gets enough nodes to keep up with the transfers, and to keep every replica of the KV
  blocks and recurrent state checkpoints in memory for --cache-seconds.

Each rank transfers its own shard of the KV. If requests have much KV, a rank's transfer rate can determine
the number of workers, instead of the devices' speed.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from daybreak_cli.output import seconds_text, size_text
from daybreak_cli.tools.plan.request import Phase, PlannedRequest
from daybreak_cli.tools.plan.timing import Limit, TimeBreakdown
from daybreak_cli.tools.plan.traffic import Target
from daybreak_cli.tools.plan.workers import (
    MAX_RANKS,
    CapacityPlanner,
    MemoryEstimate,
    ParallelSizes,
    PlannedWorker,
)
from daybreak_core.settings import CPU_BATCH_LIMITS, Settings

MAX_UTILIZATION = 0.8  # Queueing delay grows steeply once a node is busier than this.
MAX_SEQUENCES, MAX_PROMPTS_IN_A_STEP = 256, 32
DEVICE_CHUNKS = (512, 2048, 8192)  # The values of --max-num-batched-tokens to try on an accelerator.
# Each role gets only a small limit for the other role's kind of batch, which leaves more memory for KV.
PREFILL_SEQUENCES, DECODE_CHUNK = 2 * MAX_PROMPTS_IN_A_STEP, 512
VISION_SLACK = 0.25  # The vision nodes' fraction of the time that --ttft leaves for queueing.
MAX_NODES = 10**9


class UnreachableTargetError(Exception):
    """Reports that no cluster meets the target. The message gives the cause and a remedy."""


@dataclass(frozen=True)
class NodePool:
    """Describes the proposed instances of one role: vision, prefill, decode or KV store.

    It gives their number, configuration and predicted load. A prefill or decode node is one worker, which may
    span several devices. KV store nodes have no devices. A field that does not apply to the role is None.
    """

    count: int
    devices: int  # The total over all nodes.
    busy: float  # Each node's utilization, from 0 to 1.
    limit: Limit | None = None  # The bottleneck that determines `count`.
    phase: Phase | None = None
    widths: ParallelSizes | None = None
    memory: MemoryEstimate | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    latency: float = 0.0  # Seconds added to the first token or, for decode, the time per token.
    follows_transfers: bool = False  # True if KV transfer determines `count`, and not the ranks' links.


@dataclass(frozen=True)
class Cluster:
    """Describes a planned cluster: each role's nodes, the totals, and the predicted mean latencies."""

    roles: dict[str, NodePool]
    devices: int
    hosts: int
    ttft_seconds: float
    tpot_seconds: float


@dataclass(frozen=True)
class _PrefillOption:
    """Describes one candidate for prefill: a worker, a chunk size and a number of prompts per batch."""

    worker: PlannedWorker
    memory: MemoryEstimate
    rows: int  # The chunk size, --max-num-batched-tokens.
    prompts: int  # The prompts that are batched together.
    time: TimeBreakdown
    service: float  # The seconds for which the batch occupies the worker.
    seconds: float  # The time to the first token, including KV transfer but not queueing.


def plan_cluster(planner: CapacityPlanner, request: PlannedRequest, target: Target) -> Cluster:
    """Size a cluster that meets `target`, choosing the candidate with the fewest devices for each role.

    Raise UnreachableTargetError if no worker has enough memory, if a latency limit cannot be met, or if the
    total exceeds `target.max_devices`.
    """
    sizer = _ClusterSizer(planner, request, target)
    decode = sizer.decode()
    vision = sizer.vision()
    prefill = sizer.prefill(vision.latency)
    roles = {"vision": vision, "prefill": prefill, "decode": decode, "kvstore": sizer.store()}
    devices = sum(pool.devices for pool in roles.values())
    if target.max_devices and devices > target.max_devices:
        parts = ", ".join(f"{pool.devices} for {role}" for role, pool in roles.items() if pool.devices)
        raise UnreachableTargetError(
            f"It takes {devices} devices ({parts}), and --max-devices is {target.max_devices}. "
            "Raise that, lower --request-rate, or allow more latency."
        )
    hosts = -(-devices // planner.hardware.devices_per_host)
    return Cluster(roles, devices, hosts, vision.latency + prefill.latency, decode.latency)


def smallest_worker(
    planner: CapacityPlanner, request: PlannedRequest
) -> tuple[PlannedWorker, MemoryEstimate] | None:
    """Find the worker configuration with the fewest devices that has memory for the model and one request.

    Return that worker and its predicted memory use, or None if no configuration has enough memory. The
    default --max-num-seqs and --max-num-batched-tokens are assumed, and a --max-model-len that is given must
    fit too. Decode context parallelism is considered only if no worker fits without it.
    """
    for worker in _workers_that_fit(planner, request):
        if memory := _memory_if_fits(planner, request, worker, *worker.settings.batch_limits):
            return worker, memory
    return None


def out_of_memory_message(planner: CapacityPlanner, request: PlannedRequest) -> str:
    """Return the message that explains that no worker has enough memory for the model and one request."""
    weights = next(planner.workers(1)).weight_bytes[0]
    tokens = max(request.num_tokens, planner.settings.max_model_len or 0)
    remedy = (
        "larger --kv-cache-memory-bytes"
        if planner.settings.kv_cache_memory_bytes
        else "smaller --quantization"
    )
    return (
        f"No worker of up to {MAX_RANKS} devices of {planner.hardware.memory_gib:.3g} GiB holds "
        f"{size_text(weights)} of weights and a context of {tokens:,} tokens. Use a {remedy}, "
        "--kv-cache-dtype int8, a shorter context, or other hardware."
    )


def _memory_if_fits(
    planner: CapacityPlanner,
    request: PlannedRequest,
    worker: PlannedWorker,
    sequences: int,
    rows: int,
    live: int = 1,
) -> MemoryEstimate | None:
    """Return the worker's memory use if its KV cache is large enough, and otherwise None.

    The cache must fit `live` requests at once, and one context of --max-model-len if that is given.
    `sequences` and `rows` are --max-num-seqs and --max-num-batched-tokens.
    """
    memory = worker.memory(sequences, rows)
    tokens = max(live * request.num_tokens, planner.settings.max_model_len or 0)
    return memory if memory and memory.tokens >= tokens and (memory.slots or live) >= live else None


def _workers_that_fit(planner: CapacityPlanner, request: PlannedRequest) -> Iterator[PlannedWorker]:
    """Yield the workers that have enough memory for one request, those with the fewest ranks first.

    Decode context parallelism is slow, so it is tried only if no worker fits without it.
    """
    for context_parallel in (False, True):
        found = False
        for worker in planner.workers(MAX_RANKS, context_parallel):
            if _memory_if_fits(planner, request, worker, 1, DECODE_CHUNK):
                found = True
                yield worker
        if found:
            return


def waiting_seconds(service: float, load: float, servers: int) -> float:
    """Return the mean queueing delay of an M/D/c queue, by Sakasegawa's approximation.

    Arrivals are random, and each takes `service` seconds. `load` is the arrival rate times `service`, and
    must be less than `servers`.
    """
    busy = load / servers
    return service * math.pow(busy, math.sqrt(2 * (servers + 1)) - 1) / (2 * servers * (1 - busy))


def _min_nodes(load: float, is_enough: Callable[[int], bool]) -> int:
    """Return the smallest node count that keeps utilization within `MAX_UTILIZATION` and passes `is_enough`.

    `load` is the work to be done, measured in fully busy nodes. `is_enough` is a further test of a node
    count, such as whether it meets a latency limit, and must hold for every count above one that passes. The
    result is at least 1, even with no load.
    """
    min_nodes = max(1, math.ceil(load / MAX_UTILIZATION))
    return min_nodes + bisect_left(range(min_nodes, min_nodes + MAX_NODES), True, key=is_enough)


def _cheapest(
    workers: Iterable[PlannedWorker], options: Callable[[PlannedWorker], Iterable[NodePool]]
) -> NodePool | None:
    """Return the candidate deployment that uses the fewest devices, or None if there is no candidate.

    `options` yields the candidates that can be built from one of the `workers`. Ties go to the lower latency.
    `workers` must be sorted by rank count, so that the search can stop early.
    """
    best = None
    for worker in workers:
        if best and worker.parallel_config.world_size > best.devices:
            break
        for pool in options(worker):
            if best is None or (pool.devices, pool.latency) < (best.devices, best.latency):
                best = pool
    return best


class _ClusterSizer:
    """Chooses the number and configuration of each role's nodes, for one kind of request and one target."""

    def __init__(self, planner: CapacityPlanner, request: PlannedRequest, target: Target) -> None:
        self._planner, self._request, self._target = planner, request, target
        self._rate = request.traffic.request_rate
        self._workers = list(_workers_that_fit(planner, request))
        if not self._workers:
            raise UnreachableTargetError(out_of_memory_message(planner, request))

    def decode(self) -> NodePool:
        """Return the decode pool of the fewest devices that meets --tpot, or raise UnreachableTargetError."""
        if pool := _cheapest(self._workers, self._decode_options):
            return pool
        worker = min(self._workers, key=lambda each: self._request.decode(each, 1).seconds)
        time = self._request.decode(worker, 1)
        raise UnreachableTargetError(
            f"A token takes at least {seconds_text(time.seconds)}, even alone on the quickest worker "
            f"({worker.parallel_sizes}), where {time.largest_part}. Raise --tpot, or use a smaller "
            "--quantization or other hardware."
        )

    def _decode_options(self, worker: PlannedWorker) -> Iterator[NodePool]:
        """Work out how many decode workers configured like `worker` the traffic needs, and yield the result.

        Yield nothing if even a batch of one misses --tpot or does not fit in memory. The number of workers
        assumes the largest batch, up to `MAX_SEQUENCES`, that meets both limits, and also covers the KV
        transfers. The predicted latency assumes the smallest batch that keeps up with the request rate.
        """
        request, rows = self._request, DECODE_CHUNK
        replicas = worker.parallel_config.dp_size

        def is_too_many(sequences: int) -> bool:
            is_slow = request.decode(worker, sequences).seconds > (self._target.tpot or math.inf)
            return is_slow or not _memory_if_fits(self._planner, request, worker, sequences, rows, sequences)

        def throughput(sequences: int) -> float:
            """Return the requests per second that one worker completes at this batch size."""
            return (
                replicas * sequences / request.decode(worker, sequences).seconds / request.traffic.output_len
            )

        batches = range(1, MAX_SEQUENCES + 1)
        if not (max_batch := bisect_right(batches, False, key=is_too_many)):
            return
        compute_load = self._rate / throughput(max_batch)
        transfer = request.seconds_to_transfer(request.transfer_bytes + request.stored_reply_bytes, worker)
        transfer_load = self._rate * transfer / replicas
        count = _min_nodes(max(compute_load, transfer_load), lambda _: True)
        typical_batch = 1 + bisect_left(
            batches[: max_batch - 1], True, key=lambda n: count * throughput(n) >= self._rate
        )
        time = request.decode(worker, typical_batch)
        yield NodePool(
            count,
            count * worker.parallel_config.world_size,
            max(compute_load, transfer_load) / count,
            "link" if transfer_load > compute_load else time.limit,
            Phase.of(time, typical_batch * replicas),
            worker.parallel_sizes,
            worker.memory(max_batch, rows),
            max_batch,
            rows,
            time.seconds,
            count > 1 and transfer_load > compute_load,
        )

    def vision(self) -> NodePool:
        """Return how many vision encoder nodes the traffic's images need, with their predicted latency.

        A model with a vision encoder gets one node even if the traffic has no images, because any request may
        contain one. Raise UnreachableTargetError if encoding the images and the fastest prefill already use
        up --ttft.
        """
        image, images = self._request.image, self._request.traffic.images
        if not image or not images:
            count = int(self._planner.unsharded.network.vision_encoder is not None)
            return NodePool(count, count, 0.0)
        service, slack = images * image.seconds, math.inf
        if self._target.ttft:
            slack = VISION_SLACK * (self._target.ttft - service - self._fastest_prefill().seconds)
            if slack <= 0:
                raise self._ttft_error()
        load = self._rate * service
        count = _min_nodes(load, lambda n: waiting_seconds(service, load, n) <= slack)
        latency = service + waiting_seconds(service, load, count)
        phase = Phase.of(image, self._request.image_tokens)
        return NodePool(count, count, load / count, image.limit, phase, latency=latency)

    def prefill(self, vision_seconds: float) -> NodePool:
        """Return the prefill pool of the fewest devices that meets --ttft, or raise UnreachableTargetError.

        `vision_seconds` is the part of --ttft that is already spent on images.
        """
        allowed = (self._target.ttft or math.inf) - vision_seconds

        def options(worker: PlannedWorker) -> Iterator[NodePool]:
            return (
                self._prefill_pool(option, allowed)
                for option in self._prefill_options(worker)
                if option.seconds < allowed
            )

        if pool := _cheapest(self._workers, options):
            return pool
        raise self._ttft_error()

    def _prefill_options(self, worker: PlannedWorker) -> Iterator[_PrefillOption]:
        """Yield the combinations of prefill chunk size and batch size that fit in `worker`'s memory.

        Each chunk size is tried with one prompt per batch, and with as many prompts as fill the chunk, up to
        `MAX_PROMPTS_IN_A_STEP`.
        """
        request = self._request
        for rows in (CPU_BATCH_LIMITS.max_num_batched_tokens,) if self._planner.on_cpu else DEVICE_CHUNKS:
            for prompts in sorted({1, max(1, min(rows // request.num_new_tokens, MAX_PROMPTS_IN_A_STEP))}):
                if memory := _memory_if_fits(
                    self._planner, request, worker, PREFILL_SEQUENCES, rows, prompts
                ):
                    time, service = request.prefill(worker, rows, prompts)
                    delay = request.seconds_to_transfer(request.fetched_bytes, worker)
                    delay += request.transfer_delay(worker, time.seconds, rows)
                    yield _PrefillOption(worker, memory, rows, prompts, time, service, time.seconds + delay)

    def _prefill_pool(self, option: _PrefillOption, allowed: float) -> NodePool:
        """Work out how many prefill workers configured as `option` the traffic needs.

        The result has the fewest workers that stay within `MAX_UTILIZATION` and whose mean time to the first
        token, including queueing, is at most `allowed` seconds.
        """
        request, replicas = self._request, option.worker.parallel_config.dp_size
        transfer = request.seconds_to_transfer(
            request.fetched_bytes + request.transfer_bytes + request.stored_prompt_bytes, option.worker
        )
        compute_load, transfer_load = self._rate * option.service / option.prompts, self._rate * transfer

        def latency(count: int) -> float:
            """Return the mean time to the first token with `count` workers of independent replicas."""
            queued = waiting_seconds(option.service, compute_load, count * replicas)
            return option.seconds + queued + waiting_seconds(transfer, transfer_load, count * replicas)

        load = max(compute_load, transfer_load) / replicas
        count = _min_nodes(load, lambda n: latency(n) <= allowed)
        return NodePool(
            count,
            count * option.worker.parallel_config.world_size,
            load / count,
            "link" if transfer_load > compute_load else option.time.limit,
            Phase.of(option.time, option.prompts * request.num_new_tokens * replicas),
            option.worker.parallel_sizes,
            option.memory,
            PREFILL_SEQUENCES,
            option.rows,
            latency(count),
            count > 1 and transfer_load > compute_load,
        )

    def _fastest_prefill(self) -> _PrefillOption:
        options = [option for worker in self._workers for option in self._prefill_options(worker)]
        if not options:
            raise UnreachableTargetError(out_of_memory_message(self._planner, self._request))
        return min(options, key=lambda option: option.seconds)

    def _ttft_error(self) -> UnreachableTargetError:
        """Return the error to raise if no cluster can meet --ttft.

        The message gives the shortest possible time to the first token, split into image encoding, prefill
        and KV transfer.
        """
        option, image = self._fastest_prefill(), self._request.image
        parts = {
            "encoding images": self._request.traffic.images * image.seconds if image else 0,
            f"in prefill, where {option.time.largest_part}": option.time.seconds,
            "in KV transfer": option.seconds - option.time.seconds,
        }
        listed = "; ".join(f"{seconds_text(seconds)} {what}" for what, seconds in parts.items() if seconds)
        return UnreachableTargetError(
            f"The first token takes at least {seconds_text(sum(parts.values()))}, even alone on the quickest "
            f"worker ({option.worker.parallel_sizes}): {listed}. Raise --ttft, shorten the prompts, "
            "or use other hardware."
        )

    def store(self) -> NodePool:
        """Return how many nodes of the shared KV store are needed to hold and serve the cached prefixes.

        The count is 0 if the traffic has no cached prefix, and otherwise at least the default number of KV
        replicas.
        """
        request = self._request
        if not request.fetched_bytes:
            return NodePool(0, 0, 0.0)
        written = self._rate * (request.stored_prompt_bytes + request.stored_reply_bytes)
        memory_load = written * request.traffic.cache_seconds / (self._planner.hardware.store_gib * 2**30)
        transfer_load = request.seconds_to_transfer(written + self._rate * request.fetched_bytes)
        count = max(Settings.kv_replicas, math.ceil(max(memory_load, transfer_load) / MAX_UTILIZATION))
        return NodePool(
            count,
            0,
            max(memory_load, transfer_load) / count,
            "link" if transfer_load > memory_load else "memory",
        )
