"""Implements a request's path through the gateway, which the REST and gRPC APIs share.

An API authenticates and parses a request, builds its `RequestContext`, calls `Gateway.generate`, and
encodes the deltas of the `Generation` that it gets back. Everything between those steps starts here.
"""

import asyncio
from collections.abc import Coroutine
from dataclasses import replace
from functools import partial

from daybreak.errors import SHUTTING_DOWN
from daybreak_core.architectures.description import Model
from daybreak_core.chat.messages import Chat
from daybreak_core.mesh.node import Node
from daybreak_core.settings import Settings
from daybreak_core.telemetry.tracing import activate_span
from gateway.admission.controller import Admission
from gateway.admission.tenants import Keyring
from gateway.api_servers.client import CoordinatorClient
from gateway.context import RequestContext
from gateway.errors import OverloadedError, UnavailableError
from gateway.observability.metrics import GatewayMetrics
from gateway.observability.spans import TraceListener
from gateway.requests.image_urls import ImageFetcher
from gateway.requests.input_processor import length_limits
from gateway.requests.prompts import Prompt
from gateway.requests.request import GenerationRequest, check_request
from gateway.revisions.catalog import Catalog
from gateway.revisions.revision import Revision
from gateway.revisions.rollouts import Rollouts
from gateway.revisions.traffic import Traffic
from gateway.runner import RequestRunner
from gateway.streaming.generation import Generation
from gateway.streaming.journal import Journals
from gateway.streaming.output_processor import Choice


