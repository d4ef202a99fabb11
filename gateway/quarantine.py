"""Finds the requests that crash or hang workers, among the many that are merely there when one dies.

A reply is deterministic, so a request that kills a worker does so again at about the same token.

1. A choice that loses two workers in a row, with no progress between, becomes a suspect.
2. Suspects are retried one at a time in the whole mesh, each on one worker, to which its gateway sends
   no other new work meanwhile.
3. A suspect that makes progress is cleared. Until then its tokens are withheld, so a client that
   receives tokens knows that no suspicion is left.
4. A suspect is banned if the model raises during such an isolated attempt, or if the worker dies in
   two of them. A death counts only if all other workers survive it: otherwise it was an outage.
"""

import asyncio
import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from redis.exceptions import RedisError

from daybreak.v1.sequence_pb2 import SequenceUpdate
from gateway.attempts import AttemptError, StepError, TurnedAwayError
from gateway.costs import Plan
from gateway.prompts import Prompt
from gateway.router import Router
from mesh.errors import RequestError
from mesh.membership import Member
from mesh.node import Node

LOSSES_BEFORE_ISOLATION = 2
ISOLATED_DEATHS_BEFORE_BAN = 2
# Recomputing a sequence yields one token without a decode step, so one token proves nothing.
PROGRESS_TOKENS = 4
MAX_FAILURES_WITHOUT_PROGRESS = 32
BAN_SECONDS = 600.0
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


@dataclass(eq=False)
class RetryState:
    """One choice's attempts. All counts but `number` start again when the reply makes progress."""

    number: int = 0
    failures: int = 0
    losses: int = 0  # The failures in which a worker died or its model raised.
    isolated_deaths: int = 0
    tokens_at_failure: int = 0
    shunned: set[str] = field(default_factory=set)  # Workers whose model raised under it.
    turned_away_by: set[str] = field(default_factory=set)

    @property
    def is_suspect(self) -> bool:
        return self.losses >= LOSSES_BEFORE_ISOLATION

    @property
    def is_exhausted(self) -> bool:
        return self.failures >= MAX_FAILURES_WITHOUT_PROGRESS

    def has_progressed(self, tokens: int) -> bool:
        return tokens >= self.tokens_at_failure + PROGRESS_TOKENS

    def must_withhold(self, update: SequenceUpdate) -> bool:
        """Return whether the update has tokens of a suspect, and too few to clear it."""
        if not self.is_suspect or not update.token_ids or update.finish_reason:
            return False
        return not self.has_progressed(update.offset + len(update.token_ids))


class _IsolationLock:
    """Keeps gateways from isolating suspects at once, when one suspect could be blamed for another."""

    def __init__(self, node: Node, name: str, on_acquired: Callable[[], None]) -> None:
        self._node, self._key, self._on_acquired = node, f"{node.key_prefix}isolation:{name}", on_acquired
        self._script = node.redis.register_script(_HOLD_LOCK)
        self._task: asyncio.Task[None] | None = None
        self._is_wanted = self._is_held = False

    def try_acquire(self) -> bool:
        """Return whether the lock is held. If not, keep trying, and call `on_acquired` once it is."""
        self._is_wanted = True
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._keep())
        return self._is_held

    def release(self) -> None:
        self._is_wanted = self._is_held = False

    async def _keep(self) -> None:
        while self._is_wanted:
            while self._is_wanted:
                was_held = self._is_held
                self._is_held = await self._hold(LOCK_EXPIRY_MILLISECONDS) and self._is_wanted
                if self._is_held and not was_held:
                    self._on_acquired()
                await asyncio.sleep(LOCK_POLL_SECONDS)
            await self._hold(milliseconds=1)  # It may be wanted again by the time that this returns.

    async def _hold(self, milliseconds: int) -> bool:
        with contextlib.suppress(RedisError):
            arguments = [self._node.id, str(milliseconds)]
            return bool(await self._node.ask_redis(lambda: self._script([self._key], arguments)))
        return True  # Requests must go on while Redis is away.


