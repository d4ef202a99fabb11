"""Sends a worker the large inputs that a request's choices have in common once, instead of once a choice."""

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
    """Represents one input on one worker, which has it once `ready` is done and while `call` is open."""

    call: Call
    ready: asyncio.Task[None]

    def release(self) -> None:
        discard(self.ready)
        self.call.cancel()


class SharedInputs:
    """Keeps the large prompts and constraints that a request's choices share on the choices' workers."""

    def __init__(
        self,
        name: str,
        tenant: str,
        choices: Sequence[Choice],
        router: Router,
        timeout: Callable[[], float | None],
    ) -> None:
        """Find the inputs worth sharing. Their ids begin with `name`, which must be unique in the mesh."""
        self._tenant, self._router, self._timeout = tenant, router, timeout
        uses = Counter(id(part) for choice in choices for part in _large_parts(choice))
        # By the identity of a prompt or of constraints: the id under which workers hold it.
        self._ids = {part: f"{name}-{n}" for n, (part, count) in enumerate(uses.items()) if count > 1}
        self._holds: dict[tuple[str, str], _Hold] = {}  # By the ids of the input and the worker.

    def fill(self, sequence: sequence_pb2.Sequence, choice: Choice) -> None:
        """Put a choice's prompt and constraints into its message, or else the ids that stand for them."""
        if prompt_id := self._ids.get(id(choice.prompt)):
            sequence.shared_prompt, sequence.cache_salt = prompt_id, choice.prompt.message.cache_salt
        else:
            sequence.MergeFrom(choice.prompt.message)
        if constraints_id := self._ids.get(id(choice.constraints)):
            sequence.shared_constraints = constraints_id
        else:
            sequence.sampling.MergeFrom(choice.constraints.message)

    async def send(self, choice: Choice, workers: Iterable[Member]) -> bool:
        """Make the workers hold the choice's shared inputs. Return False, without waiting, if they do."""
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
        """Return the calls that hold the choice's inputs. After one is cancelled, `send` repeats it."""
        return [self._holds[input_id, worker.id].call for input_id, worker in self._needs(choice, workers)]

    def release(self) -> None:
        """Cancel all the calls, so that the workers can drop the inputs."""
        while self._holds:
            self._holds.popitem()[1].release()

    def _needs(self, choice: Choice, workers: Iterable[Member]) -> list[tuple[str, Member]]:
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
