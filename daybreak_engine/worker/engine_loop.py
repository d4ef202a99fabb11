"""Keeps an engine stepping on its thread, and brings what it produces to the event loop."""

import asyncio
import logging
import time
from collections.abc import Callable
from functools import partial

from opentelemetry.trace import Span, get_current_span

from daybreak.v1 import sequence_pb2
from daybreak_core.errors import RequestError
from daybreak_core.sampling_params import SamplingParams
from daybreak_core.settings import Settings
from daybreak_core.telemetry.metrics import no_durations, observe
from daybreak_engine.engine import Engine
from daybreak_engine.scheduler.kv_cache_manager import CacheListener
from daybreak_engine.scheduler.request import Image, Request, Sequence, Stage, Update
from daybreak_engine.scheduler.step import Runner
from daybreak_engine.worker.model_thread import ModelThread
from daybreak_engine.worker.prefill_rate import Meter
from kvstore.frame import Kind

logger = logging.getLogger(__name__)

# After this many failed steps in a row, a self-test tells whether the requests or the device are at fault.
FAILED_STEPS_BEFORE_SELF_TEST = 3


class Job:
    """The event loop's side of one sequence. It may read the sequence, but never changes it."""

    def __init__(
        self, sequence: Sequence, message: sequence_pb2.Sequence, span: Span, turn_away: Callable[[], None]
    ) -> None:
        self.sequence = sequence
        self.message = message
        self.span, self.caller = span, get_current_span()  # The worker's own, and the gateway's.
        self.queued_at: float | None = time.monotonic()  # None once it has had its pages.
        self.turn_away = turn_away  # Ends its call, so that the gateway takes it elsewhere.
        self.heir = ""  # In a drain, the worker that has fetched its blocks.
        self.updates: list[Update] = []  # Not yet sent.
        self.missing_images: list[Image] = []
        self._waiters: list[asyncio.Future[None]] = []

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            self._waiters.append(asyncio.get_running_loop().create_future())
            await self._waiters[-1]

    def notify(self) -> None:
        waiters, self._waiters = self._waiters, []
        for waiter in waiters:
            if not waiter.done():
                waiter.set_result(None)


class Driver:
    """A step is a command that queues itself again, so other commands run between steps."""

    def __init__(
        self,
        thread: ModelThread,
        runner: Runner,
        settings: Settings,
        max_model_len: int,
        publish: CacheListener,
    ) -> None:
        self.engine = Engine(
            runner,
            max_model_len=max_model_len,
            max_num_seqs=settings.max_num_seqs,
            max_num_batched_tokens=settings.max_num_batched_tokens,
            speculation=settings.speculative_config,
            on_admit=lambda sequence: thread.tell(self._admitted, sequence, sequence.missing_images()),
            on_cache_change=lambda *change: self._changes.append(change),
        )
        self.jobs: dict[Sequence, Job] = {}
        # From a step's seconds and the stages of all jobs, to how long the next step waits.
        self.pacing: Callable[[float, list[Stage]], float] | None = None
        self.queue_time = no_durations()
        self._loop = asyncio.get_running_loop()
        self._thread = thread
        self._publish = publish
        self._preemptions_seen = 0
        self._meter = Meter()
        # These belong to the engine's thread.
        self._failed_steps = 0
        self._changes: list[tuple[Kind, bytes, bool]] = []
        self._step_queued = False

    def open(self, job: Job) -> None:
        self.jobs[job.sequence] = job

    def close(self, job: Job) -> None:
        del self.jobs[job.sequence]
        self.submit(partial(self.engine.abort, job.sequence))

    def load(self) -> sequence_pb2.Load:
        computing = (
            s for s in self.jobs if s.stage is Stage.RUNNING or (s.stage is Stage.WAITING and not s.load)
        )
        return sequence_pb2.Load(
            prompt_tokens_a_second=self._meter.prompt_tokens_a_second,
            queued_tokens=sum(max(s.length - 1 - s.computed, 0) for s in computing),
        )

    def submit(self, command: Callable[[], object]) -> None:
        """Change the engine between two steps."""

        def run() -> None:
            command()
            self._queue_step()

        self._thread.post(run)

    async def flush(self) -> None:
        """Wait until the submitted commands have run."""
        await self._thread.call(lambda: None)

    def _queue_step(self) -> None:
        # A load ends with a step, which publishes all its blocks at once.
        has_news = self._changes and not self.engine.scheduler.loading
        if not self._step_queued and (has_news or self.engine.has_work):
            self._step_queued = True
            self._thread.post(self._step)

    def _step(self) -> None:
        self._step_queued = False
        start, prefilled = time.monotonic(), self.engine.prefilled_tokens
        updates = self.engine.step()
        self._meter.note_step(self.engine.prefilled_tokens - prefilled, time.monotonic() - start)
        changes, self._changes = self._changes, []
        if updates or changes:
            self._thread.tell(self._deliver, updates, changes)
        if updates:
            self._check_health(updates[-1])
        # `list` copies the event loop's dictionary without letting go of the GIL.
        stages = [sequence.stage for sequence in list(self.jobs)]
        if self.pacing and (pause := self.pacing(time.monotonic() - start, stages)):
            self._step_queued = True
            self._thread.tell(self._loop.call_later, pause, self._thread.post, self._step)
        self._queue_step()

    def _check_health(self, last: Update) -> None:
        """End the worker if steps keep failing, and a harmless prompt then fails in a step of its own."""
        if not last.error or isinstance(last.error, RequestError):
            self._failed_steps = 0
            return
        if last.sequence is self.engine.isolated:
            logger.error("The model fails even on a one-token prompt, so this worker exits.")
            self._thread.fail(last.error)
            return
        logger.error("A step failed, and with it the requests in its batch.", exc_info=last.error)
        self._failed_steps += 1
        is_testing = self.engine.isolated is not None and self.engine.isolated.stage is not Stage.DONE
        if self._failed_steps >= FAILED_STEPS_BEFORE_SELF_TEST and not is_testing:
            self.engine.isolated = self.engine.prepare(Request([0], SamplingParams(max_tokens=2)))
            self.engine.add(self.engine.isolated)

    def _admitted(self, sequence: Sequence, missing_images: list[Image]) -> None:
        if job := self.jobs.get(sequence):
            job.span.add_event("scheduled")
            if job.queued_at is not None:
                observe(self.queue_time, time.monotonic() - job.queued_at)
            job.missing_images, job.queued_at = missing_images, None
            job.notify()
        if self._preemptions_seen != (preemptions := self.engine.scheduler.preemptions):
            self._preemptions_seen = preemptions
            for job in self.jobs.values():  # One of them may be in the middle of a hand-over.
                job.notify()

    def _deliver(self, updates: list[Update], changes: list[tuple[Kind, bytes, bool]]) -> None:
        for update in updates:
            if job := self.jobs.get(update.sequence):
                job.updates.append(update)
                job.notify()
        for change in changes:
            self._publish(*change)
