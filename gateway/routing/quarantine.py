"""Finds the requests that crash or hang workers, as opposed to those that merely run on one when it dies.

A reply is deterministic, so a request that kills a worker does so again at about the same token.

1. A choice that loses two workers in a row, with no progress between, becomes a suspect.
2. Suspects are retried one at a time in the whole mesh, each on one worker, to which its gateway sends
   no other new work meanwhile.
3. A suspect that makes progress is cleared. Until then its tokens are withheld, so a client that
   receives tokens knows that no suspicion is left.
4. A suspect is banned if it fails in isolation on a worker that can serve a harmless test request.
   A death counts only if all other workers survive it: otherwise it was an outage.

The evidence is kept by tenant and prompt, for up to SUSPICION_SECONDS, so a client that gives up and sends
again does not reset it. Evidence and bans are in each gateway's memory: only the lock of step 2, one for each
model revision, is shared. The API servers of one gateway share its evidence, bans and reserved worker, which
also outlast a reload of the revision's files.
"""

import asyncio
import contextlib
import logging
import math
import time
import uuid
from collections.abc import Callable
from dataclasses import astuple, replace

from redis.exceptions import RedisError

from daybreak_core.errors import RequestError
from daybreak_core.mesh.membership import Member
from daybreak_core.mesh.node import Node
from gateway.api_servers.records import RecordTables
from gateway.errors import ServingError
from gateway.requests.prompts import Prompt
from gateway.routing.attempts import AttemptError, StepError, TurnedAwayError, run_control
from gateway.routing.costs import RoutePlan
from gateway.routing.retry_state import PROGRESS_CHUNKS, PROGRESS_TOKENS, RetryState, Suspicion
from gateway.routing.router import PROBE_SECONDS, Router

logger = logging.getLogger(__name__)

BAN_SECONDS = 600.0
# Longer than it takes a hung worker to be ended and a large model to be loaded again.
SUSPICION_SECONDS = 3600.0
DRAIN_SECONDS = 5.0
# Workers that one outage takes may die this far apart.
OUTAGE_SECONDS = 0.5
LOCK_POLL_SECONDS, LOCK_EXPIRY_MILLISECONDS = 0.2, 5000

# Takes or renews the lock for ARGV[2] milliseconds, unless another gateway holds it.
_HOLD_LOCK = """
local holder = redis.call('GET', KEYS[1])
if holder and holder ~= ARGV[1] then return 0 end
redis.call('SET', KEYS[1], ARGV[1], 'PX', ARGV[2])
return 1
"""


class _IsolationLock:
    """Implements the Redis lock that a gateway holds while it retries a request that may crash workers.

    Only one such request of a model revision is then retried at a time across all gateways, so none is blamed
    for another's crash. While Redis is unreachable, every gateway acts as if it held the lock.
    """

    def __init__(self, node: Node, name: str, on_change: Callable[[], None]) -> None:
        self._node, self._key, self._on_change = node, f"{node.key_prefix}isolation:{name}", on_change
        # The node's id is not unique enough: during a reload, the old and new revision each have a lock.
        self.holder = uuid.uuid4().hex
        self._script = node.redis.register_script(_HOLD_LOCK)
        self._task: asyncio.Task[None] | None = None
        self._is_wanted = self.is_held = False

    def request(self) -> None:
        """Start taking the lock in the background, and keep renewing it until `release`.

        `on_change` is called each time that the lock is taken, or is lost to another gateway.
        """
        self._is_wanted = True
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._keep())

    def release(self) -> None:
        self._is_wanted = self.is_held = False

    async def _keep(self) -> None:
        while self._is_wanted:
            while self._is_wanted:
                was_held = self.is_held
                self.is_held = await self._hold(LOCK_EXPIRY_MILLISECONDS) and self._is_wanted
                if self.is_held != was_held:
                    self._on_change()
                await asyncio.sleep(LOCK_POLL_SECONDS)
            await self._hold(milliseconds=1)  # Unlock. The lock may be wanted again when this returns.

    async def _hold(self, milliseconds: int) -> bool:
        with contextlib.suppress(RedisError):
            arguments = [self.holder, str(milliseconds)]
            return bool(await self._node.ask_redis(lambda: self._script([self._key], arguments)))
        return True  # Requests must go on while Redis is away.


