"""Getting one request's choices computed: the calls to workers, and new attempts when they fail."""

import asyncio
import contextlib
import logging
import secrets
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from daybreak.v1.decode_pb2 import DecodeRequest
from daybreak.v1.decode_pb2_grpc import DecodeStub
from daybreak.v1.inference_pb2 import Image
from daybreak.v1.prefill_pb2 import PrefillRequest
from daybreak.v1.prefill_pb2_grpc import PrefillStub
from daybreak.v1.sequence_pb2 import ImageSpan, Sequence, SequenceUpdate
from daybreak.v1.vision_pb2 import EncodeRequest
from daybreak.v1.vision_pb2_grpc import VisionStub
from gateway.admission import Admission
from gateway.attempts import AttemptError, Call, EmbeddingsLostError, Quarantine, Record, blaming
from gateway.choice import Choice
from gateway.errors import UnavailableError
from gateway.metrics import Metrics
from gateway.prompts import PromptImage
from gateway.router import Router
from gateway.tenants import Tenant
from mesh.membership import Member
from mesh.settings import Role
from mesh.tasks import discard

logger = logging.getLogger(__name__)

# Sending a million tokens takes tens of milliseconds, so long choices start one by one.
LONG_PROMPT_TOKENS, TURN_SECONDS = 32_768, 0.005
# Workers get this much longer than the request, so that its end is never taken for theirs.
DEADLINE_SLACK_SECONDS = 0.25


@dataclass(frozen=True)
class Shared:
    """What all of a gateway's requests use."""

    router: Router
    admission: Admission
    quarantine: Quarantine
    metrics: Metrics


@dataclass(frozen=True)
class _Offer:
    """A draining worker keeps a reply's state under `id` while `call` is open."""

    id: str
    worker: Member
    call: Call
    heir: str


