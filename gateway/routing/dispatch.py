"""Gets a request's choices computed: picks workers, calls them, and retries on others when they fail.

A choice is one of the request's `n` outputs, and an attempt is one try at generating it.

A "suspect" is a choice whose prompt may be crashing workers: twice in a row, with no progress in between, its
worker died or the model raised an exception. Suspects are retried one at a time, each on a worker that is
reserved for it, until they get past the point of failure or their prompt is banned. `quarantine` has the
rules.
"""

import asyncio
import logging
import secrets
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from opentelemetry.trace import get_current_span

from daybreak.v1 import sequence_pb2
from daybreak_core.settings import Route
from gateway.context import RequestContext
from gateway.errors import DeadlineError, UnavailableError, WorkerError
from gateway.observability.spans import ATTEMPT, REASON, ROUTE, WORKER, choice_attributes
from gateway.revisions.revision import Revision
from gateway.routing.attempts import AttemptError, StepError, without_addresses
from gateway.routing.costs import RoutePlan, RouteQuery
from gateway.routing.delivery import Delivery, TokenSink
from gateway.routing.images import ImageHolds
from gateway.routing.retry_state import Attempt, RetryState
from gateway.routing.shared_inputs import SharedInputs
from gateway.routing.worker_calls import AttemptCalls, Migration
from gateway.streaming.output_processor import Choice
from kvstore.keys import BLOCK_TOKENS
from kvstore.lookup import PrefixHits

logger = logging.getLogger(__name__)

# Sending a million tokens takes tens of milliseconds, so choices with long prompts start one by one.
LONG_PROMPT_TOKENS, STAGGER_SECONDS = 32_768, 0.005
# Workers get this much more time than the request has, so that the gateway notices the deadline first.
DEADLINE_SLACK_SECONDS = 0.25