class Quarantine:
    """Finds and bans the prompts that crash one revision's workers, by retrying suspects one at a time.

    A suspect is a choice whose worker has died or raised an exception twice in a row, with no progress in
    between.
    """

    def __init__(self, router: Router, node: Node, name: str, tables: RecordTables) -> None:
        """Start with no suspected requests. `name` is "MODEL:REVISION", and names the lock and the tables."""
        self._router = router
        self._lock = _IsolationLock(node, name, self._announce_isolation)
        self._suspects: list[RetryState] = []  # The first is being isolated, and the rest wait.
        self._reserved: Member | None = None  # The worker of the present isolated attempt.
        # The workers that were thought alive, and those known to be dead, when that attempt began.
        self._alive: set[Member] = set()
        self._dead: set[Member] = set()
        # Both by `RetryState.key`. A suspicion is stored as its fields.
        self._bans, self._suspicions = tables.open(f"bans {name}"), tables.open(f"suspicions {name}")
        # For a holder of the lock in this gateway: its reserved worker's id, if it has one.
        self._isolations, self._own_key = tables.open(f"isolations {name}"), (self._lock.holder, b"")
        self._isolations.subscribe(router.notify)
        self._verdicts: set[asyncio.Task[bool]] = set()  # The event loop holds tasks only weakly.

    def check(self, tenant: str, prompt: Prompt) -> None:
        """Raise RequestError if this tenant's prompt is temporarily banned for having crashed workers."""
        if self._bans and (ban := self._bans.get((tenant, prompt.digest()))):
            raise RequestError(
                f"Workers failed repeatedly while serving this prompt, so it is set aside for "
                f"{ban.until - time.monotonic():.0f} s more. Change it, and tell the server's operator.",
                code="request_set_aside",
            )

    def recall(self, state: RetryState) -> None:
        """Load into `state` the worker crashes recorded for earlier requests of this tenant and prompt.

        This replaces `state.suspicion`, with an empty record if nothing is remembered or the record has
        expired.
        """
        record = self._suspicions.get(state.key) if self._suspicions else None
        state.suspicion = Suspicion(*record.value) if record else Suspicion()

    def enqueue(self, suspect: RetryState) -> None:
        """Queue a choice that may be crashing workers to be retried alone, unless it is already queued."""
        if suspect not in self._suspects:
            self._suspects.append(suspect)
            self._lock.request()

    def admit(self, state: RetryState, plan: RoutePlan) -> bool:
        """Return whether the choice may be sent now to the workers in `plan`.

        A choice that is suspected of crashing workers must have been passed to `enqueue`. It waits for its
        turn, and then this call reserves its worker. Raises RequestError if its prompt has been banned
        meanwhile.

        Other choices may not use a reserved worker, nor the only decode worker while a suspect is about to
        reserve it. After False, ask again when `Router.changed` is set.
        """
        if state.is_suspect:
            self.check(state.tenant, state.prompt)  # A copy of it may have been banned meanwhile.
            if state is not self._suspects[0] or not self._lock.is_held:
                return False
            self._reserved = plan.prompt_worker
            self._alive, self._dead = self._router.listed_workers()
            self._announce_isolation()
            return True
        if reserved := self._reserved_ids():
            return not any(worker and worker.id in reserved for worker in (plan.prefill, plan.decode))
        if self._isolations and plan.decode:  # The suspect must get a restarted sole worker first.
            return len(self._router.usable("decode", plan.decode.fingerprint)) > 1
        return True

    async def check_worker(self, state: RetryState, worker: Member) -> None:
        """Test the worker with a harmless request, before a retry whose failure would get a prompt banned.

        A pass is recorded in `state.attempt`, and a failure raises as `run_control` does. The worker's other
        requests first get up to DRAIN_SECONDS to finish, so that the suspected prompt runs alone if it can.
        """
        load = self._router.loads.of[worker.id]
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(DRAIN_SECONDS):
                while load.calls:  # noqa: ASYNC110
                    await asyncio.sleep(PROBE_SECONDS)
        await run_control(self._router, worker)
        state.attempt.passed_control.add(worker)

    def reserved_for_others(self, state: RetryState) -> set[str]:
        """Return the id of the worker that is reserved for a suspected choice, in a set, or an empty set.

        The set is also empty if `state` is itself in the queue of suspects, where it waits for its turn.
        """
        return self._reserved_ids() if state not in self._suspects else set()

    def record_progress(self, state: RetryState, tokens: int, *, is_finished: bool) -> None:
        """Reset the choice's failure counts if it has finished or got well past its last point of failure.

        The choice is then no longer suspected of crashing workers, and any worker reserved for it is freed.
        Computing PROGRESS_CHUNKS prefill chunks past the failure also clears the suspicion, but leaves
        `state.failures` as it is. `tokens` is the length of its reply so far.
        """
        has_progressed = is_finished or state.has_progressed(tokens)
        if has_progressed:
            state.failures = 0
            state.turned_away_by.clear()
        if state.suspicion.losses and (
            has_progressed or state.attempt.chunks_past_failure >= PROGRESS_CHUNKS
        ):
            state.suspicion = replace(state.suspicion, losses=0, failed_in_isolation=False)
            self._suspicions.discard(state.key)
            self.release(state)

    def release(self, state: RetryState) -> None:
        """Take the choice out of the queue of suspected choices, and free any worker reserved for it.

        If it is not yet known whether the choice's last attempt crashed a worker, this happens once that is
        known.
        """
        if state.verdict and not state.verdict.done():
            state.verdict.add_done_callback(lambda _: self.release(state))
        elif state in self._suspects:
            if state is self._suspects[0]:
                self._reserved = None
            self._suspects.remove(state)
            if not self._suspects:
                self._lock.release()
            self._announce_isolation()

    async def record_failure(self, state: RetryState, failure: AttemptError, tokens: int) -> bool:
        """Count a failed attempt, and return True if the prompt is found to crash workers and is now banned.

        `tokens` is the length of the reply so far. This may wait while workers are probed, and the judgement
        goes on in the background if the caller is cancelled. A worker reserved for the choice is freed.
        """
        state.attempt.workers = []  # A cancellation from here on has nothing to watch.
        self._start_verdict(state, verdict := asyncio.create_task(self._judge(state, failure, tokens)))
        return await asyncio.shield(verdict)

    def record_cancellation(self, state: RetryState, tokens: int) -> None:
        """Check in the background whether a cancelled sequence crashes a worker that was running it.

        Each such worker is watched until it finishes its current engine step. If one dies first, the crash
        counts against the sequence's prompt, and repeated crashes get the prompt banned. If a worker was set
        aside to retry this sequence in isolation, it stays set aside until the check ends.

        `state` is the sequence's record of attempts and failures. The check updates it, so the caller must
        not reuse it. `tokens` is the length of the reply so far, which is recorded as the point of failure.
        """

        async def watch() -> bool:
            workers = state.attempt.workers
            deaths = await asyncio.gather(*map(self._router.dies_in_step, workers))
            if not any(deaths):
                if state.is_suspect and state.attempt.reply_tokens >= PROGRESS_TOKENS:
                    # Its client may have left because tokens were withheld, and would do so again.
                    self._suspicions.discard(state.key)
                return False
            lost = workers[deaths.index(True)]
            return await self._judge(state, AttemptError(f"{lost.id} died", lost), tokens)

        if state.attempt.workers:
            self._start_verdict(state, asyncio.create_task(watch()))

    def _reserved_ids(self) -> set[str]:
        """Return the ids of the workers that any of this gateway's processes has reserved for a suspect."""
        return {each.value for each in self._isolations.all() if each.value} if self._isolations else set()

    def _announce_isolation(self) -> None:
        """Record whether this process holds the lock and a reserved worker, and wake waiting choices."""
        if self._reserved or self._lock.is_held:
            self._isolations.put(self._own_key, self._reserved and self._reserved.id, math.inf)
        else:
            self._isolations.discard(self._own_key)
        self._router.notify()

    def _start_verdict(self, state: RetryState, verdict: asyncio.Task[bool]) -> None:
        state.verdict = verdict
        self._verdicts.add(verdict)
        verdict.add_done_callback(self._verdicts.discard)

    async def _judge(self, state: RetryState, failure: AttemptError, tokens: int) -> bool:
        """Record a failure in `state`. If that proves the prompt crashes workers, ban it and return True.

        A worker whose model raised an exception is added to `state.excluded`, and a worker reserved for the
        choice is freed.
        """
        state.record_failure_point(tokens)
        is_cause = False
        if isinstance(failure, TurnedAwayError):
            # An outage leaves many dead workers listed for some seconds, so a worker's first refusal is free.
            state.failures += failure.worker.id in state.turned_away_by
            state.turned_away_by.add(failure.worker.id)
        else:
            state.failures += 1
            if isinstance(failure, StepError):
                state.excluded.add(failure.worker.id)
                is_cause = await self._count_loss(state, failure.worker, has_raised=True)
            elif failure.lost:
                is_cause = await self._count_loss(state, failure.lost, has_raised=False)
        if self._suspects and state is self._suspects[0]:
            self._reserved = None
            self._announce_isolation()
        if is_cause:
            logger.error("A prompt of tenant %s breaks workers in isolation, and is set aside.", state.tenant)
            self._bans.put(state.key, None, BAN_SECONDS)
            self._suspicions.discard(state.key)
        return is_cause

    async def _count_loss(self, state: RetryState, worker: Member, *, has_raised: bool) -> bool:
        """Record that `worker` failed while running the choice, and return whether the prompt is the cause.

        `has_raised` is True if the model raised an exception, and False if the worker became unreachable.

        Nothing is recorded if the worker had to pass a test request first, and had not passed it.
        """
        if state.needs_worker_check(worker):  # The worker failed its test request, or had not had one.
            return False
        before = state.suspicion
        is_isolated = state.is_suspect and (has_raised or await self._died_alone(worker))
        state.suspicion = replace(
            before, losses=before.losses + 1, failed_in_isolation=before.failed_in_isolation or is_isolated
        )
        self._suspicions.put(state.key, astuple(state.suspicion), SUSPICION_SECONDS)
        if is_isolated and has_raised and not before.failed_in_isolation:
            # This worker lives, so it can get its test request now, without another attempt.
            with contextlib.suppress(AttemptError, ServingError, RequestError):
                await run_control(self._router, worker)
                return True
        return is_isolated and before.failed_in_isolation

    async def _died_alone(self, lost: Member) -> bool:
        """Return whether the worker is dead while the other workers still answer, which rules out an outage.

        This waits OUTAGE_SECONDS before asking the others. Workers in the same process as `lost`, and those
        that were already dead when the attempt began, are ignored.
        """
        if await self._router.answers(lost):  # Only the connection broke.
            return False
        await asyncio.sleep(OUTAGE_SECONDS)
        others = self._alive.union(*self._router.listed_workers()) - self._dead
        # Data-parallel replicas are members of their own, but share one process.
        bystanders = [member for member in others if (member.site, member.pid) != (lost.site, lost.pid)]
        return all(await asyncio.gather(*map(self._router.answers, bystanders)))
