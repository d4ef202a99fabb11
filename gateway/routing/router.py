"""Which workers may serve a revision: those that are in reach, answer, and have the same weights."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Sequence
from typing import TypeVar

import grpc

from daybreak.v1.admin_pb2 import StatusRequest, StatusResponse
from daybreak.v1.admin_pb2_grpc import AdminStub
from daybreak_core.mesh.membership import Member
from daybreak_core.mesh.node import Node
from daybreak_core.mesh.zones import is_edge, reaches
from daybreak_core.settings import DEFAULT_REVISION, Role, Settings
from gateway.errors import UnavailableError
from gateway.routing.bandwidth import Links
from gateway.routing.worker_load import Gauges

logger = logging.getLogger(__name__)

# For a request with no deadline: long enough for a worker to be started again and map its weights.
WORKER_WAIT_SECONDS = 60.0
# A reply that has begun waits this long for a replacement that is still loading a large model.
LOADING_WAIT_SECONDS = 600.0
# For a revision that is not the stable one, which can take over: long enough for a probe or two.
BRIEF_WAIT_SECONDS = 1.0
PROBE_SECONDS = 0.2

T = TypeVar("T")


class Router:
    def __init__(self, node: Node, model_name: str, revision: str, roles: Sequence[Role]) -> None:
        """`roles` are those without which the revision is not ready."""
        self._node = node
        self._model_name, self._revision = model_name, revision
        self._roles = roles
        self.is_stable = True
        self.on_change: Callable[[], None] = lambda: None
        # That of the workers which new requests go to.
        self.fingerprint = ""
        # Set, and replaced, whenever the usable workers may have changed.
        self.changed = asyncio.Event()
        # How many sequences the decode workers run at once. While there are none, as many as before.
        self.seats = Settings.max_num_seqs
        self.gauges, self.links = Gauges(), Links(node)
        self._usable: dict[tuple[Role, str], list[Member]] = {}
        self._probes: dict[str, asyncio.Task[None]] = {}
        self._step_watches: dict[Member, asyncio.Task[bool]] = {}
        self._roles_seen: set[Role] = set()
        # The ids of ready workers that get no requests, since their fingerprint is another.
        self.mismatched: set[str] = set()

    async def run(self) -> None:
        """Follow the member list until cancelled."""
        try:
            while True:
                self.review()
                await self._node.members.changed()
        finally:
            self.links.close()
            for task in (*self._probes.values(), *self._step_watches.values()):
                task.cancel()

    @property
    def kv_is_full(self) -> bool:
        """Whether every decode worker is above its watermark."""
        decodes = self.nearest(self.usable("decode"))
        return bool(decodes) and all(self.gauges.of[member.id].kv_is_full for member in decodes)

    def to_avoid(self, slow_zones: frozenset[str]) -> list[str]:
        """The addresses from which a worker should not fetch."""
        members = self._node.members.all() if self._probes or slow_zones else ()
        return [m.address for m in members if m.id in self._probes or m.zone in slow_zones]

    def missing_roles(self) -> list[Role]:
        """An edge that has lost the cloud's vision service still answers text."""
        needed = ["decode"] if is_edge(self._node.members.me.zone) else self._roles
        return [role for role in self._roles if role in needed and not self.usable(role)]

    def context_limits(self) -> list[int]:
        """How many tokens each worker in use can hold."""
        workers = self._node.members.ready("prefill") + self._node.members.ready("decode")
        return [m.max_model_len for m in workers if m.max_model_len and self._agrees(m, self.fingerprint)]

    def usable(self, role: Role, fingerprint: str | None = None) -> list[Member]:
        """The caller must not change the list."""
        key = (role, fingerprint or self.fingerprint)
        if key not in self._usable:
            ready = self._node.members.ready(role)
            self._usable[key] = [m for m in ready if self._agrees(m, key[1]) and m.id not in self._probes]
        return self._usable[key]

    def nearest(self, members: list[Member], zone: str | None = None) -> list[Member]:
        """Those in the zone, by default the gateway's, or else all that it reaches."""
        zone = self._node.members.me.zone if zone is None else zone
        return [m for m in members if m.zone == zone] or [m for m in members if reaches(zone, m.zone)]

    def least_busy(self, members: list[Member], preferred: str = "") -> Member | None:
        """For work that has no prompt to weigh: an image, or a reply that moves. Equals take turns."""

        def rank(member: Member) -> tuple[bool, bool, int, int]:
            gauge = self.gauges.of[member.id]
            return member.id != preferred, gauge.kv_is_full, gauge.calls, gauge.last_turn

        return min(members, key=rank, default=None)

    async def wait_for(
        self, role: Role, choose: Callable[[], T | None], fingerprint: str | None, *, has_deadline: bool
    ) -> T:
        """Until `choose` finds one of the role, if the mesh has or had any. A deadline cancels the wait.

        `fingerprint` is that of the workers which began the reply.
        """
        if (chosen := choose()) is not None:
            return chosen
        seconds = None if has_deadline else WORKER_WAIT_SECONDS
        now = asyncio.get_running_loop().time
        began = now()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds if role in self._roles_seen else 0) as patience:
                while (chosen := choose()) is None:
                    if not self.is_stable:
                        soon = now() + BRIEF_WAIT_SECONDS
                        patience.reschedule(min(patience.when() or soon, soon))
                    elif fingerprint and seconds and role in self._roles_seen:
                        is_loading = any((m.role, m.state) == (role, "starting") for m in self._workers())
                        patience.reschedule(began + (LOADING_WAIT_SECONDS if is_loading else seconds))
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
        """Wait for the next change. Raise if that is WORKER_WAIT_SECONDS after `since`, a loop time."""
        try:
            async with asyncio.timeout_at(None if since is None else since + WORKER_WAIT_SECONDS):
                await self.changed.wait()
        except TimeoutError:
            raise UnavailableError(
                "The workers are reserved for retrying requests that may have crashed one. Try again later.",
                "no_worker",
            ) from None

    def channel(self, member: Member) -> grpc.aio.Channel:
        return self._node.channels.get(member.address)

    def listed_workers(self) -> tuple[set[Member], set[Member]]:
        """Return the workers listed as ready: those in use, and those passed over until they answer."""
        listed = {
            member for member in self._workers() if member.state == "ready" and member.role != "kvstore"
        }
        silent = {member for member in listed if member.id in self._probes}
        return listed - silent, silent

    def notify(self) -> None:
        """Wake whatever waits on `changed`."""
        self.changed.set()
        self.changed = asyncio.Event()

    def suspect(self, member: Member) -> None:
        """Pass over a worker until it answers again. A dead one stays listed for some seconds."""
        self._pass_over([member])

    def suspect_link(self, member: Member) -> None:
        """One that falls silent in another zone or on another host may stand for all that are there."""
        me, workers = self._node.members.me, self._workers()
        if member.zone != me.zone:
            self._pass_over([m for m in workers if m.zone == member.zone])
        else:
            self._pass_over([m for m in workers if m.site == member.site != me.site or m.id == member.id])
        self.links.doubt(member.zone)

    async def answers(self, member: Member) -> bool:
        """Whether it is there and takes requests."""
        status = await self._status(member)
        return status is not None and status.state == "ready"

    async def dies_in_step(self, member: Member) -> bool:
        """Wait until the worker finishes a step, is idle or dies, and return whether it died."""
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
        self.suspect(member)
        return last is None or last.state == "ready"  # One that drains is meant to exit.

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

    def _pass_over(self, members: list[Member]) -> None:
        if fresh := [m for m in members if m.id not in self._probes and m.state != "starting"]:
            self._probes |= {member.id: asyncio.create_task(self._probe(member)) for member in fresh}
            self._announce()

    def _workers(self) -> list[Member]:
        members = self._node.members
        return [member for member in members.all() if self._is_concerned(member) and members.reaches(member)]

    def _is_concerned(self, member: Member) -> bool:
        """Store nodes keep any model's blocks."""
        return member.role == "kvstore" or member.serves(self._model_name, self._revision)

    def _agrees(self, member: Member, fingerprint: str) -> bool:
        return self._is_concerned(member) and (member.role == "kvstore" or member.fingerprint == fingerprint)

    def review(self) -> None:
        self._usable.clear()
        zone, members = self._node.members.me.zone, [m for m in self._workers() if m.role != "kvstore"]
        ready = [member for member in members if member.state == "ready"]

        def merit(fingerprint: str) -> tuple[bool, bool, int, bool, int, str]:
            roles = [member.role for member in ready if self._agrees(member, fingerprint)]
            return (
                any(m.role == "decode" and m.zone == zone and self._agrees(m, fingerprint) for m in ready),
                "decode" in roles,
                len(set(roles)),
                fingerprint == self.fingerprint,
                len(roles),
                fingerprint,
            )

        self.fingerprint = max({self.fingerprint, *(member.fingerprint for member in ready)}, key=merit)
        strays = [member for member in ready if not self._agrees(member, self.fingerprint)]
        for member in strays:
            if member.id not in self.mismatched:
                self._warn_of(member)
        self.mismatched = {member.id for member in strays}
        self._roles_seen |= {member.role for member in members if member not in strays}
        decoders = self.nearest([m for m in ready if m.role == "decode" and m not in strays])
        self.seats = sum(m.max_num_seqs or Settings.max_num_seqs for m in decoders) or self.seats
        self.gauges.keep({member.id for member in members})
        far = [member for member in self._workers() if member.zone != zone]
        if self._node.members.redis_away:  # The uplink may be the cause.
            self._pass_over(far)
        elif decoders:  # So that the first request need not guess.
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
