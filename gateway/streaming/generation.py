"""One request being answered, as a stream of deltas that any front can forward."""

import asyncio
import contextlib
import logging
import secrets
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Self

from opentelemetry.trace import INVALID_SPAN, Span

from daybreak.v1.inference_pb2 import Progress, Usage
from daybreak.v1.sequence_pb2 import SequenceUpdate
from daybreak_core.errors import RequestError
from daybreak_core.telemetry.tracing import inside
from gateway.admission.queue import Ticket
from gateway.admission.tenant_limiter import Visit
from gateway.observability.spans import CHOICE, FIRST_CHUNK, REASON, RequestTrace
from gateway.requests.request import Request
from gateway.revisions.revision import Revision
from gateway.routing.dispatch import Dispatcher
from gateway.routing.images import NoVisionError
from gateway.streaming.journal import RENEW_SECONDS, Journal
from gateway.streaming.output_processor import Choice, Delta
from gateway.streaming.positions import Position

logger = logging.getLogger(__name__)

PROGRESS_SECONDS = 1.0
# A reader that is this many tokens behind gives up its seats until it reads.
BACKLOG_TOKENS = 4096
# One that takes nothing for this long is ended, however little is left for it.
STALL_SECONDS = 600.0
REPLAY_SLICE = 256
SESSION_HEADER, ROUTE_HEADER, REVISION_HEADER = "x-session-id", "x-daybreak-route", "x-daybreak-revision"
WORKERS_HEADER = "x-daybreak-workers"


@dataclass(frozen=True)
class Order:
    """What a front knows of a request besides its fields."""

    visit: Visit
    timeout: float | None = None
    # Of a resumable request. If it is being resumed, `position` is what the client has.
    journal: Journal | None = None
    position: Position = field(default_factory=lambda: Position([], set()))
    # Requests that name the same one go to the same workers, where that costs little.
    session: str = ""
    # Whether a `max_tokens` beyond the context is lowered to fit, and not refused.
    clamps: bool = False
    # The ids of the workers that an admin wants it on.
    workers: frozenset[str] = frozenset()
    trace: RequestTrace = field(default_factory=RequestTrace)
    arrival: float = field(default_factory=time.monotonic)
    unix_arrival: float = field(default_factory=time.time)

    @property
    def created(self) -> int:
        """When the request first arrived, in Unix seconds. A resumed stream keeps its original time."""
        return self.journal.head.created if self.journal else int(self.unix_arrival)