class Dispatcher:
    """Sends the choices (the `n` outputs) of one request to workers, and passes their tokens on.

    If a worker fails, the choice is retried on another worker of the same model revision. If a worker is
    shutting down, the choice migrates to another worker with its KV cache.
    """

    def __init__(self, context: RequestContext, choices: Sequence[Choice], revision: Revision) -> None:
        self._context, self._trace = context, context.trace
        self._router, self._quarantine, self._metrics = revision.router, revision.quarantine, revision.metrics
        workers, tenant = context.chosen_workers, context.tenant.name
        self._planner = revision.planner.pinned_to(workers) if workers else revision.planner
        # The prefix of sequence ids. It is random, since the last gateway of a resumed stream may have left
        # calls open under the same request id.
        self._name = f"{context.id}.{secrets.token_hex(4)}"
        self._session = f"{tenant} {context.session}".encode(errors="replace") if context.session else b""
        self._timeout = partial(_call_timeout, context.deadline)
        salt = choices[0].prompt.message.cache_salt
        self._images = ImageHolds(tenant, salt, self._router, self._trace, self._timeout, workers)
        self._inputs = SharedInputs(self._name, tenant, choices, self._router, self._timeout)
        self._retry_states: dict[Choice, RetryState] = {}
        # By the identity of a prompt, which its choices share: where it is cached, and the route it took.
        self._cached: dict[int, PrefixHits] = {}
        self._routes: dict[int, Route] = {}
        self._lookup_lock = asyncio.Lock()

    async def run(self, choice: Choice, sink: TokenSink) -> None:
        """Have workers generate a choice until it finishes, and retry when a worker fails.

        The workers' output goes straight to `sink`, which must apply it to the choice, while this coroutine
        sleeps. A later call for the same choice continues after the tokens that the choice has by then.

        Raises UnavailableError if no worker becomes usable or too many attempts fail, and NoVisionError if
        images need a vision service and none is usable. Errors that a retry would repeat are raised at once.
        """
        trace, state = self._trace, self._retry_state(choice)
        migration: Migration | None = None
        step_error: StepError | None = None
        try:
            while not choice.finish_reason:
                state.number, state.attempt = state.number + 1, Attempt()
                incoming_migration, migration = migration, None
                span = trace.start("attempt", choice_attributes(choice) | {ATTEMPT: state.number})
                try:
                    with trace.during(span):
                        plan = await self._plan(choice, state, incoming_migration)
                        delivery = Delivery(choice, sink, state, self._quarantine)
                        with AttemptCalls(self._router, trace, delivery) as calls:
                            self._start_calls(calls, choice, state, plan, incoming_migration)
                            migration = await calls.wait()
                except AttemptError as failure:
                    step_error = failure if isinstance(failure, StepError) else step_error
                    await self._record_failure(choice, state, failure)
                except UnavailableError as error:
                    if step_error:
                        # A worker whose model fails every step exits, and its absence would hide the cause.
                        reason = without_addresses(step_error)
                        message = f"An attempt failed because {reason}. {error}"
                        raise UnavailableError(message, error.code) from error
                    raise
                finally:
                    if incoming_migration:
                        incoming_migration.call.cancel()
                if migration and not choice.finish_reason:
                    self._metrics.migrations.inc()
                    trace.record_interruption("migration", choice, {WORKER: migration.source.id})
        except (asyncio.CancelledError, DeadlineError):
            if not choice.finish_reason:
                self._quarantine.record_cancellation(state, len(choice.token_ids))
            raise
        finally:
            self._quarantine.release(state)
            if migration:
                migration.call.cancel()

    def release(self) -> None:
        """Let services free the image embeddings, prompts and constraints that they keep for this request."""
        self._images.release()
        self._inputs.release()

    async def wait_for_vision(self) -> None:
        """Wait until a vision service is usable. Raises UnavailableError if none comes in time.

        The time limits are those of `Router.wait_for`.
        """
        fingerprint, has_deadline = self._context.fingerprint, self._context.deadline is not None
        await self._router.wait_for(
            "vision",
            lambda: self._router.usable("vision", fingerprint) or None,
            fingerprint,
            has_deadline=has_deadline,
        )

    def _retry_state(self, choice: Choice) -> RetryState:
        """Return a new RetryState for the choice, keeping the counts from any earlier call of `run`."""
        if earlier := self._retry_states.get(choice):  # A copy, since the quarantine may still be judging it.
            state = replace(earlier, attempt=Attempt(), verdict=None)
        else:
            state = RetryState(self._context.tenant.name, choice.prompt)
        self._retry_states[choice] = state
        return state

    async def _plan(self, choice: Choice, state: RetryState, migration: Migration | None) -> RoutePlan:
        """Pick the workers for the next attempt to generate `choice`, one of a request's output sequences.

        Waits until suitable workers are available, and first sends any images through the vision encoder. A
        large prompt or output constraint that several choices share is uploaded to the picked workers.
        `migration` is set if the sequence is moving off a worker that is shutting down.

        Loads change during a wait, so any wait or upload is followed by a new pick. Nothing is awaited after
        the last pick, so that the caller adds this sequence to the workers' loads before another request
        picks. Otherwise a burst of requests would all pick the same workers.

        The pick is remembered, so that the prompt's other choices take the same route and expect the prompt
        to be cached on the same workers.
        """
        context, router, quarantine, prompt = self._context, self._router, self._quarantine, choice.prompt
        query = await self._query(choice)
        has_deadline = context.deadline is not None
        wait_for = partial(router.wait_for, "decode", has_deadline=has_deadline)
        if prompt.images:  # This plan only tells in which zone to encode. It is stale once that is done.
            quarantine.release(state)  # Encoding must not hold up other suspects.
            likely = await wait_for(partial(self._choose, query, state, migration), context.fingerprint)
            context.fingerprint = likely.prompt_worker.fingerprint
            await self._images.encode(prompt.images, likely.prompt_worker)
        # Only a request's first attempt gives up waiting for workers that are reserved for a suspect.
        since = None if has_deadline or state.number > 1 or choice.token_ids else time.monotonic()
        while True:  # Workers and their loads change during any wait, so choose again after one.
            plan = await wait_for(
                partial(self._choose_or_isolate, query, state, migration), context.fingerprint
            )
            if not quarantine.admit(state, plan):
                await router.wait_while_reserved(since)
            elif state.needs_worker_check(plan.prompt_worker):
                await quarantine.check_worker(state, plan.prompt_worker)
            else:
                had_to_wait = await self._inputs.send(choice, plan.workers)
                if not had_to_wait:
                    break
        # The prompt's other choices will find it cached on these workers, as will this one if preempted.
        self._routes.setdefault(id(prompt), plan.route)
        for worker in plan.workers:
            query.held.workers[worker.id] = (len(prompt.token_ids) - 1) // BLOCK_TOKENS
        return plan

    async def _query(self, choice: Choice) -> RouteQuery:
        """Build the planner's input for a choice, including where its prompt's prefix is cached."""
        context, prompt = self._context, choice.prompt
        async with self._lookup_lock:
            if len(prompt.token_ids) > LONG_PROMPT_TOKENS:
                await asyncio.sleep(STAGGER_SECONDS)
            if id(prompt) not in self._cached:
                found = await self._planner.look_up(context.tenant.name, prompt, context.fingerprint)
                self._cached[id(prompt)] = found
            return RouteQuery(
                len(prompt.token_ids) + len(choice.token_ids),
                self._cached[id(prompt)],
                self._session,
                is_prompt_only=choice.sampling.max_tokens - len(choice.token_ids) <= 1,
            )

    def _choose(self, query: RouteQuery, state: RetryState, migration: Migration | None) -> RoutePlan | None:
        """Pick workers for the choice without waiting, or return None if no suitable one is usable.

        A migrating choice gets only a decode worker, preferably the one that its old worker suggests. A
        choice that is suspected of crashing workers also runs on a decode worker alone. On a first attempt,
        this loads the prompt's earlier crashes into `state`. It also brings `query` up to date.
        """
        router, fingerprint = self._router, self._context.fingerprint
        if state.number == 1:
            self._quarantine.recall(state)
        if migration:
            targets = router.nearest(router.usable("decode", fingerprint), migration.source.zone)
            target = router.least_busy(targets, migration.target_id)
            return RoutePlan(None, target) if target else None
        route = self._routes.get(id(state.prompt)) if state.number == 1 else None
        query.route = "local" if state.is_suspect else route  # A suspect puts only one worker at risk.
        query.excluded = frozenset(state.excluded | self._quarantine.reserved_for_others(state))
        if images := state.prompt.images:
            query.image_zones = self._images.zones(images)
        return self._planner.plan(query, fingerprint)

    def _choose_or_isolate(
        self, query: RouteQuery, state: RetryState, migration: Migration | None
    ) -> RoutePlan | None:
        """Pick workers as `_choose` does, and queue the choice to run alone if it may be crashing workers.

        Any other choice is taken out of that queue, which the quarantine keeps. So is a suspected choice that
        gets no plan although decode workers are usable.
        """
        plan = self._choose(query, state, migration)
        # A suspect stays queued while all workers restart, but not beside workers that it cannot use.
        if state.is_suspect and (plan or not self._router.usable("decode")):
            self._quarantine.enqueue(state)
        else:
            self._quarantine.release(state)
        return plan

    def _start_calls(
        self,
        calls: AttemptCalls,
        choice: Choice,
        state: RetryState,
        plan: RoutePlan,
        migration: Migration | None,
    ) -> None:
        """Build the choice's Sequence message, send it to the workers in `plan`, and record the route.

        This also sets `context.fingerprint`, so that only workers with the same weights and settings continue
        the request.
        """
        context, images = self._context, choice.prompt.images
        state.attempt.workers = plan.workers
        context.fingerprint, context.route = plan.prompt_worker.fingerprint, context.route or plan.route
        self._metrics.routes.labels(plan.route).inc()
        get_current_span().set_attribute(ROUTE, plan.route)
        sequence = sequence_pb2.Sequence(
            id=migration.sequence_id if migration else f"{self._name}-{choice.index}-{state.number}",
            tenant=context.tenant.name,
            tenant_weight=context.tenant.terms.share,
            prompt_length=len(choice.prompt.token_ids),
            images=self._images.spans(images),
            sampling=choice.sampling,
            priority=choice.priority,
            avoid=self._router.to_avoid(plan.slow_zones),
        )
        self._inputs.fill(sequence, choice)
        sequence.token_ids.extend(choice.token_ids)
        if not choice.lacks_prompt_logprobs:
            sequence.sampling.ClearField("prompt_logprobs")
        holds = self._images.calls(images) + self._inputs.calls(choice, plan.workers)
        calls.start(plan, sequence, migration.source if migration else plan.prefill, holds, self._timeout())

    async def _record_failure(self, choice: Choice, state: RetryState, failure: AttemptError) -> None:
        """Count a failed attempt, and return normally if the choice should be retried.

        Raises the error for the client if the prompt was found to crash workers, or if too many attempts have
        failed.
        """
        self._cached.pop(id(choice.prompt), None)
        is_cause = await self._quarantine.record_failure(state, failure, len(choice.token_ids))
        message = f"The request failed {state.failures} times, last because {without_addresses(failure)}."
        if is_cause:
            logger.error("Request %s failed, because its prompt breaks workers.", self._context.id)
            if isinstance(failure, StepError):
                raise WorkerError(message) from failure
            message += " It seems to be the cause, so its prompt is set aside."
            raise UnavailableError(message, "too_many_failures") from failure
        if state.is_exhausted:
            raise UnavailableError(f"{message} Try again later.", "too_many_failures") from failure
        logger.warning("Trying request %s again, because %s.", self._context.id, failure)
        self._metrics.record_failover(failure.kind)
        self._trace.record_interruption("failover", choice, {REASON: failure.kind})


def _call_timeout(deadline: float | None) -> float | None:
    """Return the timeout for a call to a worker that starts now, given the request's monotonic deadline."""
    return None if deadline is None else deadline + DEADLINE_SLACK_SECONDS - time.monotonic()
