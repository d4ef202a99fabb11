"""Getting one request's choices computed: the calls to workers, and new attempts when they fail."""

import asyncio
import contextlib
import itertools
import logging
from collections.abc import Callable, Iterator
from typing import Any

import grpc

from daybreak.errors import ERROR_CODE_KEY
from daybreak.v1.decode_pb2 import DecodeRequest
from daybreak.v1.decode_pb2_grpc import DecodeStub
from daybreak.v1.inference_pb2 import Image
from daybreak.v1.prefill_pb2 import PrefillRequest
from daybreak.v1.prefill_pb2_grpc import PrefillStub
from daybreak.v1.sequence_pb2 import ImageSpan, Sequence, SequenceUpdate
from daybreak.v1.vision_pb2 import EncodeRequest
from daybreak.v1.vision_pb2_grpc import VisionStub
from gateway.choice import Choice
from gateway.errors import UnavailableError, WorkerError
from gateway.metrics import Metrics
from gateway.prompts import PromptImage
from gateway.router import Router
from mesh.errors import RequestError
from mesh.membership import Member

logger = logging.getLogger(__name__)

TENANT = "default"
# Bounded, so that a request which crashes workers cannot take down all of them.
MAX_ATTEMPTS = 3
UNREACHABLE = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)
# Sending a million tokens takes tens of milliseconds, so long choices start one by one.
LONG_PROMPT_TOKENS, TURN_SECONDS = 32_768, 0.005

Call = grpc.aio.UnaryStreamCall[Any, Any]


class _AttemptError(Exception):
    """Another attempt may succeed."""


class _EmbeddingsLostError(_AttemptError):
    """A sound worker could not fetch an image's embeddings."""


