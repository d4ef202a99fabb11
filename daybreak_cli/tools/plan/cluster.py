"""The fewest devices that serve some traffic within a target, role by role."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from daybreak_cli.output import seconds_text, size_text
from daybreak_cli.tools.plan.request import Phase, PlannedRequest
from daybreak_cli.tools.plan.timing import Limit, Time
from daybreak_cli.tools.plan.traffic import Target
from daybreak_cli.tools.plan.workers import MAX_RANKS, Memory, ParallelSizes, Planner, Worker
from daybreak_core.settings import Settings

BUSIEST = 0.8  # Queues grow steeply past this share of a node's time.
MAX_SEQUENCES, MAX_PROMPTS_IN_A_STEP = 256, 32
DEVICE_CHUNKS = (512, 2048, 8192)
VISION_SLACK = 0.25  # Of the time that the target leaves for queueing, the share for images.
MAX_NODES = 10**9


class OutOfReach(Exception):
    """Why no cluster meets the target."""


@dataclass(frozen=True)
class Pool:
    """The nodes of one role."""

    count: int
    devices: int  # In all.
    busy: float
    limit: Limit | None = None  # What its count follows from.
    phase: Phase | None = None
    widths: ParallelSizes | None = None
    memory: Memory | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    latency: float = 0.0  # What it adds to the first token, or in decode to each one.
    follows_transfers: bool = False  # Its count follows from moving state, and not from its ranks' links.


@dataclass(frozen=True)
class Cluster:
    roles: dict[str, Pool]
    devices: int
    hosts: int
    ttft_seconds: float
    tpot_seconds: float


@dataclass(frozen=True)
class _Prefilling:
    """A way to run prompts."""

    worker: Worker
    memory: Memory
    rows: int
    prompts: int  # That share a step.
    time: Time
    service: float  # How long they keep others waiting.
    seconds: float  # To the first token, with no queue.


def plan_cluster(planner: Planner, request: PlannedRequest, target: Target) -> Cluster:
    sizer = _Sizer(planner, request, target)
    decode = sizer.decode()
    vision = sizer.vision()
    prefill = sizer.prefill(vision.latency)
    roles = {"vision": vision, "prefill": prefill, "decode": decode, "kvstore": sizer.store()}
    devices = sum(pool.devices for pool in roles.values())
    if target.max_devices and devices > target.max_devices:
        parts = ", ".join(f"{pool.devices} for {role}" for role, pool in roles.items() if pool.devices)
        raise OutOfReach(
            f"It takes {devices} devices ({parts}), and --max-devices is {target.max_devices}. "
            "Raise that, lower --request-rate, or allow more latency."
        )
    hosts = -(-devices // planner.hardware.devices_per_host)
    return Cluster(roles, devices, hosts, vision.latency + prefill.latency, decode.latency)


def narrowest_worker(planner: Planner, request: PlannedRequest) -> tuple[Worker, Memory] | None:
    """The first that holds a request with the default settings."""
    for worker in _all_workers(planner, request):
        if memory := _holding(
            planner, request, worker, Settings.max_num_seqs, Settings.max_num_batched_tokens
        ):
            return worker, memory
    return None


def no_room(planner: Planner, request: PlannedRequest) -> str:
    weights = next(planner.workers(1)).weight_bytes[0]
    tokens = max(request.length, planner.settings.max_model_len or 0)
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


def _holding(
    planner: Planner, request: PlannedRequest, worker: Worker, sequences: int, rows: int, live: int = 1
) -> Memory | None:
    """If its pool has room for `live` requests, and for one of any --max-model-len."""
    memory = worker.memory(sequences, rows)
    tokens = max(live * request.length, planner.settings.max_model_len or 0)
    return memory if memory and memory.tokens >= tokens and (memory.slots or live) >= live else None


def _all_workers(planner: Planner, request: PlannedRequest) -> Iterator[Worker]:
    """Those that hold a request. A context is spread only as a last resort, since that is slow."""
    for context_parallel in (False, True):
        found = False
        for worker in planner.workers(MAX_RANKS, context_parallel):
            if _holding(planner, request, worker, 1, Settings.max_num_batched_tokens):
                found = True
                yield worker
        if found:
            return


def waiting_seconds(service: float, load: float, servers: int) -> float:
    """The mean wait for random arrivals and even service, by Sakasegawa's approximation of M/D/c."""
    busy = load / servers
    return service * math.pow(busy, math.sqrt(2 * (servers + 1)) - 1) / (2 * servers * (1 - busy))


