"""Implements the gateway's side of `daybreak rollout`, which shifts a model's traffic to a new revision.

The command compares the new revision (the canary) with the stable one and makes the decisions. It can ask any
gateway to change the traffic split. During the canary phase the command keeps renewing a lease, which is a
Redis key with an expiry. If the lease expires, whichever gateway notices first withdraws the canary.
"""

import asyncio
import contextlib
import logging
import time
from typing import Any

import grpc
from google.protobuf.json_format import MessageToDict
from redis.exceptions import RedisError

from daybreak.v1.revision_pb2 import GetStatsRequest, GetStatsResponse
from daybreak.v1.revision_pb2_grpc import CanaryServicer, CanaryStub
from daybreak_core.errors import RequestError
from daybreak_core.mesh.membership import Member
from daybreak_core.mesh.node import Node
from daybreak_core.mesh.traffic_split import TrafficSplit
from daybreak_core.tasks import is_cancelling
from gateway.api_servers.client import CoordinatorClient
from gateway.api_servers.messages import GetCanaryStats
from gateway.errors import NotFoundError, UnavailableError, quoted
from gateway.revisions.catalog import Catalog
from gateway.revisions.revision import Revision
from gateway.revisions.traffic import Traffic

logger = logging.getLogger(__name__)

TICK_SECONDS = 1.0
LEASE_SECONDS = 10
# A rollout ends once its lease, or its retiring revision's last worker, has been missing for this long. The
# delay lets them reappear in a Redis that was emptied.
GRACE_SECONDS = 5.0
# After a promotion, the old revision keeps its conversations for at most this long.
RETIRING_SECONDS = 3600.0
STATS_TIMEOUT_SECONDS = 2.0


