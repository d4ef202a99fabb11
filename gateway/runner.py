"""Runs the choices (the `n` outputs) of an admitted request, each in its own coroutine.

A choice can leave the workers at any point and continue later from the tokens that it has. So preemption, a
pause and a missing vision service are all handled alike: the choice gives up its running slot, and later
queues for a new one.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Coroutine, Iterable

from daybreak.v1.sequence_pb2 import SequenceUpdate
from gateway.admission.controller import Admission
from gateway.admission.queue import PreemptedError
from gateway.context import RequestContext
from gateway.routing.delivery import TokenSink
from gateway.routing.dispatch import Dispatcher
from gateway.routing.images import NoVisionError
from gateway.streaming.flow_control import PausedError
from gateway.streaming.generation import Generation
from gateway.streaming.output_processor import Choice


class RequestRunner:
    """Generates one request's `n` outputs: each waits in the queue, and then streams tokens from workers."""

    def __init__(self, context: RequestContext, generation: Generation, admission: Admission) -> None:
        self._context, self._generation, self._admission = context, generation, admission
        self._revision = generation.revision
        self._dispatcher = Dispatcher(context, generation.choices, generation.revision)
        # By the index of a prompt whose logprobs one choice is fetching: the event that the others wait for.
        self._fetching_logprobs: dict[int, asyncio.Event] = {}

    async def run(self) -> None:
        """Run all choices concurrently until they finish. The first error cancels the rest, and is raised."""
        choices = self._generation.choices
        try:
            if len(choices) == 1:
                await self._run_choice(choices[0])
            else:
                await _run_together(map(self._run_choice, choices))
        finally:
            self._dispatcher.release()

    async def _run_choice(self, choice: Choice) -> None:
        """Generate one choice to its end, passing the workers' updates to the request's output stream.

        The choice gives up its running slot, and later queues again, whenever it is preempted, is paused, or
        has to wait for a vision service.
        """
        context, generation, revision = self._context, self._generation, self._revision
        while generation.is_unfinished(choice):
            try:
                async with (
                    generation.pause.while_unpaused(),
                    self._admission.slot(context, revision, choice),
                    self._prompt_logprobs_turn(choice),
                ):
                    await self._dispatcher.run(choice, TokenSink(self._add, generation.add_token))
            except PreemptedError:  # A more urgent choice, or a tenant below its share, got the slot.
                revision.metrics.preemptions.inc()
                context.trace.record_interruption("preemption", choice)
            except PausedError:  # The reader is too far behind, or the tenant's quota is overdrawn.
                if generation.pause.is_idle:
                    self._dispatcher.release()
            except NoVisionError:  # Text requests can use the slot meanwhile.
                await self._dispatcher.wait_for_vision()
        # A resumed stream may have choices that ended earlier, and so never used their place in the queue.
        revision.queue.leave(context.queue_entries[choice.index])

    def _add(self, choice: Choice, update: SequenceUpdate) -> None:
        self._generation.add(choice, update)
        if self._fetching_logprobs and choice.token_ids:
            self._end_prompt_logprobs_turn(choice)

    @contextlib.asynccontextmanager
    async def _prompt_logprobs_turn(self, choice: Choice) -> AsyncIterator[None]:
        """Make sure that only one of a prompt's `n` choices asks the workers for the prompt logprobs.

        The other choices share the result, and wait to enter the block until the asking choice has its first
        token. If that choice is interrupted earlier, one of the others asks instead. No choice waits if
        prompt logprobs were not requested, or are already complete.
        """
        prompt_index = choice.index // self._generation.request.n
        while fetched := self._fetching_logprobs.get(prompt_index):
            await fetched.wait()
        if choice.lacks_prompt_logprobs:
            self._fetching_logprobs[prompt_index] = asyncio.Event()
        try:
            yield
        finally:
            self._end_prompt_logprobs_turn(choice)

    def _end_prompt_logprobs_turn(self, choice: Choice) -> None:
        if fetched := self._fetching_logprobs.pop(choice.index // self._generation.request.n, None):
            fetched.set()


async def _run_together(coroutines: Iterable[Coroutine[None, None, None]]) -> None:
    """Run coroutines as tasks. If one fails, cancel the others, wait for them, and raise its exception.

    `asyncio.TaskGroup` would wrap the exception in a group, and in a reference cycle that keeps the request's
    prompts and images in memory until the next garbage collection.
    """
    running: set[asyncio.Task[None]] = set()

    def start(coroutine: Coroutine[None, None, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(coroutine)
        running.add(task)
        task.add_done_callback(running.discard)
        return task

    try:
        await asyncio.gather(*map(start, coroutines))
    finally:
        if running:
            await _cancel_all(running)


async def _cancel_all(tasks: set[asyncio.Task[None]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)
