"""Emptying a worker that has been asked to leave.

A reply moves as a prompt does: it is parked after its next token, and another worker pulls it. That
worker has fetched its blocks beforehand, so the pause does not grow with the context.
"""

import asyncio
import contextlib
import itertools
from functools import partial

import grpc

from daybreak.v1.decode_pb2 import PrefetchRequest
from daybreak.v1.decode_pb2_grpc import DecodeStub
from daybreak_core.mesh.membership import Member
from daybreak_core.mesh.node import Node
from daybreak_core.mesh.zones import reaches
from daybreak_core.telemetry.tracing import inside
from daybreak_engine.scheduler.request import Stage
from daybreak_engine.worker.engine_loop import Driver, Job
from daybreak_engine.worker.messages import write_for_prefetch

# Replies take turns, so that none pauses for the transfers of many others.
CONCURRENT_MOVES = 8


class Drainer:
    def __init__(self, node: Node, driver: Driver) -> None:
        self._node = node
        self._driver = driver
        self._moves: dict[Job, asyncio.Task[None]] = {}
        self._turns = itertools.count()

    def shed(self) -> bool:
        """Send on what can go now, and tell whether nothing is left. With no heir, all runs on here."""
        jobs, heirs = self._driver.jobs, self._heirs()
        for job in [job for job in self._moves if job.sequence not in jobs]:
            self._moves.pop(job).cancel()
        for sequence, job in jobs.items() if heirs else ():
            if sequence.stage in (Stage.NEW, Stage.WAITING, Stage.LOADING):
                job.turn_away()
            elif not sequence.park and job not in self._moves and len(self._moves) < CONCURRENT_MOVES:
                self._moves[job] = asyncio.create_task(self._move(job, heirs[next(self._turns) % len(heirs)]))
        return not jobs

    def _heirs(self) -> list[Member]:
        """A decode worker can take over from either role, if it can call here. Without Redis, the uplink
        may be gone too, so other zones do not count."""
        members, me = self._node.members, self._node.members.me
        peers = [m for m in members.ready("decode") if m.id != me.id and m.serves(me.model, me.revision)]
        peers = [m for m in peers if m.fingerprint == me.fingerprint]
        far = [] if members.redis_away else [m for m in peers if reaches(m.zone, me.zone)]
        return [m for m in peers if m.zone == me.zone] or far

    async def _move(self, job: Job, heir: Member) -> None:
        """The reply runs on here until the heir has had a seat for it."""
        sequence = write_for_prefetch(job.message, job.sequence.tokens)
        request = PrefetchRequest(sequence=sequence, source=self._node.address)
        # If this fails, the gateway picks an heir, which pulls it all.
        with contextlib.suppress(grpc.aio.AioRpcError), inside(job.caller):
            await DecodeStub(self._node.channels.get(heir.address)).Prefetch(request)
            job.heir = heir.id
        self._driver.submit(partial(setattr, job.sequence, "park", True))