class Rollouts(CanaryServicer):
    """Carries out the steps of `daybreak rollout`, and serves canary statistics to the other gateways.

    A step that has taken effect changes nothing more when it is repeated with the same rollout id, so the
    command may retry it.
    """

    def __init__(
        self, node: Node, catalog: Catalog, traffic: Traffic, coordinator: CoordinatorClient | None
    ) -> None:
        self._node, self._catalog, self._traffic, self._coordinator = node, catalog, traffic, coordinator
        # By rollout id: when this gateway last saw its lease, or a worker of its retiring revision.
        self._needed_at: dict[str, float] = {}

    async def run(self) -> None:
        """Look after the rollouts in progress, once a second. Runs until cancelled.

        This keeps conversations' revision assignments from expiring in Redis, withdraws a canary whose
        `daybreak rollout` command has died, and ends a rollout once its replaced revision is no longer
        needed.
        """
        while True:
            splits = [
                split for split in self._node.members.splits.by_model.values() if split.phase != "steady"
            ]
            now = time.monotonic()
            self._needed_at = {split.rollout: self._needed_at.get(split.rollout, now) for split in splits}
            self._traffic.keep_only(self._needed_at)
            for split in splits:
                await self._maintain(split)
                if is_cancelling():
                    raise asyncio.CancelledError
            await (asyncio.sleep(TICK_SECONDS) if splits else self._node.members.changed())

    async def begin(self, model: str, rollout: str, name: str, *, force: bool) -> None:
        """Start the rollout whose id is `rollout`, with revision `name` as a canary that has no traffic yet.

        With `force`, the revision becomes the stable one at once, with no canary phase.

        Does nothing if this rollout has already begun. Raises RequestError if the revision is not ready or is
        already stable, or if another canary is running. Without `force`, the stable revision must also be
        ready and able to finish the canary's replies.
        """
        if self._catalog.traffic_split(model).rollout == rollout:
            return
        candidate = await self._candidate(model, name)
        if not force:
            await self._check_comparable(candidate)
            await self._renew_lease(rollout)
        self._check_can_begin(split := self._catalog.traffic_split(model), name)
        fresh = TrafficSplit(model, split.stable, rollout=rollout, serial=split.serial)
        if force:
            await self._publish(fresh.changed(stable=name, outcome="promoted"))
        else:
            await self._publish(fresh.changed(phase="canary", other=name))
        if (split := self._catalog.traffic_split(model)).rollout != rollout:  # Another gateway was quicker.
            raise _rollout_under_way_error(split)

    async def hold(self, model: str, rollout: str, share: float) -> None:
        """Keep a rollout alive, and send the fraction `share` of new conversations to its canary.

        The canary is withdrawn unless `daybreak rollout` repeats this call within about LEASE_SECONDS.
        `share` is ignored if the rollout is not in its canary phase. Raises UnavailableError if Redis is
        unreachable.
        """
        await self._renew_lease(rollout)
        if (split := self._canary_split(model, rollout)) and split.share != share:
            await self._publish(split.changed(share=share))

    async def end(self, model: str, rollout: str, *, promote: bool) -> None:
        """End a rollout's canary phase. With `promote` the canary becomes stable, and otherwise is withdrawn.

        After a promotion, the old revision goes on serving its existing conversations for a while. Does
        nothing if this rollout is not in its canary phase.
        """
        if split := self._canary_split(model, rollout):
            if promote:
                changes = {"stable": split.other, "other": split.stable, "phase": "retiring"}
                await self._publish(split.changed(**changes, share=0, outcome="promoted"))
            else:
                await self._publish(split.changed(phase="steady", share=0, outcome="rolled_back"))

    async def report(self, model: str, rollout: str) -> dict[str, Any]:
        """Return the rollout's state, with the canary statistics of every gateway that answers.

        Statistics are gathered only during the canary phase. The "outcome" is "abandoned" if `rollout` is not
        the model's latest rollout.

        If a gateway does not answer, `daybreak rollout` keeps the statistics that it last got from that
        gateway. The report's "serial" counts the changes of the traffic split. From it the command can tell
        that this gateway's view is out of date, as it is just after a restart.
        """
        gateways = self._node.members.ready("gateway") if self._canary_split(model, rollout) else []
        all_stats = await asyncio.gather(*(self._stats_of(gateway, rollout) for gateway in gateways))
        split = self._catalog.traffic_split(model)
        revisions = filter(None, (self._catalog.find(model, name) for name in (split.stable, split.other)))
        return {
            "model": model,
            "stable": split.stable,
            "serial": split.serial,
            "outcome": split.outcome if split.rollout == rollout else "abandoned",
            "revisions": {revision.name: _describe(revision) for revision in revisions},
            "canary_stats": {
                gateway.id: MessageToDict(stats, True, preserving_proto_field_name=True)["stage_stats"]
                for gateway, stats in zip(gateways, all_stats, strict=True)
                if stats is not None
            },
        }

    async def GetStats(self, request: GetStatsRequest, context: object) -> GetStatsResponse:
        """Return this gateway's canary statistics for a rollout."""
        return self.own_stats(request.rollout)

    def own_stats(self, rollout: str) -> GetStatsResponse:
        """Return the canary statistics of the requests that this process has served in a rollout."""
        return self._traffic.state_of(rollout).stats.report()

    async def _stats_of(self, gateway: Member, rollout: str) -> GetStatsResponse | None:
        request = GetStatsRequest(rollout=rollout)
        if gateway.id == self._node.id:
            return self.own_stats(rollout)
        if self._coordinator and gateway.id == self._coordinator.member.id:
            return GetStatsResponse.FromString(await self._coordinator.link.call(GetCanaryStats(rollout)))
        with contextlib.suppress(grpc.aio.AioRpcError):
            stub = CanaryStub(self._node.channels.get(gateway.address))
            return await stub.GetStats(request, timeout=STATS_TIMEOUT_SECONDS)
        return None

    def _canary_split(self, model: str, rollout: str) -> TrafficSplit | None:
        """Return the model's traffic split if this rollout is in its canary phase, and otherwise None."""
        split = self._catalog.traffic_split(model)
        return split if (split.phase, split.rollout) == ("canary", rollout) else None

    async def _candidate(self, model: str, name: str) -> Revision:
        """Return revision `name` of the model, to be rolled out. Raises RequestError unless it is ready."""
        self._check_can_begin(self._catalog.traffic_split(model), name)
        if name not in (names := self._catalog.names(model)):
            raise NotFoundError(
                f"No worker serves a revision {quoted(name)} of {model}, only: {', '.join(names) or 'none'}. "
                "Start its workers with --revision-name, and the model's name as --served-model-name."
            )
        try:
            candidate = await self._catalog.open(model, name)
        except UnavailableError as error:
            raise RequestError(str(error)) from error
        if missing := candidate.router.missing_roles():
            raise RequestError(f"No {' or '.join(missing)} worker of {candidate} is ready. Wait for one.")
        return candidate

    async def _check_comparable(self, candidate: Revision) -> None:
        """Raise RequestError unless the stable revision is ready and could finish `candidate`'s replies.

        That requires both revisions to have the same tokens and image settings.
        """
        model = candidate.model.name
        stable = self._catalog.find(model, name := self._catalog.traffic_split(model).stable)
        remedy = "Add --force to switch without a canary phase"
        if not (stable and stable.is_ready):
            raise RequestError(
                f"The stable revision, {name}, is not ready, so nothing can be compared. {remedy}."
            )
        if not self._traffic.fallback_for(candidate):
            raise RequestError(
                f"{candidate.name} has other tokens or image settings than {name}, so {name} could not "
                f"finish its replies if it failed. {remedy}, or serve it under another --served-model-name."
            )

    @staticmethod
    def _check_can_begin(split: TrafficSplit, name: str) -> None:
        if split.phase == "canary":
            raise _rollout_under_way_error(split)
        if split.stable == name:
            raise RequestError(f"{name} is already the stable revision of {split.model}. Name a new one.")

    async def _renew_lease(self, rollout: str) -> None:
        try:
            await self._node.ask_redis(
                lambda: self._node.redis.set(self._lease_key(rollout), "", ex=LEASE_SECONDS)
            )
        except RedisError as error:
            raise _redis_away_error() from error

    def _lease_key(self, rollout: str) -> str:
        return f"{self._node.key_prefix}rollout:{rollout}:lease"

    async def _publish(self, split: TrafficSplit) -> None:
        """Announce a new division of a model's traffic between revisions to all other services.

        One Redis command writes this gateway's registration and reads those of the other services. So if two
        gateways publish at once, the later one sees both traffic splits. Raises UnavailableError, and changes
        nothing, if Redis is known to be unreachable.
        """
        members = self._node.members
        if members.redis_away:
            raise _redis_away_error()
        members.propose(split)
        await members.announce(members.me)
        if split.phase == "canary":
            logger.info(
                "Revision %s of %s is the canary, with %.3g%%.", split.other, split.model, 100 * split.share
            )
        else:
            logger.info(
                "The rollout of %s is %s. Revision %s serves it.", split.model, split.outcome, split.stable
            )

    async def _maintain(self, split: TrafficSplit) -> None:
        """Keep one rollout's sticky sessions from expiring, and end the rollout if it is no longer needed.

        A canary is needed while `daybreak rollout` keeps renewing its key in Redis. After a promotion, the
        old revision is needed while it has workers, for at most RETIRING_SECONDS. The rollout ends once it
        has been unneeded for GRACE_SECONDS.
        """
        members, now = self._node.members, time.monotonic()
        is_needed = True  # While Redis is away, this gateway may be the one that is cut off.
        with contextlib.suppress(RedisError):
            if not members.redis_away:
                await self._traffic.state_of(split.rollout).sessions.renew()
                if split.phase == "canary":
                    is_needed = bool(await self._node.redis.exists(self._lease_key(split.rollout)))
                else:
                    has_workers = any(member.serves(split.model, split.other) for member in members.all())
                    is_needed = has_workers and time.time() - split.changed_at < RETIRING_SECONDS
        if is_needed:
            self._needed_at[split.rollout] = now
        elif (
            now - self._needed_at[split.rollout] > GRACE_SECONDS
            and split == members.splits.by_model[split.model]
        ):
            if split.phase == "canary":
                logger.warning(
                    "The rollout of %s has not renewed its lease, so %s is withdrawn.",
                    split.model,
                    split.other,
                )
            members.propose(split.changed(phase="steady", share=0, outcome=split.outcome or "abandoned"))


def _describe(revision: Revision) -> dict[str, Any]:
    return {
        "is_ready": revision.is_ready,
        "fingerprint": revision.router.fingerprint,
        "has_chat_template": revision.inputs.prompts.chat_format is not None,
        "accepts_images": revision.inputs.accepts_images,
    }


def _rollout_under_way_error(split: TrafficSplit) -> RequestError:
    return RequestError(
        f"A rollout of {split.other or split.stable} is under way for {split.model}. Let it end, or "
        f"interrupt it. If its command was killed, it ends within {LEASE_SECONDS + GRACE_SECONDS + 2:.0f} s.",
        code="rollout_under_way",
    )


def _redis_away_error() -> UnavailableError:
    return UnavailableError(
        "A rollout cannot go on while Redis is away. Try again in a moment.", "redis_away"
    )
