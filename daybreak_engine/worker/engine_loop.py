"""Drives the engine's step loop on the engine thread, and connects it to the asyncio event loop.

The event loop (the main thread) serves gRPC, and has one coroutine and one `RequestHandle` for each request.
The engine thread, a `ModelThread`, runs commands from a queue, and is the only thread that changes the
engine. They share no lock:

- `EngineLoop.submit` queues a command for the engine thread, such as adding or aborting a request, or
  committing the blocks that have arrived for it.
- A step is a command too, which queues itself again while there is work. Other commands therefore run between
  steps, and an idle engine sleeps.
- After each step, one callback on the event loop passes the outputs to their handles' listeners, which put
  them in the message for their gateway, and publishes the prefix cache's changes to the Redis index of cached
  blocks. No coroutine wakes for a plain token.
"""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable
from functools import partial

from opentelemetry.trace import Span, get_current_span

from daybreak.v1 import sequence_pb2
from daybreak.v1.worker_stream_pb2 import PrefillLoad
from daybreak_core.errors import RequestError
from daybreak_core.sampling_params import SamplingParams
from daybreak_core.settings import Settings
from daybreak_core.telemetry.metrics import duration_histogram
from daybreak_engine.engine import EngineCore
from daybreak_engine.scheduler.kv_cache_manager import CacheListener
from daybreak_engine.scheduler.request import (
    EngineCoreOutput,
    EngineCoreRequest,
    ImageInput,
    Request,
    RequestStatus,
    StepOutput,
)
from daybreak_engine.scheduler.step import Runner
from daybreak_engine.worker.model_thread import ModelThread
from daybreak_engine.worker.prefill_rate import PrefillRateMeter
from kvstore.frame import FrameKind
from kvstore.keys import BLOCK_TOKENS

logger = logging.getLogger(__name__)

# After this many failed steps in a row, a self-test tells whether the requests or the device are at fault.
FAILED_STEPS_BEFORE_SELF_TEST = 3


class RequestHandle:
    """Represents one request on the event loop, where the engine's outputs for it arrive.

    Code on the event loop may read `request`, but changes it only through `EngineLoop.submit`.
    """

    def __init__(
        self, request: Request, message: sequence_pb2.Sequence, span: Span, reject: Callable[[], None]
    ) -> None:
        self.request = request
        self.message = message
        # The worker's span for the request, and the gateway's.
        self.span, self.caller = span, get_current_span()
        self.queued_at: float | None = time.monotonic()  # None once the scheduler has admitted the request.
        self.reject = reject  # Ends the request, so that the gateway retries it elsewhere.
        self.migration_target = ""  # In a drain, the id of the worker that has prefetched its blocks.
        self.missing_images: list[ImageInput] = []
        self.on_change: Callable[[], None] = lambda: None  # Called by each `notify`.
        self._waiters: dict[asyncio.Future[None], Callable[[], object]] = {}  # With their conditions.
        self._early: list[int | EngineCoreOutput] = []  # The outputs that came before `listen` was called.
        self.on_token: Callable[[int], None] = self._early.append
        self.on_output: Callable[[EngineCoreOutput], None] = self._early.append

    def listen(self, on_token: Callable[[int], None], on_output: Callable[[EngineCoreOutput], None]) -> None:
        """Pass the request's outputs to two functions, in order, beginning with any that have come already.

        `on_token` gets the plain tokens, which are those in the columns of a `StepOutput`, and `on_output`
        gets all else. They are called in the step's one callback, so they must neither block nor raise.
        """
        self.on_token, self.on_output = on_token, on_output
        for output in self._early:
            if isinstance(output, int):
                on_token(output)
            else:
                on_output(output)
        self._early.clear()

    def stop_listening(self) -> None:
        """Drop the functions that `listen` was given, which may refer back to this handle."""
        self.on_token = self.on_output = self._early.append

    async def until(self, condition: Callable[[], object]) -> None:
        """Wait until `condition()` is true. It is checked again after each `notify`.

        `EngineLoop` notifies when the request is admitted, when any request is preempted, and after each of
        the request's outputs other than a plain token. `condition` must not block or raise.
        """
        while not condition():
            waiter = asyncio.get_running_loop().create_future()
            self._waiters[waiter] = condition
            try:
                await waiter
            finally:
                del self._waiters[waiter]

    def notify(self) -> None:
        """Wake each coroutine that waits in `until` and whose condition is now true."""
        self.on_change()
        for waiter, condition in self._waiters.items():
            if not waiter.done() and condition():
                waiter.set_result(None)


