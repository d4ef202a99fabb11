"""Defines `Generation`, the output stream between a request's choices and the API that answers the client."""

import asyncio
import time
from collections.abc import Callable, Sequence
from typing import Self

from daybreak.v1.inference_pb2 import Progress
from daybreak.v1.sequence_pb2 import SequenceUpdate
from daybreak_core.errors import RequestError
from gateway.context import REVISION_HEADER, ROUTE_HEADER, RequestContext
from gateway.errors import UnavailableError
from gateway.observability.latencies import RequestLatencies
from gateway.requests.request import GenerationRequest
from gateway.revisions.revision import Revision
from gateway.streaming.flow_control import PauseGate
from gateway.streaming.journal import RENEW_SECONDS, Journal
from gateway.streaming.output_processor import Choice, Delta, TokenUsage
from gateway.streaming.progress import PrefillProgress

PROGRESS_SECONDS = 1.0
# When this many tokens are unread, the request is paused and its slots go to others until the client reads.
BACKLOG_TOKENS = 4096
# A request whose client reads nothing for this long is ended, however little output is left.
STALL_SECONDS = 600.0
# A journal is replayed this many entries at a time, so that other requests get the event loop in between.
REPLAY_SLICE = 256


class Generation:
    """Implements a request's output stream: an async iterator over lists of deltas, which the API reads.

    The workers' output for each choice (one of the request's `n` outputs) is passed to `add` and `add_token`.
    Each iteration returns all the deltas since the last one, so a slow reader costs fewer, larger writes.
    During a long prefill, or while the request is throttled, an iteration returns an empty list every second,
    so that the API can report progress and keep the connection alive.

    Waking the reader's task costs more than making a token's event. So a reader may take most deltas in a
    callback instead: see `offer_deltas_to`.
    """

    # A step visits hundreds of streams, and is bound by cache misses. Slots save one for each object.
    __slots__ = (
        "_context", "_error", "_is_stalled", "_last_read_at", "_loop", "_num_unread_tokens", "_progress",
        "_progress_due_at", "_stall_timer", "_take_deltas", "_token_waiter", "_unfinished", "_unread",
        "_waiting_reader", "choices", "created", "id", "journal", "latencies", "num_generated_tokens",
        "pause", "position", "request", "revision", "seed",
    )  # fmt: skip

    def __init__(
        self,
        context: RequestContext,
        request: GenerationRequest,
        choices: Sequence[Choice],
        revision: Revision,
    ) -> None:
        self.id, self.created, self.journal = context.id, context.created, context.journal
        self.request, self.choices = request, choices
        self.revision = revision  # It changes if the request falls back to the stable revision.
        self.seed = choices[0].sampling.seed
        # How much of each choice the client had received before this connection.
        self.position = context.position.checked_against(choices)
        self.pause = PauseGate()
        self.latencies = RequestLatencies(context.arrival, len(choices), context.trace)
        self.num_generated_tokens = 0  # Of all choices, including the tokens that a journal replays.
        self._context = context
        self._progress: PrefillProgress | None = None  # Set while workers report on a choice's prefill.
        self._progress_due_at: float | None = None
        self._unfinished = set(range(len(choices))) - self.position.finished
        self._unread: list[Delta] = []
        self._num_unread_tokens = 0
        self._error: Exception | None = None
        self._loop = asyncio.get_running_loop()
        self._waiting_reader: asyncio.Future[None] | None = None  # Set only while the reader sleeps.
        self._take_deltas: Callable[[list[Delta]], bool] | None = None
        self._stall_timer: asyncio.TimerHandle | None = None
        self._last_read_at: float | None = None  # None while the reader is waiting for output.
        self._is_stalled = False
        self._token_waiter: tuple[int, asyncio.Event] | None = None
        context.trace.record_prepared(self.id, request, choices, self.usage())
        if context.is_resumed:
            revision.metrics.resumptions.inc()

    # The reader's side.

    @property
    def finished(self) -> bool:
        """Whether every choice has ended and its last delta has been read."""
        return not self._unfinished and not self._unread

    @property
    def route(self) -> str:
        """How the prompt was computed: "split" (on a prefill worker) or "local" (on the decode worker).

        This describes the request's first attempt, or its first since a fallback to another revision. The
        value is known from the first iteration on. It is "none" for a resumed stream that needed no worker,
        because its whole reply was already saved.
        """
        return self._context.route or "none"

    @property
    def headers(self) -> dict[str, str]:
        """The response headers that name the request's route and revision."""
        return {ROUTE_HEADER: self.route, REVISION_HEADER: self.revision.name}

    def usage(self) -> TokenUsage:
        """Return the request's token counts so far.

        Prompt and cached tokens count once for each prompt, whatever `n` is. Completion tokens are summed
        over all choices, and include those from a resumed stream's earlier connections.
        """
        prompt = completion = cached = reasoning = 0
        for choice in self.choices:
            # The client of a resumed stream may have more of a choice than the journal does.
            completion += max(len(choice.token_ids), self.position.offsets[choice.index])
            reasoning += choice.reasoning_tokens
            if choice.index % self.request.n == 0:
                prompt += len(choice.prompt.token_ids)
                cached += choice.cached_tokens or 0
        return TokenUsage(prompt, completion, cached, reasoning)

    def progress(self) -> Progress:
        """Return how many of the prompts' tokens the workers have computed."""
        return (self._progress or PrefillProgress(self.choices, self.request.n)).report()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> list[Delta]:
        """Wait for new deltas and return them all, or return [] when a progress report is due.

        A resumable stream is saved to Redis before the deltas are returned. A request that was paused for its
        unread output goes on once the reader has caught up. If the request has failed, its error is raised
        once all earlier deltas have been returned.
        """
        self.check_not_stalled()
        self._last_read_at = None
        while not self._unread:
            if not self._unfinished:
                raise StopAsyncIteration
            if self._error:
                if not isinstance(self._error, RequestError):
                    self.revision.metrics.record_failure(self._error)
                raise self._error
            if "backlog" in self.pause.reasons:
                self.pause.remove("backlog")
            if not (self._progress or "quota" in self.pause.reasons):
                self._progress_due_at = None
                await self._wait()
            elif await self._wait_until_progress_is_due():
                break
        deltas, self._unread, self._num_unread_tokens = self._unread, [], 0
        if self.journal:  # Save first, so that the client never has a token that Redis lacks.
            self.journal.head.fingerprint = self._context.fingerprint or ""
            await self.journal.save()
        self._last_read_at = time.monotonic()
        return deltas

    def offer_deltas_to(self, take: Callable[[list[Delta]], bool]) -> None:
        """Offer new deltas to the function `take` whenever the reader is waiting, instead of waking it.

        `take` must not block. It returns whether it has taken the deltas, and if not, the reader gets them.
        An exception from it fails the request. It is called as soon as the code that added the deltas yields
        to the event loop, so it gets all that one message from a worker has for this request.

        It is never offered a choice's first or last delta, nor those of a resumable stream, which must be
        saved first.
        """
        if not self.journal and "ended" not in self.pause.reasons:
            self._take_deltas = take

    async def read_all(self) -> list[Delta]:
        """Wait for the end of the output, and return all its deltas."""
        deltas: list[Delta] = []

        def take(new: list[Delta]) -> bool:
            deltas.extend(new)
            return True

        self.offer_deltas_to(take)
        async for batch in self:
            take(batch)
        return deltas

    def check_not_stalled(self) -> None:
        """Raise UnavailableError if the request was ended because its client stopped reading."""
        if self._is_stalled:
            raise _stall_error()

    async def _wait(self) -> None:
        """Sleep until `_wake_reader` is called."""
        self._waiting_reader = self._loop.create_future()
        try:
            await self._waiting_reader
        finally:
            self._waiting_reader = None

    def _wake_reader(self) -> None:
        if waiting := self._waiting_reader:
            self._waiting_reader = None
            if not waiting.cancelled():
                waiting.set_result(None)

    def _offer_unread(self) -> None:
        """Offer the unread deltas to the reader's callback if it still waits, and wake it if that fails."""
        if self._waiting_reader and self._unread:
            try:
                if self._take_deltas and self._take_deltas(self._unread):
                    self._unread, self._num_unread_tokens = [], 0
                    return
            except Exception as error:
                self._unread = []  # Some may have been sent.
                self.fail(error)
            self._wake_reader()

    async def _wait_until_progress_is_due(self) -> bool:
        """Wait until the next progress report is due and return True, or return False if woken earlier."""
        self._progress_due_at = self._progress_due_at or time.monotonic() + PROGRESS_SECONDS
        try:
            async with asyncio.timeout(self._progress_due_at - time.monotonic()):
                await self._wait()
        except TimeoutError:
            self._progress_due_at = None
            return True
        return False

    # The choices' side.

    def is_unfinished(self, choice: Choice) -> bool:
        """Return whether the choice still has tokens or a finish reason to be generated."""
        return choice.index in self._unfinished

    def add_token(self, choice: Choice, token_id: int) -> None:
        """Append the next token to a choice that already has one, and pass its text on to the client.

        This is `add` for an update with one token and nothing else. The caller must know that the token comes
        right after the choice's last one, since no offset is checked. Neither method blocks.

        A stop string or a complete tool call may end the choice here. The caller learns that from
        `choice.finish_reason`, and then stops the workers. Later tokens are ignored. A pause needs no check:
        it raises PausedError in the task that is inside `pause.while_unpaused()`, and tokens that arrive
        before that task has run are kept.
        """
        if not choice.finish_reason:
            delta = choice.absorb_token(token_id)
            self._pass_on(delta)
            self._record(choice, delta)

    def add(self, choice: Choice, update: SequenceUpdate) -> None:
        """Apply a worker's update to a choice, and buffer the resulting delta for the reader.

        An update with no tokens and no finish reason advances the prefill progress instead. The delta is also
        recorded in the latency metrics, and in the journal of a resumable stream. If more than BACKLOG_TOKENS
        are unread, the request is paused.
        """
        if not (update.token_ids or update.finish_reason or choice.finish_reason):
            if not self._progress:
                self._progress = PrefillProgress(self.choices, self.request.n)
                self._wake_reader()  # It starts to time its progress reports.
            self._progress.num_computed_tokens[choice.index] = update.num_computed_tokens
        for part in self.position.split(choice, update) if self.journal else (update,):
            if delta := self._absorb(choice, part):
                self._record(choice, delta)

    async def replay_journal(self) -> None:
        """Restore a resumed stream's choices from the tokens saved in Redis, as if workers had sent them."""
        for number, entry in enumerate(self.journal.entries() if self.journal else (), 1):
            choice = self.choices[entry.index]
            for part in self.position.split(choice, entry.update):
                self._absorb(choice, part)
            if number % REPLAY_SLICE == 0:
                await asyncio.sleep(0)

    def _absorb(self, choice: Choice, update: SequenceUpdate) -> Delta | None:
        """Apply an update to a choice, and return the resulting delta, or None if there is nothing new.

        The delta is also buffered for the reader, unless the client received it on an earlier connection.
        """
        if choice.finish_reason or not (delta := choice.absorb(update)):
            return None
        self._pass_on(delta)
        return delta

    def _pass_on(self, delta: Delta) -> None:
        """Count a delta's tokens, and give the reader the part of it that the client lacks."""
        self.num_generated_tokens += len(delta.token_ids)
        if self._token_waiter and self.num_generated_tokens >= self._token_waiter[0]:
            self._token_waiter[1].set()
        if (unseen := self.position.unseen(delta) if self.journal else delta) is None:
            return
        self._unread.append(unseen)
        self._num_unread_tokens += len(unseen.token_ids)
        if self._take_deltas and delta.offset and not (delta.finish_reason or self._progress):
            if len(self._unread) == 1:
                self._loop.call_soon(self._offer_unread)
            return
        if self._progress:
            self._progress.num_computed_tokens.pop(delta.index, None)
            if not self._progress.num_computed_tokens:
                self._progress = None
        if delta.finish_reason:
            self._unfinished.remove(delta.index)
        self._wake_reader()

    def _record(self, choice: Choice, delta: Delta) -> None:
        """Add a worker's new output to the journal and the metrics, and pause the request for a backlog."""
        if self.journal:
            self.journal.record(delta, choice.cached_tokens)
        self.latencies.record(delta, self.revision.metrics)
        if self._num_unread_tokens > BACKLOG_TOKENS:
            self.pause.add("backlog")
            self._wake_reader()  # Only the reader ends this pause.

    # Throttling, failure and the end.

    async def wait_for_tokens(self, count: int) -> None:
        """Wait until the choices have `count` tokens in all. Only one task may wait at a time."""
        if self.num_generated_tokens < count:
            self._token_waiter = count, asyncio.Event()
            await self._token_waiter[1].wait()

    def throttle(self) -> None:
        """Pause the choices, until `unthrottle`, because the tenant's token quota is overdrawn."""
        self.pause.add("quota")
        self._wake_reader()  # It starts to keep the connection alive.

    def unthrottle(self) -> None:
        self.pause.remove("quota")

    def fail(self, error: Exception) -> None:
        """Stop generating for good. The reader gets the buffered deltas, and then `error` is raised to it.

        If every choice has already finished, the reader sees a normal end instead. Does nothing after an
        earlier `fail` or `close`.
        """
        if "ended" not in self.pause.reasons:
            self.pause.add("ended")
            self._error = error
            self._wake_reader()

    async def keep_journal_alive(self, journal: Journal) -> None:
        """Periodically save a resumable stream's record in Redis, so that it does not expire during a lull.

        Runs until cancelled, but saves nothing before the reader's first save or after a failure. If another
        connection has resumed the stream, this fails the stream and returns.
        """
        try:
            while True:
                await asyncio.sleep(RENEW_SECONDS)
                if journal.has_been_saved and not self._error:
                    await journal.save()
        except UnavailableError as error:
            self.fail(error)

    def end_if_unread(self) -> None:
        """Close the request's context once the reader has stayed away for STALL_SECONDS. Returns at once.

        The time counts from the last iteration that returned, and not while the reader is waiting for output.
        A later read raises UnavailableError.
        """
        seconds = STALL_SECONDS - (time.monotonic() - self._last_read_at if self._last_read_at else 0)
        if seconds > 0:
            self._stall_timer = self._loop.call_later(seconds, self.end_if_unread)
        else:
            self._is_stalled = True
            self._context.close(_stall_error())

    def close(self) -> None:
        """Mark the request as ended, and record its route and token counts in its trace."""
        self.pause.add("ended")
        self._error = self._take_deltas = None  # Either would keep the request in memory.
        if self._stall_timer:
            self._stall_timer.cancel()
        self._context.trace.record_reply(self.route, self.choices, self.usage())


def _stall_error() -> UnavailableError:
    return UnavailableError("The stream was left unread for too long.", "slow_reader")
