"""Tracks which workers can serve a model revision: the reachable, responsive ones with matching weights."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

import grpc

from daybreak.v1.admin_pb2 import StatusRequest, StatusResponse
from daybreak.v1.admin_pb2_grpc import AdminStub
from daybreak_core.mesh.membership import Member
from daybreak_core.mesh.node import Node
from daybreak_core.mesh.zones import is_edge, reaches
from daybreak_core.settings import CPU_BATCH_LIMITS, DEFAULT_REVISION, Role
from gateway.api_servers.counts import OpenCount, local_count
from gateway.errors import UnavailableError
from gateway.routing.bandwidth import LinkEstimates
from gateway.routing.worker_load import WorkerLoads
from gateway.routing.worker_stream import WorkerStreams

logger = logging.getLogger(__name__)

# How long a request with no deadline waits for a worker: enough for one to restart and map its weights.
WORKER_WAIT_SECONDS = 60.0
# A reply that has begun waits this long for a replacement that is still loading a large model.
LOADING_WAIT_SECONDS = 600.0
# The wait on any revision but the stable one, which can take the request over: enough for a probe or two.
CANARY_WAIT_SECONDS = 1.0
PROBE_SECONDS = 0.2

T = TypeVar("T")


class Router:
    """Keeps the list of one model revision's usable workers up to date, with their load and link speeds.

    `Planner` picks among these workers. A worker that is unreachable or shutting down is excluded, which
    means that it gets no requests until it answers a status call again.
    """

    def __init__(
        self,
        node: Node,
        model_name: str,
        revision: str,
        roles: Sequence[Role],
        open_count: OpenCount = local_count,
    ) -> None:
        """Start with no workers. The revision is ready once each of `roles` has a usable worker."""
        self._node = node
        self._model_name, self._revision = model_name, revision
        self._roles = roles
        self.is_stable = True
        self.on_change: Callable[[], None] = lambda: None
        # The fingerprint of the workers that new requests go to.
        self.fingerprint = ""
        # Set, and replaced, whenever the usable workers may have changed.
        self.changed = asyncio.Event()
        # How many sequences the decode workers run at once. While there are none, the last value stays.
        self.num_slots = CPU_BATCH_LIMITS.max_num_seqs
        self.loads, self.links = WorkerLoads(open_count), LinkEstimates(node)
        self.streams = WorkerStreams(node.channels, self._record_kv_usage)
        self._usable: dict[tuple[Role, str], list[Member]] = {}
        self._context_limits: list[int] = []
        self._probes: dict[str, asyncio.Task[None]] = {}
        self._step_watches: dict[Member, asyncio.Task[bool]] = {}
        self._roles_seen: set[Role] = set()
        # The ids of ready workers that get no requests, because they have another fingerprint.
        self.mismatched: set[str] = set()

    async def run(self) -> None:
        """Keep the list of usable workers up to date as workers join and leave. Runs until cancelled."""
        self.streams.keep_open()  # The gateway's own revision may be dropped, and come back later.
        try:
            while True:
                self.refresh()
                await self._node.members.changed()
        finally:
            self.links.close()
            self.streams.close_when_idle()
            for task in (*self._probes.values(), *self._step_watches.values()):
                task.cancel()

    @property
    def kv_is_full(self) -> bool:
        """Whether every decode worker that this gateway would use reports a KV cache above its watermark.

        This is False if there is no such worker.
        """
        decodes = self.nearest(self.usable("decode"))
        return bool(decodes) and all(self.loads.of[member.id].kv_is_full for member in decodes)

    def _record_kv_usage(self, worker: Member, is_full: bool) -> None:
        if load := self.loads.of.get(worker.id):
            load.record_kv_usage(is_full)

    def to_avoid(self, slow_zones: frozenset[str]) -> list[str]:
        """Return the addresses of the services from which a worker should not fetch cached KV blocks.

        These are the services that have stopped responding, and all services in `slow_zones`.
        """
        members = self._node.members.all() if self._probes or slow_zones else ()
        return [m.address for m in members if m.id in self._probes or m.zone in slow_zones]

    def missing_roles(self) -> list[Role]:
        """Return the roles that the revision needs, such as "decode" or "vision", with no usable worker.

        A gateway in an edge zone requires only "decode", so that it still answers text requests after losing
        the cloud's vision service.
        """
        needed = ["decode"] if is_edge(self._node.members.me.zone) else self._roles
        return [role for role in self._roles if role in needed and not self.usable(role)]

    def context_limits(self) -> list[int]:
        """Return the maximum context length of each prefill and decode worker in use.

        These are the ready workers with the current fingerprint, including any that are unresponsive. A
        worker that announces no limit is left out. The caller must not change the list.
        """
        return self._context_limits

    def usable(self, role: Role, fingerprint: str | None = None) -> list[Member]:
        """Return the services of a role that can take requests now: they are ready, and not unresponsive.

        Workers must also have `fingerprint`, the digest of their weights and settings. It defaults to the
        fingerprint that new requests go to. The list is cached, so the caller must not change it.
        """
        key = (role, fingerprint or self.fingerprint)
        if key not in self._usable:
            ready = self._node.members.ready(role)
            self._usable[key] = [m for m in ready if self._matches(m, key[1]) and m.id not in self._probes]
        return self._usable[key]

    def nearest(self, members: list[Member], zone: str | None = None) -> list[Member]:
        """Return the services among `members` that are in `zone`, which defaults to the gateway's zone.

        If that zone has none of them, return all the ones that can be called from it.
        """
        zone = self._node.members.me.zone if zone is None else zone
        return [m for m in members if m.zone == zone] or [m for m in members if reaches(zone, m.zone)]

    def least_busy(self, members: list[Member], preferred: str = "") -> Member | None:
        """Return the service whose id is `preferred`, or else the least loaded one. None if there are none.

        Services whose KV cache is not full come first, and then those with the fewest open calls from this
        gateway. A tie goes to the least recently used service. This is for work where cached prefixes do not
        matter: encoding an image, or migrating a reply.
        """

        def rank(member: Member) -> tuple[bool, bool, int, int]:
            load = self.loads.of[member.id]
            return member.id != preferred, load.kv_is_full, load.calls, load.last_turn

        return min(members, key=rank, default=None)

    async def wait_for(
        self, role: Role, choose: Callable[[], T | None], fingerprint: str | None, *, has_deadline: bool
    ) -> T:
        """Call `choose` now, and again whenever the workers change, and return its first non-None result.

        Raises UnavailableError after WORKER_WAIT_SECONDS, or at once if the revision has never had a worker
        of `role`. On a revision other than the stable one, the limit is CANARY_WAIT_SECONDS. On the stable
        one, `has_deadline` (the client gave a timeout) removes the limit, and the caller must enforce that
        timeout.

        `fingerprint` identifies the weights and settings of the workers that began the reply, and is None for
        a reply that has not begun. It does not filter the results of `choose`. A reply that has begun waits
        up to LOADING_WAIT_SECONDS while a worker of `role` is starting.
        """
        if (chosen := choose()) is not None:
            return chosen
        seconds = None if has_deadline else WORKER_WAIT_SECONDS
        now = asyncio.get_running_loop().time
        began = now()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds if role in self._roles_seen else 0) as timeout:
                while (chosen := choose()) is None:
                    if not self.is_stable:
                        soon = now() + CANARY_WAIT_SECONDS
                        timeout.reschedule(min(timeout.when() or soon, soon))
                    elif fingerprint and seconds and role in self._roles_seen:
                        is_loading = any((m.role, m.state) == (role, "starting") for m in self._workers())
                        timeout.reschedule(began + (LOADING_WAIT_SECONDS if is_loading else seconds))
                    await self.changed.wait()
                return chosen
        if fingerprint and self.usable(role) and not self.usable(role, fingerprint):
            raise UnavailableError(
                "The workers that began this reply are gone. Those that are left have other weights, "
                "settings or code, so they cannot go on with it. Send the request again.",
                "no_worker",
            )
        raise no_worker_error(self._node, role, self._model_name, self._revision)

    async def wait_while_reserved(self, since: float | None) -> None:
        """Wait until the workers change, for a request that is blocked by the quarantine's reserved workers.

        `since` is the monotonic time at which the request began to wait. Raises UnavailableError
        WORKER_WAIT_SECONDS after that time. With None, there is no time limit.
        """
        try:
            async with asyncio.timeout(
                None if since is None else since + WORKER_WAIT_SECONDS - time.monotonic()
            ):
                await self.changed.wait()
        except TimeoutError:
            raise UnavailableError(
                "The workers are reserved for retrying requests that may have crashed one. Try again later.",
                "no_worker",
            ) from None

    def channel(self, member: Member) -> grpc.aio.Channel:
        return self._node.channels.get(member.address)

    def listed_workers(self) -> tuple[set[Member], set[Member]]:
        """Return the workers that announce themselves as ready, as two sets: (responsive, unresponsive)."""
        listed = {
            member for member in self._workers() if member.state == "ready" and member.role != "kvstore"
        }
        silent = {member for member in listed if member.id in self._probes}
        return listed - silent, silent

    def notify(self) -> None:
        """Wake the tasks that are waiting for a change of the workers, so that they try to pick again."""
        self.changed.set()
        self.changed = asyncio.Event()

    def exclude(self, member: Member) -> None:
        """Stop sending requests to a worker until it answers a status call, which is retried meanwhile.

        This is needed because a dead worker's registration takes some seconds to expire. A worker that is
        still starting is not excluded.
        """
        self._exclude_all([member])

    def exclude_with_neighbours(self, member: Member) -> None:
        """Stop sending requests to an unreachable worker, and to those behind the same network link.

        If the worker is in another zone than the gateway, or else on another host, all workers of that zone
        or host are excluded, because the link may be what has failed. Each is used again once it answers a
        status call. The estimates of the links from the worker's zone to other zones are expired too.
        """
        me, workers = self._node.members.me, self._workers()
        if member.zone != me.zone:
            self._exclude_all([m for m in workers if m.zone == member.zone])
        else:
            self._exclude_all([m for m in workers if m.site == member.site != me.site or m.id == member.id])
        self.links.invalidate(member.zone)

    async def answers(self, member: Member) -> bool:
        """Return whether the service responds to a status call and reports that it is ready."""
        status = await self._status(member)
        return status is not None and status.state == "ready"

    async def dies_in_step(self, member: Member) -> bool:
        """Wait until the worker finishes a step, is idle or dies, and return whether it died.

        A worker counts as dead, and is excluded, as soon as it fails a status call. The result is False if it
        was last seen draining, since it was then meant to exit.
        """
        if member not in self._step_watches:  # One watch serves a burst of cancelled requests.
            self._step_watches[member] = watch = asyncio.create_task(self._watch_step(member))
            watch.add_done_callback(lambda _: self._step_watches.pop(member))
        return await asyncio.shield(self._step_watches[member])

    async def _watch_step(self, member: Member) -> bool:
        last = None
        while status := await self._status(member):
            if last and (
                status.busy_seconds == last.busy_seconds
                or (status.prefilled_tokens, status.decoded_tokens)
                != (last.prefilled_tokens, last.decoded_tokens)
            ):
                return False
            last = status
            await asyncio.sleep(PROBE_SECONDS)
        self.exclude(member)
        return last is None or last.state == "ready"  # A draining worker is meant to exit.

    async def _status(self, member: Member) -> StatusResponse | None:
        try:
            status: StatusResponse = await AdminStub(self.channel(member)).Status(StatusRequest(), timeout=2)
        except grpc.aio.AioRpcError:
            return None
        return status if status.id == member.id else None

    async def _probe(self, member: Member) -> None:
        while self._node.members.find(member.id) == member and not await self.answers(member):  # noqa: ASYNC110
            await asyncio.sleep(PROBE_SECONDS)
        del self._probes[member.id]
        self._announce()

    def _exclude_all(self, members: list[Member]) -> None:
        if fresh := [m for m in members if m.id not in self._probes and m.state != "starting"]:
            self._probes |= {member.id: asyncio.create_task(self._probe(member)) for member in fresh}
            self._announce()

    def _workers(self) -> list[Member]:
        members = self._node.members
        return [
            member for member in members.all() if self._serves_revision(member) and members.reaches(member)
        ]

    def _serves_revision(self, member: Member) -> bool:
        """Return whether the service works for this revision. A KV store server works for every revision."""
        return member.role == "kvstore" or member.serves(self._model_name, self._revision)

    def _matches(self, member: Member, fingerprint: str) -> bool:
        return self._serves_revision(member) and (
            member.role == "kvstore" or member.fingerprint == fingerprint
        )

    def refresh(self) -> None:
        """Recompute which workers are usable, and how many sequences they can run, from the live services.

        If the workers have different fingerprints (digests of their weights and settings), this also picks
        the one fingerprint that new requests go to. It then wakes the tasks that wait on `changed`, and calls
        `on_change`. While Redis is unreachable, workers in other zones are excluded until they answer a
        status call.
        """
        self._usable.clear()
        zone, members = self._node.members.me.zone, [m for m in self._workers() if m.role != "kvstore"]
        ready = [member for member in members if member.state == "ready"]

        def preference(fingerprint: str) -> tuple[bool, bool, int, bool, int, str]:
            roles = [member.role for member in ready if self._matches(member, fingerprint)]
            return (
                any(m.role == "decode" and m.zone == zone and self._matches(m, fingerprint) for m in ready),
                "decode" in roles,
                len(set(roles)),
                fingerprint == self.fingerprint,
                len(roles),
                fingerprint,
            )

        self.fingerprint = max({self.fingerprint, *(member.fingerprint for member in ready)}, key=preference)
        mismatched = [member for member in ready if not self._matches(member, self.fingerprint)]
        for member in mismatched:
            if member.id not in self.mismatched:
                self._warn_of(member)
        self.mismatched = {member.id for member in mismatched}
        self._roles_seen |= {member.role for member in members if member not in mismatched}
        workers = [m for m in ready if m.role in ("prefill", "decode") and m not in mismatched]
        self._context_limits = [m.max_model_len for m in workers if m.max_model_len]
        decoders = self.nearest([m for m in ready if m.role == "decode" and m not in mismatched])
        self.num_slots = (
            sum(m.max_num_seqs or CPU_BATCH_LIMITS.max_num_seqs for m in decoders) or self.num_slots
        )
        self.loads.keep({member.id for member in members})
        far = [member for member in self._workers() if member.zone != zone]
        if self._node.members.redis_away:  # The link to other zones may be down.
            self._exclude_all(far)
        elif decoders:  # Measure the links to other zones before the first request needs them.
            for member in {m.zone: m for m in far if m.state == "ready"}.values():
                self.links.between(decoders[0], member)
        self._announce()

    def _warn_of(self, member: Member) -> None:
        logger.warning(
            "Not using %s at %s: its fingerprint is %s, and that of the workers in use %s. Give every worker "
            "the same weights, --quantization and --dtype, or give these their own --revision-name.",
            *(member.id, member.address, member.fingerprint[:12], self.fingerprint[:12]),
        )

    def _announce(self) -> None:
        self._usable.clear()
        self.notify()
        self.on_change()


def no_worker_error(node: Node, role: Role, model: str, revision: str) -> UnavailableError:
    """Return the error for a revision that has no ready worker of a role, with hints at the cause."""
    subject = model if revision == DEFAULT_REVISION else f"revision {revision} of {model}"
    remedy = "Try again later; `daybreak status` and the gateway's log tell what is missing."
    if others := {m.revision for m in node.members.ready("decode") if m.model == model} - {revision}:
        remedy += f" Revision {max(others)} has workers, but gets traffic only through `daybreak rollout`."
    served = {member.model for member in node.members.ready(role)}
    if served and model not in served:
        remedy += (
            f" Workers serve {max(served)}. If that is the same model, give all one --served-model-name."
        )
    return UnavailableError(f"No {role} worker is ready to serve {subject}. {remedy}", "no_worker")