class Dispatcher:
    """Serves one request. `report` is called with every update, whichever worker it comes from."""

    def __init__(
        self,
        request_id: str,
        router: Router,
        metrics: Metrics,
        report: Callable[[Choice, SequenceUpdate], None],
    ) -> None:
        self._request_id = request_id
        self._router = router
        self._metrics = metrics
        self._report = report
        # Fixed by the first worker, so that other weights never continue a reply.
        self._fingerprint: str | None = None
        # By digest. The vision service holds an image's embeddings while its call is open.
        self._holds: dict[bytes, tuple[Member, Call]] = {}
        self._turn = asyncio.Lock()
        # Otherwise each choice would send its own copy of an image.
        self._encoding = asyncio.Lock()

    def release_images(self) -> None:
        for _, call in self._holds.values():
            call.cancel()

    async def complete(self, choice: Choice) -> None:
        for attempt in itertools.count(1):
            try:
                await self._attempt(choice, attempt)
                return
            except _AttemptError as failure:
                if attempt == MAX_ATTEMPTS:
                    raise UnavailableError(
                        f"The request failed {attempt} times, last because {failure}. Try again later."
                    ) from failure
                logger.warning("Trying request %s again, because %s.", self._request_id, failure)
                self._metrics.retries.inc()

    async def _attempt(self, choice: Choice, attempt: int) -> None:
        router = self._router
        if len(choice.prompt.token_ids) > LONG_PROMPT_TOKENS:
            async with self._turn:
                await asyncio.sleep(TURN_SECONDS)
        async with self._encoding:
            spans = [await self._encoded(image) for image in choice.prompt.images]
        holds = [self._holds[span.digest][1] for span in spans]
        sequence = Sequence(
            id=f"{self._request_id}-{choice.sampling.choice}-{attempt}",
            tenant=TENANT,
            prompt_length=len(choice.prompt.token_ids),
            images=spans,
            sampling=choice.sampling,
            priority=choice.priority,
        )
        sequence.MergeFrom(choice.prompt.message)
        if choice.token_ids:
            sequence.token_ids.extend(choice.token_ids)
            sequence.sampling.ClearField("prompt_logprobs")

        prefill_suffices = choice.sampling.max_tokens - len(choice.token_ids) <= 1
        decode = None
        if not (prefill_suffices and router.pick("prefill", self._fingerprint)):
            decode = await router.wait_for("decode", self._fingerprint)
            self._fingerprint = decode.fingerprint
        prefill = router.pick("prefill", self._fingerprint)

        with contextlib.ExitStack() as stack:
            readers: list[asyncio.Task[None]] = []

            def follow(
                worker: Member, call: Call, load: int, after: asyncio.Task[None] | None = None
            ) -> None:
                stack.callback(call.cancel)
                busy = stack.enter_context(contextlib.ExitStack())
                busy.enter_context(router.busy(worker, load))
                readers.append(asyncio.create_task(self._read(choice, worker, call, after)))
                readers[-1].add_done_callback(lambda _: busy.close())
                stack.callback(_discard, readers[-1])

            if prefill:
                self._fingerprint = prefill.fingerprint
                prefilling = PrefillStub(router.channel(prefill)).Prefill(PrefillRequest(sequence=sequence))
                follow(prefill, prefilling, len(sequence.token_ids))
            if decode:
                request = DecodeRequest(sequence=sequence, source=prefill.address if prefill else "")
                after = None
                if prefill:
                    request.sequence.sampling.ClearField("prompt_logprobs")
                    # Prefill alone reports them, and they must come before any token.
                    after = readers[0] if choice.lacks_prompt_logprobs else None
                follow(decode, DecodeStub(router.channel(decode)).Decode(request), 1, after)

            while readers and not choice.finish_reason:
                done, _ = await asyncio.wait(readers, return_when=asyncio.FIRST_COMPLETED)
                for reader in done:
                    readers.remove(reader)
                    if not choice.finish_reason:
                        if isinstance(reader.exception(), _EmbeddingsLostError):
                            for hold in holds:  # It may still look open. The next attempt encodes again.
                                hold.cancel()
                        reader.result()
        if not choice.finish_reason:
            raise _AttemptError("the workers ended their streams before the reply")

    async def _read(
        self, choice: Choice, worker: Member, call: Call, after: asyncio.Task[None] | None
    ) -> None:
        if after:
            await asyncio.shield(after)
        with self._blaming(worker):
            async for response in call:
                update = response.update
                if not choice.finish_reason:
                    self._report(choice, update)
                # After its one token, prefill only waits to be pulled, and decode can do without it.
                if choice.finish_reason or (worker.role == "prefill" and update.token_ids):
                    return

    async def _encoded(self, image: PromptImage) -> ImageSpan:
        if image.digest not in self._holds or self._holds[image.digest][1].done():
            if image.digest in self._holds:  # Its holder may have died, which need not cost an attempt.
                self._router.suspect(self._holds[image.digest][0])
            vision = await self._router.wait_for("vision", self._fingerprint)
            self._fingerprint = vision.fingerprint
            file = Image(data=image.part.data, detail=image.part.detail)
            request = EncodeRequest(tenant=TENANT, digest=image.digest, image=file)
            call = VisionStub(self._router.channel(vision)).Encode(request)
            try:
                with self._router.busy(vision), self._blaming(vision):
                    await call.read()
                self._holds[image.digest] = vision, call
            finally:
                if self._holds.get(image.digest) != (vision, call):
                    call.cancel()
        source = self._holds[image.digest][0].address
        return ImageSpan(
            digest=image.digest, offset=image.offset, length=image.length, grid=image.grid, source=source
        )

    @contextlib.contextmanager
    def _blaming(self, worker: Member) -> Iterator[None]:
        """Turn a failed call into the fault of the client, of this attempt or of the worker."""
        try:
            yield
        except grpc.aio.AioRpcError as error:
            if error.code() == grpc.StatusCode.INVALID_ARGUMENT:
                message = error.details() or f"{worker.id} refused the request."
                code = dict(iter(error.trailing_metadata() or ())).get(ERROR_CODE_KEY)
                raise RequestError(message, code=str(code) if code else None) from error
            reason = f"{worker.id} answered {error.code().name} ({error.details()})"
            if error.code() == grpc.StatusCode.ABORTED:
                raise _EmbeddingsLostError(reason) from error
            if error.code() in UNREACHABLE:
                self._router.suspect(worker)
                raise _AttemptError(reason) from error
            logger.error("Request %s failed: %s.", self._request_id, reason)
            raise WorkerError(f"The request failed: {reason}. See that worker's log.") from error


def _discard(task: asyncio.Task[None]) -> None:
    """Cancel a task, or mark its failure as seen."""
    if not task.cancel() and not task.cancelled():
        task.exception()
