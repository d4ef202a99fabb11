"""Chooses a request's model revision during a rollout, for a resumed stream, or as an admin asks.

This module is all that the request path knows of rollouts. `Gateway.generate` calls `Traffic.prepare` only
if `Traffic.applies_to` is true, and calls `Traffic.fall_back` only after a failure.
"""

import asyncio
import hashlib
import logging
import secrets
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass, replace

from daybreak.errors import SHUTTING_DOWN
from daybreak.v1.journal_pb2 import JournalHead
from daybreak_core.errors import RequestError
from daybreak_core.mesh.node import Node
from daybreak_core.mesh.traffic_split import TrafficSplit
from gateway.context import RequestContext
from gateway.errors import EXPECTED_ERRORS, DeadlineError, ServingError
from gateway.observability.spans import REASON
from gateway.revisions.canary_stats import CanaryStats
from gateway.revisions.catalog import Catalog
from gateway.revisions.conversations import ENDING_LENGTH, Conversation, StickySession, StickySessions
from gateway.revisions.revision import Revision
from gateway.streaming.generation import Generation

logger = logging.getLogger(__name__)

# The codes of errors that say nothing about the revision. They cause no fallback, and count as no failure.
EXEMPT_ERROR_CODES = (SHUTTING_DOWN, "rate_limit_exceeded", "slow_reader", "resumed_elsewhere")


@dataclass(frozen=True)
class RolloutState:
    """Holds a gateway's state for one rollout: each conversation's revision, and canary statistics."""

    sessions: StickySessions
    stats: CanaryStats


@dataclass(frozen=True)
class Assignment:
    """Records which revision a rollout gave to a request's conversation."""

    rollout: RolloutState
    conversation: Conversation
    session: StickySession
    is_first_request: bool  # Whether the request begins its conversation.