class Gateway:
    """Serves parsed REST and gRPC requests, and owns the API keys, models, quotas and metrics."""

    def __init__(
        self, settings: Settings, model: Model, node: Node, coordinator: CoordinatorClient | None = None
    ) -> None:
        """Create a gateway whose default model is `model`. Other models are discovered from their workers.

        `node` is this process's connection to Redis and to the other services. `coordinator` is given if
        this process is one of several API servers.
        """
        self.node, self.coordinator = node, coordinator
        self.keyring = Keyring(settings)
        self.journals = Journals(node, settings.resume_timeout)
        self.metrics = GatewayMetrics(model.name)
        self.catalog = Catalog(settings, model, node, self.metrics, coordinator)
        self.admission = Admission(settings, node, self.catalog, coordinator)
        self._traffic = Traffic(node, self.catalog)
        self.rollouts = Rollouts(node, self.catalog, self._traffic, coordinator)
        self.trace_listeners: list[TraceListener] = []
        self._fetcher = ImageFetcher(settings.allowed_media_domains)
        self._running: set[Generation] = set()

    async def generate(self, context: RequestContext) -> Generation:
        """Admit and prepare a request, start generating in the background, and return its output stream.

        Raises if the request is invalid or is not admitted. Errors during generation are raised by the stream
        instead. The caller must close `context`. The work goes on until the reply is complete or the context
        closes.
        """
        request, trace = context.request, context.trace
        trace.begin(self.node.tracing, self.trace_listeners, request, context.tenant.name, context.journal)
        context.cleanup.append(lambda: trace.finish(context.error))
        with activate_span(trace.root):
            self.check_not_draining()
            async with context.until_deadline():
                if self._traffic.applies_to(context):
                    generation = await self._traffic.prepare(context, partial(self._prepare, context))
                else:
                    generation = await self._prepare(context, await self.catalog.stable(request.model))
            self._running.add(generation)
            context.cleanup.append(partial(self._running.remove, generation))
            _start_task(context, self._run(context, generation))
            generation.end_if_unread()
            if context.journal:
                _start_task(context, generation.keep_journal_alive(context.journal))
        return generation

    async def _prepare(self, context: RequestContext, revision: Revision) -> Generation:
        """Validate, admit and tokenize the request for one model revision, and return its output stream.

        The tenant's quotas are charged and a resumed stream's saved tokens are replayed, but generation is
        not started. What is acquired here is released when `context` closes. If this raises, nothing stays
        acquired, so the caller can try another revision.
        """
        context.trace.record_model(revision.model.name, revision.name)
        check_request(context.request, revision.model.architecture.vocab_size)
        cleanup, num_held_before = context.cleanup, len(context.cleanup)
        try:
            revision.begin_request()
            cleanup.append(revision.end_request)
            await self.admission.reserve_queue_space(context, revision)
            cleanup.append(partial(revision.queue.leave, *context.queue_entries))
            request = await self._resolve_inputs(context, revision)
            choices = await self._make_choices(context, request, revision)
            generation = Generation(context, request, choices, revision)
            cleanup.append(generation.close)
            if context.is_resumed:
                await generation.replay_journal()
            cleanup.append((await self.admission.charge_quota(context, generation)).close)
        except BaseException as error:
            if isinstance(error, OverloadedError):
                error.model_name = revision.model.name
            context.release(keep=num_held_before)
            raise
        return generation

    async def _resolve_inputs(self, context: RequestContext, revision: Revision) -> GenerationRequest:
        """Return the request with its image URLs downloaded, and with the date for its chat template set.

        Images are downloaded only if the revision accepts images. A resumed stream gets the seed and the date
        of the original request.
        """
        request = context.request
        if context.journal and context.is_resumed:
            request = replace(request, seed=context.journal.head.seed)
        if isinstance(chat := request.prompts[0], Chat):
            if revision.inputs.accepts_images:
                chat = await self._fetcher.fill(chat, context.permit)
            # A chat template may show the date, which must not change when a stream is resumed.
            request = replace(request, prompts=[replace(chat, created=context.created)])
        return request

    async def _make_choices(
        self, context: RequestContext, request: GenerationRequest, revision: Revision
    ) -> list[Choice]:
        """Tokenize the request's prompts, and return `n` choices for each of them.

        Raises RequestError if a prompt is banned for crashing workers. If there are several tenants, a
        negative (urgent) priority becomes 0. A resumable stream's inputs are recorded in its journal, or
        checked against the journal if the stream is being resumed.
        """
        inputs, permit = revision.inputs, context.permit
        max_model_len = context.max_model_len or revision.max_model_len
        limits = length_limits(request, max_model_len, context.clamp_max_tokens)
        prompts = await inputs.render(request, permit, limits)
        for prompt in prompts:
            revision.quarantine.check(context.tenant.name, prompt)
        # Workers compare priorities across tenants, so there a priority may be lowered but not raised.
        priority = max(request.priority, 0) if self.keyring.has_several_tenants else request.priority
        choices = await inputs.make_choices(request, prompts, permit, limits, priority)
        if context.journal:
            context.journal.bind(choices, revision.model.name, revision.name, max_model_len)
        return choices

    async def _run(self, context: RequestContext, generation: Generation) -> None:
        """Generate all of the request's outputs, and pass any error to the reader of `generation`.

        If a revision other than the stable one fails, the request continues on the stable one where it can.
        """
        while True:
            try:
                async with context.until_deadline():
                    return await RequestRunner(context, generation, self.admission).run()
            except Exception as error:
                if not self._traffic.fall_back(context, generation, error):
                    return generation.fail(error)

    async def tokenize(self, context: RequestContext) -> tuple[Revision, Prompt]:
        """Tokenize a one-prompt request without generating. Return the revision used, and the prompt.

        The revision is the one that an admin chose, or else the stable one, even during a rollout. Unlike
        `generate`, this does not check the prompt against the context length.
        """
        revision = await self.catalog.resolve(context.request.model, context.chosen_revision)
        request = await self._resolve_inputs(context, revision)
        (prompt,) = await revision.inputs.render(request, context.permit)
        return revision, prompt

    def record_error(self, error: Exception) -> None:
        """Count `error` in the rejection metrics if it is an OverloadedError, and otherwise do nothing."""
        if isinstance(error, OverloadedError):
            self.metrics.record_rejection(error)

    def check_not_draining(self) -> None:
        """Raise UnavailableError if this gateway is shutting down."""
        if self.node.draining:
            raise _shutting_down()

    def drain(self) -> bool:
        """Advance a graceful shutdown, and return True once no request is left running.

        This is called repeatedly during the shutdown. If another gateway is ready and Redis is reachable,
        resumable streams are failed with a "shutting down" error, so that their clients resume them on that
        gateway. All other requests are left to finish.
        """
        members = self.node.members
        if any(member.id != members.me.service_id for member in members.ready("gateway")):
            for generation in self._running:
                if generation.journal and not members.redis_away:
                    generation.fail(_shutting_down())
        return not self._running

    def stop(self) -> None:
        """Fail every running request with a "shutting down" error."""
        for generation in self._running:
            generation.fail(_shutting_down())


def _start_task(context: RequestContext, work: Coroutine[None, None, None]) -> None:
    """Run `work` in the background until it returns or the request ends."""
    context.cleanup.append(asyncio.create_task(work).cancel)


def _shutting_down() -> UnavailableError:
    return UnavailableError(
        "The gateway is shutting down. Resume the request, or send it again.", SHUTTING_DOWN
    )