def _fewest(load: float, is_enough: Callable[[int], bool]) -> int:
    """`load` is in nodes that would be busy all the time."""
    min_nodes = max(1, math.ceil(load / BUSIEST))
    return min_nodes + bisect_left(range(min_nodes, min_nodes + MAX_NODES), True, key=is_enough)


def _cheapest(workers: Iterable[Worker], options: Callable[[Worker], Iterable[Pool]]) -> Pool | None:
    best = None
    for worker in workers:
        if best and worker.grid.world_size > best.devices:
            break
        for pool in options(worker):
            if best is None or (pool.devices, pool.latency) < (best.devices, best.latency):
                best = pool
    return best


class _Sizer:
    def __init__(self, planner: Planner, request: PlannedRequest, target: Target) -> None:
        self._planner, self._request, self._target = planner, request, target
        self._rate = request.traffic.request_rate
        self._workers = list(_all_workers(planner, request))
        if not self._workers:
            raise OutOfReach(no_room(planner, request))

    def decode(self) -> Pool:
        if pool := _cheapest(self._workers, self._decode_options):
            return pool
        worker = min(self._workers, key=lambda each: self._request.decode(each, 1).seconds)
        time = self._request.decode(worker, 1)
        raise OutOfReach(
            f"A token takes at least {seconds_text(time.seconds)}, even alone on the quickest worker "
            f"({worker.widths}), where {time.largest_part}. Raise --tpot, or use a smaller --quantization or "
            "other hardware."
        )

    def _decode_options(self, worker: Worker) -> Iterator[Pool]:
        request, rows, replicas = self._request, Settings.max_num_batched_tokens, worker.grid.dp_size

        def is_too_many(sequences: int) -> bool:
            is_slow = request.decode(worker, sequences).seconds > (self._target.tpot or math.inf)
            return is_slow or not _holding(self._planner, request, worker, sequences, rows, sequences)

        def served(sequences: int) -> float:
            """Requests a second."""
            return (
                replicas * sequences / request.decode(worker, sequences).seconds / request.traffic.output_len
            )

        batches = range(1, MAX_SEQUENCES + 1)
        if not (max_batch := bisect_right(batches, False, key=is_too_many)):
            return
        computing = self._rate / served(max_batch)
        moving = self._rate * request.moving(request.transfer_bytes + request.kept_reply_bytes)
        count = _fewest(max(computing, moving), lambda _: True)
        usual = 1 + bisect_left(batches[: max_batch - 1], True, key=lambda n: count * served(n) >= self._rate)
        time = request.decode(worker, usual)
        yield Pool(
            count,
            count * worker.grid.world_size,
            max(computing, moving) / count,
            "link" if moving > computing else time.limit,
            Phase.of(time, usual * replicas),
            worker.widths,
            worker.memory(max_batch, rows),
            max_batch,
            rows,
            time.seconds,
            count > 1 and moving > computing,
        )

    def vision(self) -> Pool:
        """A model with a tower always gets a node, as any request may bring an image."""
        image, images = self._request.image, self._request.traffic.images
        if not image or not images:
            count = int(self._planner.whole.network.vision_encoder is not None)
            return Pool(count, count, 0.0)
        service, slack = images * image.seconds, math.inf
        if self._target.ttft:
            slack = VISION_SLACK * (self._target.ttft - service - self._quickest_prefill().seconds)
            if slack <= 0:
                raise self._too_slow()
        load = self._rate * service
        count = _fewest(load, lambda n: waiting_seconds(service, load, n) <= slack)
        latency = service + waiting_seconds(service, load, count)
        phase = Phase.of(image, self._request.image_tokens)
        return Pool(count, count, load / count, image.limit, phase, latency=latency)

    def prefill(self, vision_seconds: float) -> Pool:
        allowed = (self._target.ttft or math.inf) - vision_seconds

        def options(worker: Worker) -> Iterator[Pool]:
            return (self._prefill_pool(way, allowed) for way in self._ways(worker) if way.seconds < allowed)

        if pool := _cheapest(self._workers, options):
            return pool
        raise self._too_slow()

    def _ways(self, worker: Worker) -> Iterator[_Prefilling]:
        """Each size of chunk, with one prompt and with as many as fill it."""
        request = self._request
        for rows in (Settings.max_num_batched_tokens,) if self._planner.on_cpu else DEVICE_CHUNKS:
            for prompts in sorted({1, max(1, min(rows // request.new, MAX_PROMPTS_IN_A_STEP))}):
                if memory := _holding(self._planner, request, worker, Settings.max_num_seqs, rows, prompts):
                    time, service = request.prefill(worker, rows, prompts)
                    moving = request.moving(request.fetched_bytes) + request.transfer_seconds(
                        time.seconds, rows
                    )
                    yield _Prefilling(worker, memory, rows, prompts, time, service, time.seconds + moving)

    def _prefill_pool(self, way: _Prefilling, allowed: float) -> Pool:
        request, replicas = self._request, way.worker.grid.dp_size
        transfer = request.moving(request.fetched_bytes + request.transfer_bytes + request.kept_prompt_bytes)
        computing, moving = self._rate * way.service / way.prompts, self._rate * transfer

        def latency(count: int) -> float:
            """One process moves the state of all of a worker's replicas."""
            queued = waiting_seconds(way.service, computing, count * replicas)
            return way.seconds + queued + waiting_seconds(transfer, moving, count)

        load = max(computing / replicas, moving)
        count = _fewest(load, lambda n: latency(n) <= allowed)
        return Pool(
            count,
            count * way.worker.grid.world_size,
            load / count,
            "link" if moving > computing / replicas else way.time.limit,
            Phase.of(way.time, way.prompts * request.new * replicas),
            way.worker.widths,
            way.memory,
            Settings.max_num_seqs,
            way.rows,
            latency(count),
            count > 1 and moving > computing / replicas,
        )

    def _quickest_prefill(self) -> _Prefilling:
        ways = [way for worker in self._workers for way in self._ways(worker)]
        if not ways:
            raise OutOfReach(no_room(self._planner, self._request))
        return min(ways, key=lambda way: way.seconds)

    def _too_slow(self) -> OutOfReach:
        way, image = self._quickest_prefill(), self._request.image
        parts = {
            "encoding images": self._request.traffic.images * image.seconds if image else 0,
            f"in prefill, where {way.time.largest_part}": way.time.seconds,
            "moving state": way.seconds - way.time.seconds,
        }
        listed = "; ".join(f"{seconds_text(seconds)} {what}" for what, seconds in parts.items() if seconds)
        return OutOfReach(
            f"The first token takes at least {seconds_text(sum(parts.values()))}, even alone on the quickest "
            f"worker ({way.worker.widths}): {listed}. Raise --ttft, shorten the prompts, or use other "
            "hardware."
        )

    def store(self) -> Pool:
        request = self._request
        if not request.fetched_bytes:
            return Pool(0, 0, 0.0)
        written = self._rate * (request.kept_prompt_bytes + request.kept_reply_bytes)
        keeping = written * request.traffic.cache_seconds / (self._planner.hardware.store_gib * 2**30)
        moving = request.moving(written + self._rate * request.fetched_bytes)
        count = max(Settings.kv_replicas, math.ceil(max(keeping, moving) / BUSIEST))
        return Pool(count, 0, max(keeping, moving) / count, "link" if moving > keeping else "memory")
