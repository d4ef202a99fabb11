"""Which revision of its model a request goes to."""

import asyncio
import hashlib
import secrets
from collections.abc import Collection
from dataclasses import dataclass, replace

from daybreak.errors import SHUTTING_DOWN
from daybreak_core.errors import RequestError
from daybreak_core.mesh.node import Node
from daybreak_core.mesh.traffic_split import Split
from gateway.admission.tenant_limiter import Visit
from gateway.admission.tenants import Caller
from gateway.errors import ForbiddenError, NotFoundError, ServingError, quoted
from gateway.requests.request import Request
from gateway.revisions.canary_stats import Tally
from gateway.revisions.catalog import Catalog
from gateway.revisions.conversations import ENDING_LENGTH, Conversation, Pin, Pins
from gateway.revisions.revision import Revision
from gateway.streaming.generation import Generation, Order

# Failures that say nothing about a revision.
BLAMELESS = (SHUTTING_DOWN, "rate_limit_exceeded", "slow_reader", "resumed_elsewhere")


@dataclass(frozen=True)
class Ledger:
    """What a gateway keeps for one rollout."""

    pins: Pins
    tally: Tally


@dataclass(frozen=True)
class Draw:
    """How a request came by its revision in a rollout."""

    ledger: Ledger
    conversation: Conversation
    pin: Pin
    is_first: bool


def asked_revision(caller: Caller, name: str) -> str:
    """From a request's header."""
    if name and not caller.is_admin:
        raise ForbiddenError("Choosing a revision needs an admin key. Make one with `daybreak key --admin`.")
    return name


class Traffic:
    def __init__(self, node: Node, catalog: Catalog) -> None:
        self._node, self._catalog = node, catalog
        self._ledgers: dict[str, Ledger] = {}
        self._pinning: set[asyncio.Task[object]] = set()

    def ledger(self, rollout: str) -> Ledger:
        if rollout not in self._ledgers:
            self._ledgers[rollout] = Ledger(Pins(self._node, rollout), Tally())
        return self._ledgers[rollout]

    def keep(self, rollouts: Collection[str]) -> None:
        self._ledgers = {rollout: each for rollout, each in self._ledgers.items() if rollout in rollouts}

    async def usual(self, model: str | None, visit: Visit) -> Revision:
        """The stable revision, unless the caller names another."""
        catalog = self._catalog
        model = catalog.model_named(model)
        stable = catalog.split(model).stable
        if visit.revision not in ("", stable, *(names := catalog.names(model) if visit.revision else ())):
            raise NotFoundError(
                f"{model} has no revision {quoted(visit.revision)}. It has: {', '.join(names) or stable}.",
                code="revision_not_found",
            )
        return await catalog.open(model, visit.revision or stable)

    async def place(self, request: Request, order: Order) -> tuple[Revision, Draw | None]:
        catalog, visit = self._catalog, order.visit
        if order.journal and order.journal.is_resumed and (head := order.journal.head).revision:
            model = catalog.model_named(head.model)
            if catalog.find(model, head.revision) or head.revision in catalog.names(model):
                return await catalog.open(model, head.revision), None
            head.fingerprint = ""  # Its revision is gone. The stable one must read the request alike.
            return await catalog.open(model, catalog.split(model).stable), None
        model = catalog.model_named(request.model)
        if visit.revision or (split := catalog.split(model)).phase == "steady":
            return await self.usual(model, visit), None
        if not catalog.find(model, split.other) and split.other not in catalog.names(model):
            return await self.usual(model, visit), None  # It is not in this gateway's reach.
        draw = await self._draw(split, Conversation.of(visit.tenant.name, order.session, request))
        if draw.pin.revision == split.other:
            await catalog.learned(split)
        split = catalog.split(model)  # It may have changed meanwhile.
        other = catalog.find(model, split.other) if split.phase != "steady" else None
        if other and other.name == draw.pin.revision and other.is_ready and self.understudy(other):
            return other, draw
        return await self.usual(model, visit), draw

    def understudy(self, revision: Revision) -> Revision | None:
        """The stable revision, if it could take over this one's requests."""
        model = revision.model.name
        stable = self._catalog.find(model, self._catalog.split(model).stable)
        return stable if stable and stable is not revision and stable.alphabet == revision.alphabet else None

    def settle(self, draw: Draw, generation: Generation | None, error: BaseException | None) -> None:
        """At a request's end. `generation` is None if it was refused."""
        tally, pin = draw.ledger.tally, draw.pin
        is_answered = generation is not None and generation.finished
        has_failed = _has_failed(pin, generation, error)
        if pin.share and has_failed:
            tally.note_failure(pin, draw.conversation.key)
        # Replies that their clients left count too, or a slow revision would be judged by its quick ones.
        if pin.share and draw.is_first and (has_failed or (generation and _has_begun(generation))):
            tally.count(pin, *generation.timings() if generation and not has_failed else (None, None))
        if generation and is_answered and draw.conversation.is_opening:
            ending = generation.choices[0].token_ids[-2 * ENDING_LENGTH :]
            text = "".join(map(generation.revision.detokenizer().add, ending))
            sequel = replace(draw.conversation.answered(text), opening=b"")
            task = asyncio.create_task(draw.ledger.pins.claim(sequel, pin))
            self._pinning.add(task)
            task.add_done_callback(self._pinning.remove)

    async def _draw(self, split: Split, conversation: Conversation | None) -> Draw:
        ledger, is_alone = self.ledger(split.rollout), conversation is None
        conversation = conversation or Conversation(secrets.token_bytes(16), has_history=False)
        if conversation.has_history:  # Unless it has a pin, it is older than the rollout.
            pin = Pin(split.stable if split.phase == "trial" else split.other)
        elif split.phase == "retiring" or self._node.members.redis_away:  # Then no rollback could be heard.
            pin = Pin(split.stable)
        else:
            point = int.from_bytes(hashlib.sha256(split.rollout.encode() + conversation.key).digest()[:8])
            pin = Pin(split.other if point < split.share * 2**64 else split.stable, split.share)
        pin, is_new = (pin, True) if is_alone else await ledger.pins.claim(conversation, pin)
        return Draw(ledger, conversation, pin, is_new and not conversation.has_history)


def _has_failed(pin: Pin, generation: Generation | None, error: BaseException | None) -> bool:
    if isinstance(error, Exception):
        is_blameless = isinstance(error, ServingError) and error.code in BLAMELESS
        return not is_blameless and not isinstance(error, RequestError)
    # A client that leaves before the first token has met a time limit of its own.
    return generation is not None and (generation.revision.name != pin.revision or not _has_begun(generation))


def _has_begun(generation: Generation) -> bool:
    return any(choice.token_ids or choice.finish_reason for choice in generation.choices)
