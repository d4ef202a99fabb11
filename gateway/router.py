"""Which workers may serve a request, and which of them has the least to do."""

import asyncio
import contextlib
import itertools
import logging
from collections import Counter
from collections.abc import Iterator, Sequence

import grpc

from daybreak.v1.admin_pb2 import StatusRequest
from daybreak.v1.admin_pb2_grpc import AdminStub
from gateway.errors import UnavailableError
from mesh.membership import Member
from mesh.node import Node
from mesh.settings import Role, Settings

logger = logging.getLogger(__name__)

# For a request with no deadline: long enough for a worker to be started again and map its weights.
WORKER_WAIT_SECONDS = 60.0
PROBE_SECONDS = 0.2


class Router:
    def __init__(self, node: Node, model_name: str, roles: Sequence[Role]) -> None:
        """`roles` are those without which the mesh is not ready."""
        self._node = node
        self._model_name = model_name
        self._roles = roles
        # That of the workers which new requests go to.
        self.fingerprint = ""
        # Set, and replaced, whenever the usable workers may have changed.
        self.changed = asyncio.Event()
        # How many sequences the decode workers run at once. While there are none, as many as before.
        self.seats = Settings.max_num_seqs
        self._full: set[str] = set()
        self._load: Counter[str] = Counter()
        self._last_turn: dict[str, int] = {}
        self._turns = itertools.count(1)
        self._probes: dict[str, asyncio.Task[None]] = {}
        self._roles_seen: set[Role] = set()
        self._warned_of: set[str] = set()

    async def run(self) -> None:
        """Follow the member list until cancelled."""
        try:
            while True:
                self._review()
                await self._node.members.changed()
        finally:
            for probe in self._probes.values():
                probe.cancel()

    @property
    def kv_is_full(self) -> bool:
        """Whether every decode worker is above its watermark."""
        return bool(self._full) and all(m.id in self._full for m in self._usable("decode", self.fingerprint))

    def note_kv(self, member: Member, is_full: bool) -> None:
        """It holds until the worker says otherwise, or has none of this gateway's sequences."""
        (self._full.add if is_full else self._full.discard)(member.id)

    def suspects(self) -> list[str]:
        return [member.address for member in self._node.members.all() if member.id in self._probes]

    def missing_roles(self) -> list[Role]:
        return [role for role in self._roles if self.pick(role) is None]

    def context_limits(self) -> list[int]:
        """How many tokens each worker in use can hold."""
        workers = self._node.members.ready("prefill") + self._node.members.ready("decode")
        return [m.max_model_len for m in workers if m.max_model_len and self._agrees(m, self.fingerprint)]

    def pick(self, role: Role, fingerprint: str | None = None, preferred: str = "") -> Member | None:
        """Idle workers take turns."""
        return min(
            self._usable(role, fingerprint or self.fingerprint),
            key=lambda m: (
                m.id != preferred,
                m.id in self._full,
                self._load[m.id],
                self._last_turn.get(m.id, 0),
            ),
            default=None,
        )

    async def wait_for(
        self, role: Role, fingerprint: str | None, preferred: str, *, has_deadline: bool
    ) -> Member:
        """Waits only for a kind of worker that the mesh has, or has had. A deadline cancels the wait."""
        seconds = None if has_deadline else WORKER_WAIT_SECONDS
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds if role in self._roles_seen else 0):
                while (member := self.pick(role, fingerprint, preferred)) is None:
                    await self.changed.wait()
                return member
        raise UnavailableError(
            f"No {role} worker is ready to serve {self._model_name}. Try again later; "
            "`daybreak status` and the gateway's log tell what is missing.",
            "no_worker",
        )

    def channel(self, member: Member) -> grpc.aio.Channel:
        return self._node.channels.get(member.address)

    @contextlib.contextmanager
    def busy(self, member: Member, load: int = 1) -> Iterator[None]:
        """Enter it with no `await` after `pick`, or a burst of requests all pick the same worker."""
        self._load[member.id] += load
        self._last_turn[member.id] = next(self._turns)
        try:
            yield
        finally:
            self._load[member.id] -= load
            if not self._load[member.id]:
                del self._load[member.id]
                self._full.discard(member.id)

    def suspect(self, member: Member) -> None:
        """Pass over a worker until it answers again. A dead one stays listed for some seconds."""
        if member.id not in self._probes:
            self._probes[member.id] = asyncio.create_task(self._probe(member))
            self._announce()

    async def answers(self, member: Member) -> bool:
        """Whether it is there and takes requests."""
        try:
            status = await AdminStub(self.channel(member)).Status(StatusRequest(), timeout=2)
        except grpc.aio.AioRpcError:
            return False
        return (status.id, status.state) == (member.id, "ready")

    async def _probe(self, member: Member) -> None:
        while member in self._node.members.all() and not await self.answers(member):  # noqa: ASYNC110
            await asyncio.sleep(PROBE_SECONDS)
        del self._probes[member.id]
        self._announce()

    def _usable(self, role: Role, fingerprint: str) -> list[Member]:
        ready = self._node.members.ready(role)
        return [m for m in ready if self._agrees(m, fingerprint) and m.id not in self._probes]

    def _agrees(self, member: Member, fingerprint: str) -> bool:
        return member.model == self._model_name and member.fingerprint == fingerprint

    def _review(self) -> None:
        members = [m for m in self._node.members.all() if m.role not in ("gateway", "kvstore")]
        ready = [member for member in members if member.state == "ready"]

        def merit(fingerprint: str) -> tuple[bool, int, bool, int, str]:
            roles = [member.role for member in ready if self._agrees(member, fingerprint)]
            return (
                "decode" in roles,
                len(set(roles)),
                fingerprint == self.fingerprint,
                len(roles),
                fingerprint,
            )

        self.fingerprint = max({self.fingerprint, *(member.fingerprint for member in ready)}, key=merit)
        strays = [member for member in ready if not self._agrees(member, self.fingerprint)]
        for member in strays:
            if member.id not in self._warned_of:
                self._warn_of(member)
        self._warned_of = {member.id for member in strays}
        self._roles_seen |= {member.role for member in members if member not in strays}
        decoders = [m for m in ready if m.role == "decode" and m not in strays]
        self.seats = sum(m.max_num_seqs or Settings.max_num_seqs for m in decoders) or self.seats
        self._last_turn = {member.id: self._last_turn.get(member.id, 0) for member in members}
        self._announce()

    def _warn_of(self, member: Member) -> None:
        if member.model != self._model_name:
            reason = (
                f"it serves {member.model!r}, and this gateway {self._model_name!r}. "
                "Give every service the same MODEL or --served-model-name"
            )
        else:
            reason = (
                f"its fingerprint is {member.fingerprint[:12]}, and that of the workers in use "
                f"{self.fingerprint[:12]}. Give every worker the same weights, --quantization and --dtype"
            )
        logger.warning("Not using %s at %s: %s.", member.id, member.address, reason)

    def _announce(self) -> None:
        self.changed.set()
        self.changed = asyncio.Event()