class Dispatcher:
    """Serves one request. `report` is called with every update, whichever worker it comes from."""

    def __init__(
        self,
        request_id: str,
        tenant: Tenant,
        deadline: float | None,
        shared: Shared,
        report: Callable[[Choice, SequenceUpdate], None],
    ) -> None:
        self._request_id = request_id
        # A resumed request may meet the calls that its last gateway left open.
        self._name = f"{request_id}.{secrets.token_hex(4)}"
        self._tenant = tenant
        self._deadline = deadline
        self._shared = shared
        self._router = shared.router
        self._report = report
        # Fixed by the first worker, so that other weights never continue a reply.
        self.fingerprint: str | None = None
        self._records: dict[Choice, Record] = defaultdict(lambda: Record(shared.quarantine))
        # By digest. The vision service holds an image's embeddings while its call is open.
        self._holds: dict[bytes, tuple[Member, Call]] = {}
        self._turn = asyncio.Lock()
        # Otherwise each choice would send its own copy of an image.
        self._encoding = asyncio.Lock()

    def release_images(self) -> None:
        for _, call in self._holds.values():
            call.cancel()
        self._holds.clear()

    async def complete(self, choice: Choice) -> None:
        """It may be cancelled and called again: it goes on from the choice's tokens."""
        record, metrics = self._records[choice], self._shared.metrics
        offer: _Offer | None = None
        try:
            while not choice.finish_reason:
                await record.await_trial()
                taken, offer = offer, None
                try:
                    if offer := await self._attempt(choice, record, taken):
                        metrics.migrations.inc()
                except AttemptError as failure:
                    if not record.note_failure(failure, len(choice.token_ids)):
                        raise await self._give_up(choice, record, failure) from failure
                    logger.warning("Trying request %s again, because %s.", self._request_id, failure)
                    metrics.retries.inc()
                finally:
                    if taken:
                        taken.call.cancel()
        finally:
            record.end_trial()
            if offer:
                offer.call.cancel()

    async def _give_up(self, choice: Choice, record: Record, failure: AttemptError) -> UnavailableError:
        remedy = "Try again later."
        if failure.lost and not await self._router.answers(failure.lost):
            self._shared.quarantine.set_aside(self._tenant.name, choice.prompt)
            logger.error("Request %s seems to kill workers. Its prompt is set aside.", self._request_id)
            remedy = "It may be the cause, so its prompt is set aside."
        message = f"The request failed {record.failures} times, last because {failure}. {remedy}"
        return UnavailableError(message, "too_many_failures")

    async def _attempt(self, choice: Choice, record: Record, offer: _Offer | None) -> _Offer | None:
        """Returns when the reply is complete, or with the offer of a worker that drains."""
        router = self._router
        record.number += 1
        sequence = await self._sequence(choice)
        sequence.id = offer.id if offer else f"{self._name}-{choice.sampling.choice}-{record.number}"
        holds = [self._holds[span.digest][1] for span in sequence.images]

        prefill_suffices = not offer and choice.sampling.max_tokens - len(choice.token_ids) <= 1
        decode = None
        if not (prefill_suffices and router.pick("prefill", self.fingerprint)):
            decode = await self._worker("decode", offer.heir if offer else "")
        prefill = None if offer else router.pick("prefill", self.fingerprint)
        sequence.avoid.extend(router.suspects())

        calls: list[Call] = []
        readers: list[asyncio.Task[_Offer | None]] = []

        def follow(worker: Member, call: Call, load: int, after: asyncio.Task[_Offer | None] | None) -> None:
            calls.append(call)
            busy = contextlib.ExitStack()
            busy.enter_context(router.busy(worker, load))
            readers.append(asyncio.create_task(self._read(choice, sequence.id, worker, call, after)))
            readers[-1].add_done_callback(lambda _: busy.close())

        try:
            if prefill:
                self.fingerprint = prefill.fingerprint
                prefill_stub = PrefillStub(router.channel(prefill))
                call = prefill_stub.Prefill(PrefillRequest(sequence=sequence), timeout=self._timeout())
                follow(prefill, call, len(sequence.token_ids), None)
            if decode:
                source = offer.worker if offer else prefill
                request = DecodeRequest(sequence=sequence, source=source.address if source else "")
                if prefill:
                    request.sequence.sampling.ClearField("prompt_logprobs")
                # Prefill alone reports them, and they must come before any token.
                after = readers[0] if prefill and choice.lacks_prompt_logprobs else None
                follow(
                    decode,
                    DecodeStub(router.channel(decode)).Decode(request, timeout=self._timeout()),
                    1,
                    after,
                )

            while readers and not choice.finish_reason:
                done, _ = await asyncio.wait(readers, return_when=asyncio.FIRST_COMPLETED)
                readers.remove(reader := done.pop())
                if isinstance(reader.exception(), EmbeddingsLostError):
                    for hold in holds:  # It may still look open. The next attempt encodes again.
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

    async def _sequence(self, choice: Choice) -> Sequence:
        if len(choice.prompt.token_ids) > LONG_PROMPT_TOKENS:
            async with self._turn:
                await asyncio.sleep(TURN_SECONDS)
        async with self._encoding:
            spans = [await self._encoded(image) for image in choice.prompt.images]
        sequence = Sequence(
            tenant=self._tenant.name,
            share=self._tenant.terms.share,
            prompt_length=len(choice.prompt.token_ids),
            images=spans,
            sampling=choice.sampling,
            priority=choice.priority,
        )
        sequence.MergeFrom(choice.prompt.message)
        if choice.token_ids:
            sequence.token_ids.extend(choice.token_ids)
            sequence.sampling.ClearField("prompt_logprobs")
        return sequence

    async def _read(
        self, choice: Choice, name: str, worker: Member, call: Call, after: asyncio.Task[_Offer | None] | None
    ) -> _Offer | None:
        if after:
            await asyncio.shield(after)
        record, kv_is_full = self._records[choice], None
        with blaming(self._router, worker):
            async for response in call:
                update = response.update
                if update.offered:
                    self._router.suspect(worker)
                    return _Offer(name, worker, call, update.heir)
                if update.kv_is_full != kv_is_full:
                    self._router.note_kv(worker, kv_is_full := update.kv_is_full)
                if not choice.finish_reason:
                    self._report(choice, update)
                if record.failures:
                    record.note_progress(len(choice.token_ids))
                # After its one token, prefill only waits to be pulled, and decode can do without it.
                if choice.finish_reason or (worker.role == "prefill" and update.token_ids):
                    break
        return None

    async def _encoded(self, image: PromptImage) -> ImageSpan:
        if image.digest not in self._holds or self._holds[image.digest][1].done():
            if image.digest in self._holds:  # Its holder may have died, which need not cost an attempt.
                self._router.suspect(self._holds[image.digest][0])
            vision = await self._worker("vision")
            file = Image(data=image.part.data, detail=image.part.detail)
            request = EncodeRequest(tenant=self._tenant.name, digest=image.digest, image=file)
            call = VisionStub(self._router.channel(vision)).Encode(request, timeout=self._timeout())
            try:
                with self._router.busy(vision), blaming(self._router, vision):
                    await call.read()
                self._holds[image.digest] = vision, call
            finally:
                if self._holds.get(image.digest) != (vision, call):
                    call.cancel()
        source = self._holds[image.digest][0].address
        return ImageSpan(
            digest=image.digest, offset=image.offset, length=image.length, grid=image.grid, source=source
        )

    async def _worker(self, role: Role, preferred: str = "") -> Member:
        worker = await self._router.wait_for(
            role, self.fingerprint, preferred, has_deadline=self._deadline is not None
        )
        self.fingerprint = worker.fingerprint
        return worker

    def _timeout(self) -> float | None:
        if self._deadline is None:
            return None
        return self._deadline + DEADLINE_SLACK_SECONDS - asyncio.get_running_loop().time()