class Traffic:
    """Assigns requests to a model's stable or canary revision, and records how each revision performs.

    A request that the canary fails is moved to the stable revision where possible: see `fall_back`.
    """

    def __init__(self, node: Node, catalog: Catalog) -> None:
        self._node, self._catalog = node, catalog
        self._rollouts: dict[str, RolloutState] = {}
        self._claims: set[asyncio.Task[object]] = set()  # The event loop refers to tasks only weakly.

    def applies_to(self, context: RequestContext) -> bool:
        """Return whether the request may need another revision than its model's stable one.

        That is the case in a rollout, for a resumed stream, and when an admin has chosen the revision.
        """
        if context.is_resumed or context.chosen_revision:
            return True
        return self._catalog.traffic_split(self._catalog.model_named(context.request.model)).phase != "steady"

    async def prepare(
        self, context: RequestContext, prepare_for: Callable[[Revision], Awaitable[Generation]]
    ) -> Generation:
        """Choose the request's revision, and return the result of `prepare_for(revision)`.

        A resumed stream gets its original revision if that still exists, and an admin gets the chosen one.
        Other requests follow their conversation's assignment in the rollout, and their outcomes are added to
        the canary statistics when `context` closes.

        If a canary rejects an assigned request, for example because its context is shorter or its queue is
        full, `prepare_for` is called a second time with the stable revision. `context.max_model_len` may be
        set, so that a reply on the canary also fits the stable revision.
        """
        catalog = self._catalog
        if context.journal and context.is_resumed:
            return await prepare_for(await self._restore(context, context.journal.head))
        model = catalog.model_named(context.request.model)
        split = catalog.traffic_split(model)
        if context.chosen_revision or not self._is_known(model, split.other):
            return await prepare_for(await catalog.resolve(model, context.chosen_revision))

        conversation = Conversation.of(context.tenant.name, context.session, context.request)
        assignment = await self._assign(split, conversation)
        revision = await self._revision_of(assignment, split)
        generation: Generation | None = None
        context.cleanup.append(lambda: self._record_outcome(assignment, generation, context.error))
        if fallback := self.fallback_for(revision):  # The fallback may have to finish the reply.
            context.max_model_len = min(revision.max_model_len, fallback.max_model_len)
        try:
            generation = await prepare_for(revision)
        except EXPECTED_ERRORS as error:
            if not (fallback := self._fallback_after(context, revision, error)):
                raise
            context.max_model_len = None
            generation = await prepare_for(fallback)
        return generation

    def fall_back(self, context: RequestContext, generation: Generation, error: Exception) -> bool:
        """Move a request that has failed with `error` to the stable revision, and return whether it moved.

        This sets `generation.revision`, and records the failover in the metrics and the trace. The choices
        keep their tokens, and the caller runs them again. A request does not move if it is on the stable
        revision already, if an admin chose its revision, if the revisions' tokenizers or image settings
        differ, or if the error is the client's timeout, an unexpected exception, or has a code in
        EXEMPT_ERROR_CODES.
        """
        failed = generation.revision
        if not (fallback := self._fallback_after(context, failed, error)):
            return False
        logger.warning("Request %s moves from %s to %s: %s", context.id, failed, fallback.name, error)
        failed.metrics.record_failover("revision_failed")
        context.trace.record_interruption("failover", generation.choices[0], {REASON: "revision_failed"})
        context.trace.record_model(fallback.model.name, fallback.name)
        generation.revision, context.fingerprint, context.route = fallback, None, ""
        return True

    def fallback_for(self, revision: Revision) -> Revision | None:
        """Return the stable revision that could finish the replies of `revision` if it failed, or None.

        The result is None if `revision` is the stable one, if the stable one is not loaded, or if the two
        have different tokenizers or image settings. The stable revision's workers need not be ready.
        """
        model = revision.model.name
        stable = self._catalog.find(model, self._catalog.traffic_split(model).stable)
        if stable is None or stable is revision:
            return None
        return (
            stable if stable.inputs.tokenizer_fingerprint == revision.inputs.tokenizer_fingerprint else None
        )

    def state_of(self, rollout: str) -> RolloutState:
        """Return this gateway's state for the rollout of this id, creating it if need be."""
        if rollout not in self._rollouts:
            self._rollouts[rollout] = RolloutState(StickySessions(self._node, rollout), CanaryStats())
        return self._rollouts[rollout]

    def keep_only(self, rollouts: Collection[str]) -> None:
        """Drop the sticky sessions and statistics of every rollout whose id is not in `rollouts`."""
        self._rollouts = {rollout: each for rollout, each in self._rollouts.items() if rollout in rollouts}

    def _is_known(self, model: str, name: str) -> bool:
        """Return whether this gateway knows of the revision `name` of `model`.

        That is so if the gateway has loaded the revision's tokenizer and config, or if it can reach a worker
        that serves the revision.
        """
        return self._catalog.find(model, name) is not None or name in self._catalog.names(model)

    async def _restore(self, context: RequestContext, head: JournalHead) -> Revision:
        """Return the revision on which to continue a resumed stream, whose saved settings are in `head`.

        This is the stream's original revision, or the stable one if the original is gone. The stream's
        original context length is restored in `context`, and on the original revision so is the fingerprint
        of the workers that began the reply.
        """
        model = self._catalog.model_named(head.model)
        context.max_model_len = head.max_model_len
        if self._is_known(model, head.revision):
            context.fingerprint = head.fingerprint or None
            return await self._catalog.open(model, head.revision)
        # `Journal.bind` checks that the stable revision interprets the request as the lost one did.
        return await self._catalog.stable(model)

    async def _assign(self, split: TrafficSplit, conversation: Conversation | None) -> Assignment:
        """Look up the conversation's revision, or assign it the stable or the canary one as `split` says.

        A new conversation goes to the canary with probability `split.share`, unless Redis is unreachable. One
        that is older than the rollout stays on the revision that was stable before it. `conversation` is None
        for a standalone request, whose assignment is not stored.
        """
        rollout, is_standalone = self.state_of(split.rollout), conversation is None
        conversation = conversation or Conversation(secrets.token_bytes(16), has_history=False)
        if conversation.has_history:  # Unless it has a sticky session, it is older than the rollout.
            session = StickySession(split.stable if split.phase == "canary" else split.other)
        elif split.phase == "retiring" or self._node.members.redis_away:
            # While Redis is away, this gateway would not learn of a rollback.
            session = StickySession(split.stable)
        else:
            hashed = int.from_bytes(hashlib.sha256(split.rollout.encode() + conversation.key).digest()[:8])
            session = StickySession(
                split.other if hashed < split.share * 2**64 else split.stable, split.share
            )
        session, is_new = (
            (session, True) if is_standalone else await rollout.sessions.claim(conversation, session)
        )
        return Assignment(rollout, conversation, session, is_new and not conversation.has_history)

    async def _revision_of(self, assignment: Assignment, split: TrafficSplit) -> Revision:
        """Return the revision that will serve a request, given the one assigned to its conversation.

        A revision other than the stable one is used only if it is ready, and if the stable revision could
        finish its replies after a failure. Otherwise the stable revision serves the request.
        """
        catalog, name = self._catalog, assignment.session.revision
        if name == split.other:
            await catalog.wait_until_loaded(split)
        split = catalog.traffic_split(split.model)  # It may have changed meanwhile.
        other = catalog.find(split.model, split.other) if split.phase != "steady" else None
        if other and other.name == name and other.is_ready and self.fallback_for(other):
            return other
        return await catalog.stable(split.model)

    def _fallback_after(
        self, context: RequestContext, revision: Revision, error: Exception
    ) -> Revision | None:
        """Return the revision to retry a request on, after it failed on `revision` with `error`, or None."""
        if not isinstance(error, EXPECTED_ERRORS) or isinstance(error, DeadlineError):
            return None
        return (
            None
            if context.chosen_revision or error.code in EXEMPT_ERROR_CODES
            else self.fallback_for(revision)
        )

    def _record_outcome(
        self, assignment: Assignment, generation: Generation | None, error: BaseException | None
    ) -> None:
        """Add a finished request to the canary statistics, and keep its chat's later turns on its revision.

        Only conversations that were assigned at random count in the statistics. `generation` is None if the
        request was rejected.
        """
        stats, session, conversation = assignment.rollout.stats, assignment.session, assignment.conversation
        has_failed = _has_failed(session, generation, error)
        if session.share and has_failed:
            stats.record_failure(session, conversation.key)
        if session.share and assignment.is_first_request:
            if has_failed:
                stats.record_conversation(session, None, None)
            # Replies whose clients left count too, or a slow revision would be judged by its quick ones.
            elif generation and _has_begun(generation):
                num_tokens = len(generation.choices[0].token_ids)
                stats.record_conversation(session, *generation.latencies.of_first_choice(num_tokens))
        if generation and generation.finished and conversation.is_first_turn:
            ending = generation.choices[0].token_ids[-2 * ENDING_LENGTH :]
            text = "".join(map(generation.revision.detokenizer().add, ending))
            later_turns = replace(conversation.after_reply(text), first_turn_key=b"")
            task = asyncio.create_task(assignment.rollout.sessions.claim(later_turns, session))
            self._claims.add(task)
            task.add_done_callback(self._claims.remove)


def _has_failed(session: StickySession, generation: Generation | None, error: BaseException | None) -> bool:
    """Return whether an ended request counts as a failure of the revision that it was assigned to.

    An exception counts, unless it is a RequestError or has a code in EXEMPT_ERROR_CODES. Without one, the
    request has failed if another revision served it, or if its client left before the first token.
    """
    if isinstance(error, Exception):
        is_exempt = isinstance(error, ServingError) and error.code in EXEMPT_ERROR_CODES
        return not is_exempt and not isinstance(error, RequestError)
    if generation is None:
        return False
    # A client that leaves before the first token has run into a timeout of its own.
    return generation.revision.name != session.revision or not _has_begun(generation)


def _has_begun(generation: Generation) -> bool:
    return any(choice.has_begun for choice in generation.choices)