class EngineLoop:
    """Owns an engine, keeps it stepping on its thread, and delivers its outputs to the request handles.

    Call its public methods from the event loop. `publish(kind, key, present)` is called on the event loop
    after each step, once for each KV block or recurrent state checkpoint that has entered or left the prefix
    cache since the previous step. `on_progress(request)` is called there as a request's output grows, about
    once for each block or more often.
    """

    def __init__(
        self,
        thread: ModelThread,
        runner: Runner,
        settings: Settings,
        max_model_len: int,
        publish: CacheListener,
        on_progress: Callable[[Request], None],
    ) -> None:
        self.engine = EngineCore(
            runner,
            max_model_len=max_model_len,
            max_num_seqs=settings.batch_limits.max_num_seqs,
            max_num_batched_tokens=settings.batch_limits.max_num_batched_tokens,
            speculation=settings.speculative_config,
            async_scheduling=settings.async_scheduling,
            on_admit=self._report_admission,
            on_cache_change=lambda *change: self._changes.append(change),
        )
        self.handles: dict[Request, RequestHandle] = {}
        # Given the last step's seconds and the statuses of all requests, returns the seconds to pause before
        # the next step.
        self.pacing: Callable[[float, list[RequestStatus]], float] | None = None
        self.queue_time = duration_histogram()
        self._loop = asyncio.get_running_loop()
        self._thread = thread
        self._publish, self._on_progress = publish, on_progress
        self._num_deliveries = 0
        # The requests that may have prompt tokens to compute, so that `load` need not look at the others.
        self._prefilling: set[Request] = set()
        # The engine thread appends (request, time, the images that it lacks), and the event loop takes them.
        self._admissions: deque[tuple[Request, float, list[ImageInput]]] = deque()
        self._is_waking = False  # Whether a call of `_wake_admitted` is on its way to the event loop.
        self._preemptions_seen = 0
        self._meter = PrefillRateMeter()
        # Only the engine thread uses these.
        self._failed_steps = 0
        self._step_seconds = 0.0
        self._changes: list[tuple[FrameKind, bytes, bool]] = []
        self._step_queued = False

    def open(self, handle: RequestHandle) -> None:
        """Register a handle to receive its request's outputs. This does not add the request to the engine."""
        self.handles[handle.request] = handle
        self._prefilling.add(handle.request)

    def close(self, handle: RequestHandle) -> None:
        """Unregister a handle, and abort its request if that has not finished."""
        request = handle.request
        del self.handles[request]
        self._prefilling.discard(request)
        handle.stop_listening()
        if request.status is not RequestStatus.FINISHED:
            self.submit(partial(self.engine.abort, request))

    def load(self) -> PrefillLoad:
        """Return the prefill speed and queued prompt tokens, from which gateways estimate the TTFT.

        A speed of 0 means that there is no recent measurement. Requests that are loading their KV from
        elsewhere, or are queued to do so, are not counted.
        """
        self._notice_preemptions()
        queued_tokens = 0
        for request in list(self._prefilling):
            status, remaining = request.status, request.num_tokens - 1 - request.num_computed_tokens
            if status is RequestStatus.RUNNING and remaining <= 0:
                self._prefilling.remove(request)
            elif status is RequestStatus.RUNNING or (
                status is RequestStatus.WAITING and not request.loads_kv
            ):
                queued_tokens += max(remaining, 0)
        return PrefillLoad(
            prompt_tokens_per_second=self._meter.tokens_per_second, queued_tokens=queued_tokens
        )

    def submit(self, command: Callable[[], object]) -> None:
        """Queue a command that changes the engine. It runs on the engine thread, between two steps.

        This does not wait for the command. A step follows if the engine then has work. If the command raises,
        the worker exits.
        """

        def run() -> None:
            command()
            self._queue_step()

        self._thread.post(run)

    async def flush(self) -> None:
        """Wait until the engine thread has run every command that was submitted so far."""
        await self._thread.call(lambda: None)

    def _queue_step(self) -> None:
        """Queue a step if one is needed and none is queued. Runs on the engine thread."""
        # Only a step publishes changes to the prefix cache. While a request is loading KV, no step is queued
        # just for that, so that the load's changes go out together.
        has_update = self._changes and not self.engine.scheduler.loading
        if not self._step_queued and (has_update or self.engine.has_work):
            self._step_queued = True
            self._thread.post(self._step)

    def _step(self) -> None:
        """Run one step on the engine thread, send its outputs to the event loop, and queue the next."""
        self._step_queued = False
        start, prefilled = time.monotonic(), self.engine.prefilled_tokens
        output = self.engine.step()
        # A call that only starts a step has no output. Its time belongs to the call that finishes the step.
        self._step_seconds += time.monotonic() - start
        if output:
            self._meter.record_step(self.engine.prefilled_tokens - prefilled, self._step_seconds)
        if output or not self.engine.has_work:
            self._step_seconds = 0
        changes, self._changes = self._changes, []
        if output or changes:
            self._thread.call_on_loop(self._deliver, output, changes)
        if output:
            self._check_health(output)
        if self.pacing and (pause := self.pacing(time.monotonic() - start, self._statuses())):
            self._step_queued = True
            self._thread.call_on_loop(self._loop.call_later, pause, self._thread.post, self._step)
        self._queue_step()

    def _statuses(self) -> list[RequestStatus]:
        # The event loop may change this dictionary, but `list` copies it without releasing the GIL.
        return [request.status for request in list(self.handles)]

    def _check_health(self, step: StepOutput) -> None:
        """Count consecutive failed steps, and end the worker if the model itself appears to be broken.

        A RequestError is the request's fault, and does not count as a failed step. After several failed steps
        in a row, a one-token prompt runs in a batch of its own, as a self-test. If that fails too, the worker
        exits.
        """
        failures = (each for each in step.others if each.error and not isinstance(each.error, RequestError))
        failure = next(failures, None)
        if failure is None or failure.error is None:
            self._failed_steps = 0
            return
        if failure.request is self.engine.isolated:
            logger.error("The model fails even on a one-token prompt, so this worker exits.")
            self._thread.fail(failure.error)
            return
        logger.error("A step failed, and with it the requests in its batch.", exc_info=failure.error)
        self._failed_steps += 1
        is_testing = (
            self.engine.isolated is not None and self.engine.isolated.status is not RequestStatus.FINISHED
        )
        if self._failed_steps >= FAILED_STEPS_BEFORE_SELF_TEST and not is_testing:
            self.engine.isolated = self.engine.prepare(EngineCoreRequest([0], SamplingParams(max_tokens=2)))
            self.engine.add(self.engine.isolated)

    def _report_admission(self, request: Request) -> None:
        """Tell the event loop that the scheduler has admitted a request. Runs on the engine thread.

        The loop is woken only if it has to load or send the request's KV, or fetch an image. Otherwise it
        learns of the admission with the step's outputs, and does not take the GIL in the middle of the step.
        """
        images = request.missing_images()
        self._admissions.append((request, time.monotonic(), images))
        is_awaited = images or request.hold_for_transfer or request.status is RequestStatus.LOADING_KV
        if is_awaited and not self._is_waking:
            self._is_waking = True
            self._thread.call_on_loop(self._wake_admitted)

    def _wake_admitted(self) -> None:
        """Wake the coroutines of the requests that have been admitted, and record their queue times."""
        self._is_waking = False
        while self._admissions:
            request, admitted_at, missing_images = self._admissions.popleft()
            if handle := self.handles.get(request):
                if handle.span.is_recording():
                    nanoseconds_ago = int(1e9 * (time.monotonic() - admitted_at))
                    handle.span.add_event("scheduled", timestamp=time.time_ns() - nanoseconds_ago)
                if handle.queued_at is not None:
                    self.queue_time.observe(max(admitted_at - handle.queued_at, 0))
                handle.missing_images, handle.queued_at = missing_images, None
                handle.notify()
        self._notice_preemptions()

    def _notice_preemptions(self) -> None:
        """Wake all requests' coroutines if any request has been preempted since the last call.

        A preempted request may be in the middle of a KV transfer, and has its tokens to compute again.
        """
        if self._preemptions_seen != (preemptions := self.engine.scheduler.preemptions):
            self._preemptions_seen = preemptions
            self._prefilling.update(self.handles)
            for handle in self.handles.values():
                handle.notify()

    def _deliver(self, step: StepOutput, changes: list[tuple[FrameKind, bytes, bool]]) -> None:
        """Pass a step's outputs to the requests' handles, and publish the step's changes to the prefix cache.

        Runs on the event loop. Each change is (kind, block hash, whether the entry is now cached).
        """
        self._wake_admitted()
        find_handle = self.handles.get
        for request, token_id in zip(step.requests, step.token_ids, strict=True):
            if handle := find_handle(request):
                handle.on_token(token_id)
        for output in step.others:
            if handle := find_handle(output.request):
                handle.on_output(output)
                handle.notify()
                if output.token_ids:
                    self._on_progress(output.request)
        self._num_deliveries += bool(step.requests)
        if self._num_deliveries % BLOCK_TOKENS == 0:
            for request in step.requests:
                self._on_progress(request)
        for change in changes:
            self._publish(*change)
