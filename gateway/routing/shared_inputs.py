"""Uploads a large prompt or grammar to a worker once for all of a request's choices, not once for each."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from daybreak.v1 import sequence_pb2
from daybreak.v1.shared_inputs_pb2 import HoldRequest
from daybreak.v1.shared_inputs_pb2_grpc import SharedInputsStub
from daybreak_core.mesh.membership import Member
from daybreak_core.tasks import discard
from gateway.routing.attempts import Call, classifying_failures
from gateway.routing.router import Router
from gateway.streaming.output_processor import Choice

# Smaller inputs travel with each choice, which saves a round trip.
MIN_SHARED_TOKENS, MIN_SHARED_BYTES = 2048, 4096


@dataclass(frozen=True)
class _Hold:
    """Tracks the upload of one prompt, or one set of sampling constraints, to one worker.

    The worker has the input once `ready` is done, and keeps it for as long as `call` stays open.
    """

    call: Call
    ready: asyncio.Task[None]

    def release(self) -> None:
        discard(self.ready)
        self.call.cancel()


class SharedInputs:
    """Uploads the large prompts and sampling constraints that several choices use, once to each worker.

    The message for each choice (one of the request's `n` outputs) then refers to them by id.
    """

    def __init__(
        self,
        name: str,
        tenant: str,
        choices: Sequence[Choice],
        router: Router,
        timeout: Callable[[], float | None],
    ) -> None:
        """Find the large prompts and constraints that more than one of the choices use, and give each an id.

        The ids begin with `name`, which must be unique among the requests of all gateways. `timeout()`
        returns the timeout in seconds for a new call.
        """
        self._tenant, self._router, self._timeout = tenant, router, timeout
        # By the identity of a prompt or of constraints: the id under which workers hold it.
        self._ids: dict[int, str] = {}
        if len(choices) > 1:
            uses = Counter(id(part) for choice in choices for part in _large_parts(choice))
            self._ids = {part: f"{name}-{n}" for n, (part, count) in enumerate(uses.items()) if count > 1}
        self._holds: dict[tuple[str, str], _Hold] = {}  # By the ids of the input and the worker.

    def fill(self, sequence: sequence_pb2.Sequence, choice: Choice) -> None:
        """Write the choice's prompt and constraints into `sequence`: by id if shared, and otherwise in full.

        This does not upload anything, so call `send` first.
        """
        if prompt_id := self._ids.get(id(choice.prompt)):
            sequence.shared_prompt, sequence.cache_salt = prompt_id, choice.prompt.message.cache_salt
        else:
            sequence.MergeFrom(choice.prompt.message)
        if constraints_id := self._ids.get(id(choice.constraints)):
            sequence.shared_constraints = constraints_id
        else:
            sequence.sampling.MergeFrom(choice.constraints.message)

    async def send(self, choice: Choice, workers: Iterable[Member]) -> bool:
        """Upload the choice's shared prompt and constraints to those of the workers that lack them.

        Returns True if it had to wait for an upload. Returns False, without yielding to the event loop, if
        the workers already had everything.

        A failed upload raises what `classify_failure` returns for it.
        """
        waiting = []
        for input_id, worker in self._needs(choice, workers):
            hold = self._holds.get((input_id, worker.id))
            if hold is None or (hold.ready.done() and hold.call.done()):
                hold = self._holds[input_id, worker.id] = self._start(input_id, choice, worker)
            if not hold.ready.done():
                waiting.append(hold.ready)
        # The other choices wait for the same tasks, so cancelling this one must leave them running.
        for ready in waiting:
            await asyncio.shield(ready)
        return bool(waiting)

    def calls(self, choice: Choice, workers: Iterable[Member]) -> list[Call]:
        """Return the open calls that keep the choice's uploaded prompt and constraints on these workers.

        If the caller cancels one, the next `send` uploads that input again.
        """
        return [self._holds[input_id, worker.id].call for input_id, worker in self._needs(choice, workers)]

    def release(self) -> None:
        """Cancel all upload calls, so that the workers can free the uploaded prompts and constraints."""
        while self._holds:
            self._holds.popitem()[1].release()

    def _needs(self, choice: Choice, workers: Iterable[Member]) -> list[tuple[str, Member]]:
        if not self._ids:
            return []
        ids = [self._ids[id(part)] for part in (choice.prompt, choice.constraints) if id(part) in self._ids]
        return [(input_id, worker) for worker in workers for input_id in ids]

    def _start(self, input_id: str, choice: Choice, worker: Member) -> _Hold:
        request, prompt = HoldRequest(id=input_id), choice.prompt
        if input_id == self._ids.get(id(prompt)):
            request.prompt.CopyFrom(prompt.message)
            request.prompt.tenant = self._tenant
            for image in prompt.images:
                request.prompt.images.add(digest=image.digest, offset=image.offset, length=image.length)
        else:
            request.constraints.CopyFrom(choice.constraints.message)
        router = self._router
        call = SharedInputsStub(router.channel(worker)).Hold(request, timeout=self._timeout())

        async def await_answer() -> None:
            with classifying_failures(router, worker):
                await call.read()

        ready = asyncio.create_task(await_answer())
        ready.add_done_callback(discard)
        return _Hold(call, ready)


def _large_parts(choice: Choice) -> Iterator[object]:
    """Yield the choice's prompt and constraints, each only if it is costly to send with every choice."""
    if len(choice.prompt.token_ids) >= MIN_SHARED_TOKENS:
        yield choice.prompt
    # Even a short grammar can take seconds to compile.
    if choice.constraints.has_grammar or choice.constraints.size >= MIN_SHARED_BYTES:
        yield choice.constraints
