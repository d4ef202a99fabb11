"""Getting one request's choices computed: the calls to workers, and new attempts when they fail."""

import asyncio
import contextlib
import logging
import secrets
from collections.abc import Callable
from collections.abc import Sequence as Values
from dataclasses import dataclass, replace
from functools import partial

from opentelemetry.trace import get_current_span

from daybreak.v1.decode_pb2 import DecodeRequest
from daybreak.v1.decode_pb2_grpc import DecodeStub
from daybreak.v1.prefill_pb2 import PrefillRequest
from daybreak.v1.prefill_pb2_grpc import PrefillStub
from daybreak.v1.sequence_pb2 import Load, Sequence, SequenceUpdate
from daybreak_core.mesh.membership import Member
from daybreak_core.mesh.zones import reaches
from daybreak_core.settings import Route
from daybreak_core.tasks import closing_responses, discard
from daybreak_core.telemetry.tracing import inside
from gateway.admission.queue import Admission
from gateway.admission.tenants import Tenant
from gateway.errors import DeadlineError, ServingError, UnavailableError, WorkerError
from gateway.observability.metrics import RevisionMetrics
from gateway.observability.spans import ATTEMPT, REASON, ROUTE, WORKER, RequestTrace, place_of
from gateway.routing.attempts import (
    AttemptError,
    Call,
    EmbeddingsLostError,
    StepError,
    blaming,
    without_addresses,
)
from gateway.routing.costs import Plan, Task
from gateway.routing.images import ImageHolds
from gateway.routing.planner import Planner
from gateway.routing.quarantine import Quarantine
from gateway.routing.retry_state import Attempt, RetryState
from gateway.routing.router import Router
from gateway.routing.shared_inputs import SharedInputs
from gateway.streaming.output_processor import Choice
from kvstore.keys import BLOCK_TOKENS
from kvstore.lookup import Prefixes

logger = logging.getLogger(__name__)

# Sending a million tokens takes tens of milliseconds, so long choices start one by one.
LONG_PROMPT_TOKENS, TURN_SECONDS = 32_768, 0.005
# Workers get this much longer than the request, so that its end is never taken for theirs.
DEADLINE_SLACK_SECONDS = 0.25

Report = Callable[[SequenceUpdate], None]


@dataclass(frozen=True)
class Shared:
    """What all of a gateway's requests use."""

    router: Router
    planner: Planner
    admission: Admission
    quarantine: Quarantine
    metrics: RevisionMetrics


@dataclass(frozen=True)
class _Offer:
    """A draining worker keeps a reply's state under `id` while `call` is open."""

    id: str
    worker: Member
    call: Call
    heir: str


