"""Fetches the status of every running service (gateways, workers and so on) for the web console."""

import asyncio
import time

from daybreak.v1.admin_pb2 import StatusResponse
from daybreak_core.chat.messages import Json
from daybreak_core.mesh.membership import Member
from daybreak_core.mesh.node import Node

# A member that takes longer to answer is shown with its previous status, so that it does not delay the page.
STATUS_WAIT_SECONDS = 0.4
# The fields of a member's Redis record that the console shows.
FACTS = (
    "id",
    "role",
    "state",
    "zone",
    "address",
    "pid",
    "model",
    "revision",
    "device",
    "backend",
    "max_num_seqs",
)


class MemberPoller:
    """Fetches every running service's status on demand, with at most one RPC in flight to each service."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._calls: dict[str, asyncio.Task[None]] = {}
        self._readings: dict[str, Json] = {}

    async def services(self) -> list[Json]:
        """Poll all running services, and return each one's id, role, address, model and status counters.

        A service that does not answer within `STATUS_WAIT_SECONDS` is listed with its previous counters, or
        with none if it has never answered. One that is still answering an earlier poll is not asked again. An
        unreachable service has only the fields that it published in Redis.
        """
        members = self._node.members
        fresh = {m.id: asyncio.create_task(self._read(m)) for m in members.all() if m.id not in self._calls}
        self._calls |= fresh
        if fresh:
            await asyncio.wait(fresh.values(), timeout=STATUS_WAIT_SECONDS)
        self._readings = {name: reading for name, reading in self._readings.items() if members.find(name)}
        return [
            {name: getattr(member, name) for name in FACTS}
            | {"in_reach": members.reaches(member)}
            | self._readings.get(member.id, {})
            for member in members.all()
        ]

    async def _read(self, member: Member) -> None:
        try:
            status = await self._node.status_of(member)
        finally:
            del self._calls[member.id]
        ids = {other.address: other.id for other in self._node.members.all()}
        self._readings[member.id] = {
            "state": status.state,
            "read_at": time.monotonic(),
            "counters": _numbers(status),
            "kv_from": {ids[sender]: size for sender, size in status.kv_bytes_from.items() if sender in ids},
        }


def _numbers(status: StatusResponse) -> dict[str, float]:
    return {field.name: value for field, value in status.ListFields() if isinstance(value, int | float)}