class Quarantine:
    """The suspects and the banned prompts of one revision at one gateway."""

    def __init__(self, router: Router, node: Node, name: str) -> None:
        """`name` identifies the revision among all those of the mesh."""
        self._router = router
        self._lock = _IsolationLock(node, name, router.notify)
        self._suspects: list[RetryState] = []  # The first is being isolated, and the rest wait.
        self._reserved: Member | None = None  # The worker of the present isolated attempt.
        self._wants_worker = False
        # The workers that were thought alive, and those known to be dead, when that attempt began.
        self._alive: set[Member] = set()
        self._dead: set[Member] = set()
        self._banned_until: dict[tuple[str, bytes], float] = {}

    def ban(self, tenant: str, prompt: Prompt) -> None:
        self._banned_until[tenant, prompt.digest()] = time.monotonic() + BAN_SECONDS

    def check(self, tenant: str, prompt: Prompt) -> None:
        """Raise a RequestError if this tenant's prompt is banned."""
        if self._banned_until:
            now = time.monotonic()
            self._banned_until = {key: until for key, until in self._banned_until.items() if until > now}
            if until := self._banned_until.get((tenant, prompt.digest())):
                raise RequestError(
                    f"Workers failed repeatedly while serving this prompt, so it is set aside for "
                    f"{until - now:.0f} s more. Change it, and tell the server's operator.",
                    code="request_set_aside",
                )

    def take_turn(self, suspect: RetryState, *, has_images: bool) -> bool:
        """Queue the suspect, and return whether its isolated attempt may begin.

        If not, ask again after the router's next change.
        """
        if suspect not in self._suspects:
            self._suspects.append(suspect)
        if suspect is not self._suspects[0] or not self._lock.try_acquire():
            return False
        self._wants_worker = not has_images  # Images are encoded first, which must not hold up others.
        self._alive, self._dead = self._router.listed_workers()
        return True

    def admit(self, state: RetryState, plan: Plan) -> bool:
        """Return whether an attempt may start on the plan's workers. A suspect's attempt reserves them."""
        if not self._suspects:
            return True
        if state is self._suspects[0]:
            self._reserved, self._wants_worker = plan.computer, False
            self._router.notify()
            return True
        if self._wants_worker and plan.decode:  # The suspect must get a restarted sole worker first.
            return len(self._router.usable("decode", plan.decode.fingerprint)) > 1
        return self._reserved is None or self._reserved not in (plan.prefill, plan.decode)

    def reserved_for_others(self, state: RetryState) -> set[str]:
        """Return the ids of the workers that this choice's plan should avoid."""
        return {self._reserved.id} if self._reserved and state not in self._suspects else set()

    def note_progress(self, state: RetryState) -> None:
        state.failures = state.losses = state.isolated_deaths = 0
        state.turned_away_by.clear()
        self.release(state)

    def release(self, state: RetryState) -> None:
        """Take the choice out of the queue of suspects, if it is there."""
        if state in self._suspects:
            if state is self._suspects[0]:
                self._reserved, self._wants_worker = None, False
            self._suspects.remove(state)
            if not self._suspects:
                self._lock.release()
            self._router.notify()

    async def note_failure(self, state: RetryState, failure: AttemptError, tokens: int) -> bool:
        """Count a failed attempt, and return whether it proves that the choice breaks workers."""
        state.tokens_at_failure, was_isolated = tokens, state.is_suspect
        if was_isolated and self._reserved:
            self._reserved, self._wants_worker = None, True
            self._router.notify()
        if isinstance(failure, TurnedAwayError):
            # An outage leaves many dead workers listed for some seconds, and finding them out is free.
            state.failures += failure.worker.id in state.turned_away_by
            state.turned_away_by.add(failure.worker.id)
            return False
        state.failures += 1
        if isinstance(failure, StepError):
            state.losses += 1
            state.shunned.add(failure.worker.id)
            return was_isolated
        if failure.lost:
            state.losses += 1
            if was_isolated and await self._died_alone(failure.lost):
                state.isolated_deaths += 1
        return state.isolated_deaths >= ISOLATED_DEATHS_BEFORE_BAN

    async def _died_alone(self, lost: Member) -> bool:
        if await self._router.answers(lost):  # Only the connection broke.
            return False
        await asyncio.sleep(OUTAGE_SECONDS)
        others = self._alive.union(*self._router.listed_workers()) - self._dead
        # Data-parallel replicas are members of their own, but share one process.
        bystanders = [member for member in others if (member.site, member.pid) != (lost.site, lost.pid)]
        return all(await asyncio.gather(*map(self._router.answers, bystanders)))