class Generation:
    """Iterating gives all the deltas since the last turn, so a slow reader costs fewer, larger writes.

    While a worker is reading a prompt or the request is throttled, an empty list comes every second, so
    that the front can report `progress` and keep the connection alive.
    """

    def __init__(
        self,
        request: Request,
        choices: Sequence[Choice],
        order: Order,
        revision: Revision,
        patience: asyncio.Timeout,
        understudy: Callable[[Revision, Exception], Revision | None],
    ) -> None:
        """`patience` is made to expire when the reader has stalled.

        `understudy` says which revision, if any, goes on with the reply after an error.
        """
        self.journal = journal = order.journal
        self.id = journal.request_id if journal else secrets.token_hex(12)
        self.created = order.created
        self.request = request
        self.choices = choices
        self.seed = choices[0].sampling.seed
        self.position = order.position.among(choices)
        self._order, self._understudy = order, understudy
        self._arrival, self._trace = order.arrival, order.trace
        tenant = order.visit.tenant
        self._assign(revision)
        self._dispatcher.fingerprint = journal.head.fingerprint or None if journal else None
        # By index, for the choices that are unfinished.
        self._tickets = {
            index: Ticket(tenant, request.priority, partial(self._run, index), partial(self._yield, index))
            for index in range(len(choices))
            if index not in self.position.finished
        }
        self._tasks: dict[int, asyncio.Task[None]] = {}
        # By choice, for those that wait for a seat: since when, and the span of that.
        self._queued: dict[int, tuple[float, Span]] = {}
        # By the index of a prompt that one of its choices is scoring: what its other choices wait for.
        self._scoring: dict[int, asyncio.Event] = {}
        self._renewal: asyncio.Task[None] | None = None
        self._last_delta_at = [order.arrival] * len(choices)
        self._first_token_at: float | None = None
        self._deltas: list[Delta] = []
        self._backlog = 0
        self._paused = False  # Because the reader is behind.
        self._throttled = False  # Because the tenant's quota is overdrawn.
        self._stopped = False
        self.generated_tokens = 0  # Of all choices, with those that a journal replays.
        self._token_waiter: tuple[int, asyncio.Event] | None = None
        self._error: Exception | None = None
        self._news = asyncio.Event()
        # By choice, for those whose prompts are being read: how many tokens have been.
        self._reading: dict[int, int] = {}
        self._clock: asyncio.TimerHandle | None = None
        self._progress_is_due = False
        self._reader_left_at: float | None = None
        self._watch = asyncio.get_running_loop().call_later(STALL_SECONDS, self._check_reader, patience)
        self._has_first_chunk = False
        self._trace.note_prepared(self.id, request, choices, self.usage())
        if journal and journal.is_resumed:
            self._metrics.resumptions.inc()

    @property
    def finished(self) -> bool:
        """Whether the last delta has been given out."""
        return not self._tickets and not self._deltas

    @property
    def route(self) -> str:
        """Known by the first delta or progress. "none" if a journal had the whole reply."""
        return self._dispatcher.route or "none"

    @property
    def headers(self) -> dict[str, str]:
        """For the reply, or its stream."""
        return {ROUTE_HEADER: self.route, REVISION_HEADER: self.revision.name}

    def timings(self) -> tuple[float | None, float | None]:
        """Of the first choice: the seconds to its first token, and on average to each later one."""
        first, later = self._first_token_at, len(self.choices[0].token_ids) - 1
        if first is None:
            return None, None
        return first - self._arrival, (self._last_delta_at[0] - first) / later if later > 0 else None

    async def replay(self) -> None:
        """Bring the choices to where the journal ends, as if workers had reported its tokens."""
        for number, entry in enumerate(self.journal.entries() if self.journal else (), 1):
            self._report(self.choices[entry.index], entry.update, is_new=False)
            if number % REPLAY_SLICE == 0:
                await asyncio.sleep(0)

    def start(self) -> None:
        self._paused = False
        if not self._throttled:
            for index in self._tickets:
                self._join(index)

    async def wait_for_tokens(self, count: int) -> None:
        """Wait until the choices have `count` tokens in all. Only one task may wait at a time."""
        if self.generated_tokens < count:
            self._token_waiter = count, asyncio.Event()
            await self._token_waiter[1].wait()

    def throttle(self) -> None:
        """Take the choices off the workers until `unthrottle`. They keep their tokens."""
        self._throttled = True
        self._halt()
        if not self._clock:
            self._wind_clock()

    def unthrottle(self) -> None:
        """Queue the choices again."""
        self._throttled = False
        if not self._paused and not self._stopped:
            self.start()

    def stop(self, error: Exception | None = None) -> None:
        """End all work and every hold. Iteration raises `error` after the deltas so far."""
        self._stopped = True
        self._halt()
        for timer in (self._clock, self._renewal):
            if timer:
                timer.cancel()
        self._error = self._error or error
        self._news.set()

    def close(self) -> None:
        """It breaks its cycles, which would keep the prompts until a full collection."""
        self.stop()
        self._watch.cancel()
        self._error = self._renewal = None
        for ticket in self._tickets.values():
            ticket.void()
        self._trace.note_reply(self.route, self.choices, self.usage())

    def usage(self) -> Usage:
        one_for_each_prompt = self.choices[:: self.request.n]
        # The journal may lack the end of a choice that the client has.
        lengths = map(max, (len(choice.token_ids) for choice in self.choices), self.position.offsets)
        return Usage(
            prompt_tokens=sum(len(choice.prompt.token_ids) for choice in one_for_each_prompt),
            completion_tokens=sum(lengths),
            cached_tokens=sum(choice.cached_tokens or 0 for choice in one_for_each_prompt),
            reasoning_tokens=sum(choice.reasoning_tokens for choice in self.choices),
        )

    def progress(self) -> Progress:
        """A prompt has come as far as the foremost of its choices."""
        progress, n = Progress(), self.request.n
        for first in range(0, len(self.choices), n):
            length = len(self.choices[first].prompt.token_ids)
            counts = (
                self._reading.get(index, length if choice.token_ids or choice.finish_reason else 0)
                for index, choice in enumerate(self.choices[first : first + n], first)
            )
            progress.computed_tokens += min(max(counts), length)
            progress.prompt_tokens += length
        return progress

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> list[Delta]:
        self._reader_left_at = None
        while not self._deltas:
            if not self._tickets:
                raise StopAsyncIteration
            if self._error:
                if not isinstance(self._error, RequestError):
                    self._metrics.note_failure(self._error)
                raise self._error
            if self._paused:
                self.start()
            if self._progress_is_due and self._reports_progress:
                self._progress_is_due = False
                break
            self._news.clear()
            await self._news.wait()
        deltas, self._deltas, self._backlog = self._deltas, [], 0
        if self.journal:  # Before the client sees them, so that it never has a token that Redis lacks.
            self.journal.head.fingerprint = self._dispatcher.fingerprint or ""
            await self.journal.save()
            if not self._renewal:
                self._renewal = asyncio.create_task(self._or_stop(partial(self._renew, self.journal)))
        self._reader_left_at = time.monotonic()
        return deltas

    def _assign(self, revision: Revision) -> None:
        order, shared, tenant = self._order, revision.shared, self._order.visit.tenant
        self.revision, self._admission, self._metrics = revision, shared.admission, shared.metrics
        if order.workers:
            shared = replace(shared, planner=shared.planner.pinned_to(order.workers))
        deadline = None if order.timeout is None else order.arrival + order.timeout
        self._dispatcher = Dispatcher(
            self.id, tenant, order.session, deadline, shared, order.trace, self.choices
        )

    def _hand_over(self, heir: Revision, error: Exception) -> None:
        """The choices keep their tokens, and queue at the other revision as after any failure."""
        logger.warning("Request %s moves from %s to %s: %s", self.id, self.revision, heir.name, error)
        self._metrics.note_failover("revision_failed")
        self._trace.note_turn("failover", self.choices[0], {REASON: "revision_failed"})
        self._trace.note_model(heir.model.name, heir.name)
        self._halt()
        self._assign(heir)
        self.start()

    def _check_reader(self, patience: asyncio.Timeout) -> None:
        now = time.monotonic()
        left = (self._reader_left_at or now) + STALL_SECONDS - now
        if left > 0:
            self._watch = asyncio.get_running_loop().call_later(left, self._check_reader, patience)
        else:
            patience.reschedule(0)

    def _join(self, index: int) -> None:
        self._queued[index] = time.monotonic(), INVALID_SPAN
        self._admission.join(self._tickets[index])
        if index in self._queued:
            self._note_queued(index)

    def _note_queued(self, index: int) -> None:
        self._queued[index] = time.monotonic(), self._trace.start("queue", {CHOICE: index})

    def _run(self, index: int) -> None:
        since, span = self._queued.pop(index)
        self._metrics.queue_time.observe(time.monotonic() - since)
        self._trace.end(span)
        with inside(self._trace.root):  # The caller may be another request, which has just left its seat.
            self._tasks[index] = asyncio.create_task(self._or_stop(partial(self._complete, index)))

    async def _complete(self, index: int) -> None:
        choice = self.choices[index]
        try:
            async with self._scoring_once(index):
                await self._dispatcher.complete(choice, partial(self._report, choice))
        except NoVisionError:
            self._admission.leave(self._tickets[index])
            await self._dispatcher.await_vision()
            self._join(index)

    @contextlib.asynccontextmanager
    async def _scoring_once(self, index: int) -> AsyncIterator[None]:
        """Let one choice at a time ask workers for a prompt's log-probabilities, which all of them share.

        The others wait for its first delta. If it is cancelled before that, one of them takes over.
        """
        number = index // self.request.n
        while scored := self._scoring.get(number):
            await scored.wait()
        if self.choices[index].lacks_prompt_logprobs:
            self._scoring[number] = asyncio.Event()
        try:
            yield
        finally:
            self._end_scoring(index)

    def _end_scoring(self, index: int) -> None:
        if scored := self._scoring.pop(index // self.request.n, None):
            scored.set()

    def _yield(self, index: int) -> None:
        self._tasks.pop(index).cancel()
        self._metrics.preemptions.inc()
        self._trace.note_turn("preemption", self.choices[index])
        self._note_queued(index)

    def _halt(self) -> None:
        while self._tasks:
            self._tasks.popitem()[1].cancel()
        self._admission.leave(*self._tickets.values())
        while self._queued:
            self._trace.end(self._queued.popitem()[1][1])
        self._dispatcher.release()

    async def _or_stop(self, work: "partial[Coroutine[None, None, None]]") -> None:
        try:
            await work()
        except Exception as error:
            if heir := self._understudy(self.revision, error):
                self._hand_over(heir, error)
            else:
                self.stop(error)

    @staticmethod
    async def _renew(journal: Journal) -> None:
        while True:
            await asyncio.sleep(RENEW_SECONDS)
            await journal.save()

    @property
    def _reports_progress(self) -> bool:
        return bool(self._reading) or self._throttled

    def _wind_clock(self) -> None:
        self._clock = asyncio.get_running_loop().call_later(PROGRESS_SECONDS, self._tick)

    def _tick(self) -> None:
        self._clock, self._progress_is_due = None, self._reports_progress
        if self._progress_is_due:
            self._news.set()
            self._wind_clock()

    def _report(self, choice: Choice, update: SequenceUpdate, is_new: bool = True) -> None:
        if not update.token_ids and not update.finish_reason:
            self._reading[choice.sampling.choice] = update.computed_tokens
            if not self._clock and self._tasks:  # An update may still come just after `stop`.
                self._wind_clock()
        if not self.journal:
            if delta := choice.absorb(update):
                self._count(delta)
                self._deliver(delta)
                self._account(delta)
            return
        for part in self.position.split(choice, update):
            if not choice.finish_reason and (delta := choice.absorb(part)):
                self._count(delta)
                if unseen := self.position.unseen(delta):
                    self._deliver(unseen)
                if is_new:
                    self.journal.record(delta, choice.cached_tokens)
                    self._account(delta)

    def _count(self, delta: Delta) -> None:
        self.generated_tokens += len(delta.token_ids)
        if self._token_waiter and self.generated_tokens >= self._token_waiter[0]:
            self._token_waiter[1].set()

    def _deliver(self, delta: Delta) -> None:
        self._end_scoring(delta.index)
        self._reading.pop(delta.index, None)
        self._deltas.append(delta)
        self._backlog += len(delta.token_ids)
        self._news.set()
        if delta.finish_reason:
            self._admission.leave(self._tickets.pop(delta.index))

    def _account(self, delta: Delta) -> None:
        metrics, now = self._metrics, time.monotonic()
        (metrics.token_gap if delta.offset else metrics.first_token).observe(
            now - self._last_delta_at[delta.index]
        )
        self._last_delta_at[delta.index] = now
        if delta.index == delta.offset == 0:
            self._first_token_at = now
        if not self._has_first_chunk and self._trace.root.is_recording():
            self._has_first_chunk = True
            self._trace.root.set_attribute(FIRST_CHUNK, now - self._arrival)
        metrics.generated_tokens.inc(len(delta.token_ids))
        if delta.finish_reason:
            metrics.latency.observe(now - self._arrival)
            metrics.finished.labels(delta.finish_reason).inc()
        if self._backlog > BACKLOG_TOKENS and self._tasks:
            self._paused = True
            self._halt()