class Dispatcher:
    """Serves one request."""

    def __init__(
        self,
        request_id: str,
        tenant: Tenant,
        session: str,
        deadline: float | None,
        shared: Shared,
        trace: RequestTrace,
        choices: Values[Choice],
    ) -> None:
        self._request_id = request_id
        # A resumed request may meet the calls that its last gateway left open.
        self._name = f"{request_id}.{secrets.token_hex(4)}"
        self._tenant = tenant
        self._session = f"{tenant.name} {session}".encode(errors="replace") if session else b""
        self._deadline = deadline
        self._timeout = partial(_seconds_left, deadline)
        self._shared = shared
        self._router = shared.router
        self._trace = trace
        # Fixed by the first worker, so that other weights never continue a reply.
        self.fingerprint: str | None = None
        self._records: dict[Choice, RetryState] = {}
        # That of its first attempt.
        self.route = ""
        salt = choices[0].prompt.message.cache_salt
        self.images = ImageHolds(
            tenant.name, salt, shared.router, trace, self._timeout, shared.planner.pinned
        )
        self._inputs = SharedInputs(self._name, tenant.name, choices, shared.router, self._timeout)
        # By the identity of a prompt, which its choices share: who has how much of it, and its route.
        self._held: dict[int, Prefixes] = {}
        self._routes: dict[int, Route] = {}
        self._turn = asyncio.Lock()

    async def complete(self, choice: Choice, report: Report) -> None:
        """It may be cancelled and called again: it goes on from the choice's tokens.

        `report` is called with every update, whichever worker it comes from.
        """
        record = RetryState(self._tenant.name, choice.prompt)
        if earlier := self._records.get(choice):  # A copy, since the quarantine may still be judging it.
            record = replace(earlier, attempt=Attempt(), verdict=None)
        self._records[choice] = record
        quarantine, metrics, trace = self._shared.quarantine, self._shared.metrics, self._trace
        offer: _Offer | None = None
        try:
            while not choice.finish_reason:
                taken, offer = offer, None
                record.number, record.attempt = record.number + 1, Attempt()
                try:
                    with trace.during(trace.start("attempt", place_of(choice) | {ATTEMPT: record.number})):
                        offer = await self._attempt(choice, taken, report)
                    if offer:
                        metrics.migrations.inc()
                        trace.note_turn("migration", choice, {WORKER: offer.worker.id})
                except AttemptError as failure:
                    self._held.pop(id(choice.prompt), None)
                    is_cause = await quarantine.note_failure(record, failure, len(choice.token_ids))
                    if is_cause or record.is_exhausted:
                        raise self._give_up(record, failure, is_cause) from failure
                    logger.warning("Trying request %s again, because %s.", self._request_id, failure)
                    metrics.note_failover(failure.kind)
                    trace.note_turn("failover", choice, {REASON: failure.kind})
                finally:
                    if taken:
                        taken.call.cancel()
        except (asyncio.CancelledError, DeadlineError):
            if not choice.finish_reason:
                quarantine.note_cancellation(record, len(choice.token_ids))
            raise
        finally:
            quarantine.release(record)
            if offer:
                offer.call.cancel()

    def release(self) -> None:
        """Let services drop the images and shared inputs that they hold for this request."""
        self.images.release()
        self._inputs.release()

    async def await_vision(self) -> None:
        usable = partial(self._router.usable, "vision", self.fingerprint)
        await self._router.wait_for(
            "vision", lambda: usable() or None, self.fingerprint, has_deadline=self._deadline is not None
        )

    def _give_up(self, record: RetryState, failure: AttemptError, is_cause: bool) -> ServingError:
        message = f"The request failed {record.failures} times, last because {without_addresses(failure)}."
        if not is_cause:
            return UnavailableError(f"{message} Try again later.", "too_many_failures")
        logger.error("Request %s failed, because its prompt breaks workers.", self._request_id)
        if isinstance(failure, StepError):
            return WorkerError(message)
        return UnavailableError(
            f"{message} It seems to be the cause, so its prompt is set aside.", "too_many_failures"
        )

    async def _attempt(self, choice: Choice, offer: _Offer | None, report: Report) -> _Offer | None:
        """Returns when the reply is complete, or with the offer of a worker that drains."""
        router, trace, record = self._router, self._trace, self._records[choice]
        plan = await self._plan(choice, record, offer)
        prefill, decode, record.attempt.workers = plan.prefill, plan.decode, _workers(plan)
        self.fingerprint, self.route = plan.computer.fingerprint, self.route or plan.route
        self._shared.metrics.routes.labels(plan.route).inc()
        get_current_span().set_attribute(ROUTE, plan.route)
        sequence = self._sequence(choice)
        sequence.id = offer.id if offer else f"{self._name}-{choice.sampling.choice}-{record.number}"
        sequence.avoid.extend(router.to_avoid(plan.slow_zones))
        holds = self.images.calls(choice.prompt.images) + self._inputs.calls(choice, _workers(plan))

        calls: list[Call] = []
        readers: list[asyncio.Task[_Offer | None]] = []

        def follow(
            worker: Member, start: Callable[..., Call], after: asyncio.Task[_Offer | None] | None
        ) -> None:
            with inside(span := trace.start_call(worker)):
                calls.append(call := start(timeout=self._timeout()))
            busy, transfer = contextlib.ExitStack(), contextlib.ExitStack()
            note = busy.enter_context(
                router.gauges.busy(worker, plan.seconds if worker is plan.computer else 0)
            )
            if prefill and prefill.zone != worker.zone:
                transfer.enter_context(router.links.carrying(worker, prefill, plan.handed_bytes))
                busy.push(transfer)

            def note_load(load: Load, is_done: bool) -> None:
                note(load, is_done)
                if is_done:
                    transfer.close()
                    if span.is_recording():
                        span.add_event("first_token")

            def finish(reader: asyncio.Task[_Offer | None]) -> None:
                busy.close()
                trace.end(span, None if reader.cancelled() else reader.exception())

            reading = self._read(choice, sequence.id, worker, call, after, note_load, report)
            readers.append(asyncio.create_task(reading))
            readers[-1].add_done_callback(finish)

        try:
            if prefill:
                prefill_stub = PrefillStub(router.channel(prefill))
                follow(prefill, partial(prefill_stub.Prefill, PrefillRequest(sequence=sequence)), None)
            if decode:
                source = offer.worker if offer else prefill
                if source and not reaches(decode.zone, source.zone):
                    source = None
                request = DecodeRequest(sequence=sequence, source=source.address if source else "")
                if prefill:
                    request.sequence.sampling.ClearField("prompt_logprobs")
                # Prefill alone reports them, and they must come before any token.
                after = readers[0] if prefill and choice.lacks_prompt_logprobs else None
                follow(decode, partial(DecodeStub(router.channel(decode)).Decode, request), after)

            while readers and not choice.finish_reason:
                done, _ = await asyncio.wait(readers, return_when=asyncio.FIRST_COMPLETED)
                readers.remove(reader := done.pop())
                if isinstance(reader.exception(), EmbeddingsLostError):
                    for hold in holds:  # It may still look open. The next attempt sends it again.
                        hold.cancel()
                if not choice.finish_reason and (new_offer := reader.result()):
                    calls.remove(new_offer.call)
                    return new_offer
        finally:
            for reader in readers:
                discard(reader)
            for opened in calls:
                opened.cancel()
        if not choice.finish_reason:
            raise AttemptError("the workers ended their streams before the reply")
        return None

    async def _plan(self, choice: Choice, record: RetryState, offer: _Offer | None) -> Plan:
        """Nothing is awaited after the workers are chosen, or a burst would all choose the same ones."""
        router, planner, prompt = self._router, self._shared.planner, choice.prompt
        async with self._turn:
            if len(prompt.token_ids) > LONG_PROMPT_TOKENS:
                await asyncio.sleep(TURN_SECONDS)
            if id(prompt) not in self._held:
                self._held[id(prompt)] = await planner.look_up(self._tenant.name, prompt, self.fingerprint)
            held = self._held[id(prompt)]
        task = Task(
            len(prompt.token_ids) + len(choice.token_ids),
            held,
            self._session,
            is_prompt_only=choice.sampling.max_tokens - len(choice.token_ids) <= 1,
        )

        quarantine = self._shared.quarantine

        def choose() -> Plan | None:
            if record.number == 1:
                quarantine.recall(record)
            if not offer:
                route = self._routes.get(id(prompt)) if record.number == 1 else None
                current = replace(
                    task,
                    image_zones=self.images.zones(prompt.images),
                    route="local" if record.is_suspect else route,  # A suspect risks only one worker.
                    shunned=frozenset(record.shunned | quarantine.reserved_for_others(record)),
                )
                return planner.plan(current, self.fingerprint)
            heirs = router.nearest(router.usable("decode", self.fingerprint), offer.worker.zone)
            heir = router.least_busy(heirs, offer.heir)
            return Plan(None, heir) if heir else None

        def choose_and_queue() -> Plan | None:
            plan = choose()
            # A suspect waits in the queue for a restart, but not beside workers that it cannot use.
            if record.is_suspect and (plan or not router.usable("decode")):
                quarantine.enqueue(record)
            else:
                quarantine.release(record)
            return plan

        has_deadline = self._deadline is not None
        if prompt.images:  # This plan only tells in which zone to encode. It is stale once that is done.
            quarantine.release(record)  # Encoding must not hold up others.
            likely = await router.wait_for("decode", choose, self.fingerprint, has_deadline=has_deadline)
            self.fingerprint = likely.computer.fingerprint
            await self.images.encode(prompt.images, likely.computer)
        # A reply that has begun waits for as long as the isolated attempts take.
        since = (
            None
            if has_deadline or record.number > 1 or choice.token_ids
            else asyncio.get_running_loop().time()
        )
        while True:  # A plan is stale, too, once its workers have had to be sent the shared inputs.
            plan = await router.wait_for(
                "decode", choose_and_queue, self.fingerprint, has_deadline=has_deadline
            )
            if not quarantine.admit(record, plan):
                await router.wait_while_reserved(since)
            elif record.needs_control(plan.computer):
                await quarantine.check_worker(record, plan.computer)
            elif not await self._inputs.send(choice, _workers(plan)):
                break
        # The prompt's other choices will find it there, and so will this one if it loses its seat.
        self._routes.setdefault(id(prompt), plan.route)
        for worker in _workers(plan):
            held.workers[worker.id] = (len(prompt.token_ids) - 1) // BLOCK_TOKENS
        return plan

    def _sequence(self, choice: Choice) -> Sequence:
        sequence = Sequence(
            tenant=self._tenant.name,
            share=self._tenant.terms.share,
            prompt_length=len(choice.prompt.token_ids),
            images=self.images.spans(choice.prompt.images),
            sampling=choice.sampling,
            priority=choice.priority,
        )
        self._inputs.fill(sequence, choice)
        sequence.token_ids.extend(choice.token_ids)
        if not choice.lacks_prompt_logprobs:
            sequence.sampling.ClearField("prompt_logprobs")
        return sequence

    async def _read(
        self,
        choice: Choice,
        name: str,
        worker: Member,
        call: Call,
        after: asyncio.Task[_Offer | None] | None,
        note: Callable[[Load, bool], None],
        report: Report,
    ) -> _Offer | None:
        if after:
            await asyncio.shield(after)
        record, gauge, is_reading = self._records[choice], self._router.gauges.of[worker.id], True
        withheld: list[SequenceUpdate] = []  # A suspect's tokens, until it has made progress.

        def deliver() -> None:
            for update in withheld:
                if not choice.finish_reason:
                    report(update)
            withheld.clear()
            if record.failures or record.suspicion.losses:
                tokens, is_finished = len(choice.token_ids), bool(choice.finish_reason)
                self._shared.quarantine.note_progress(record, tokens, is_finished=is_finished)

        with blaming(self._router, worker):
            async with closing_responses(call) as responses:
                async for response in responses:
                    update = response.update
                    if update.offered:
                        deliver()
                        self._router.suspect(worker)
                        return _Offer(name, worker, call, update.heir)
                    gauge.kv_is_full = update.kv_is_full
                    if is_reading:
                        is_reading = not (update.token_ids or update.finish_reason)
                        note(update.load, not is_reading)
                    record.note_update(update)
                    withheld.append(update)
                    if not record.must_withhold(update):
                        deliver()
                    # After its one token, prefill only waits to be pulled, and decode can do without it.
                    if choice.finish_reason or (worker.role == "prefill" and update.token_ids):
                        break
        return None


def _workers(plan: Plan) -> list[Member]:
    return [worker for worker in (plan.prefill, plan.decode) if worker]


def _seconds_left(deadline: float | None) -> float | None:
    if deadline is None:
        return None
    return deadline + DEADLINE_SLACK_SECONDS - asyncio.get_running_loop().time()
