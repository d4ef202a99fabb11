"""What the REST and gRPC fronts share: everything but the wire format."""

import asyncio
import contextlib
import hashlib
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace
from functools import partial

from daybreak.errors import SHUTTING_DOWN
from daybreak_core.architectures.description import Model
from daybreak_core.chat.messages import Chat
from daybreak_core.errors import RequestError
from daybreak_core.mesh.node import Node
from daybreak_core.settings import Settings
from gateway.admission.metering import Bill
from gateway.admission.quotas import Quotas
from gateway.admission.tenant_limiter import Lobby, Visit
from gateway.admission.tenants import Keyring
from gateway.errors import EXPECTED_ERRORS, DeadlineError, OverloadedError, UnavailableError
from gateway.observability.metrics import Metrics
from gateway.requests.image_urls import ImageFetcher
from gateway.requests.prompts import Prompt
from gateway.requests.request import Request, check_request
from gateway.revisions.catalog import Catalog
from gateway.revisions.revision import Revision
from gateway.revisions.rollouts import Rollouts
from gateway.revisions.traffic import BLAMELESS, Traffic
from gateway.routing.attempts import deadline_error
from gateway.streaming.generation import Generation, Order
from gateway.streaming.journal import Journal, Journals
from gateway.streaming.output_processor import Choice

# Open requests that a tenant may have besides its seats and its fullest queue.
SPARE_VISITS = 64


class Gateway:
    def __init__(self, settings: Settings, model: Model, node: Node) -> None:
        """`model` is its own MODEL. It learns the others from their workers."""
        self.node = node
        self.keyring = Keyring(settings)
        self.journals = Journals(node, settings.resume_timeout)
        self.metrics = Metrics(model.name)
        self.catalog = catalog = Catalog(settings, model, node, self.metrics)
        self.traffic = Traffic(node, catalog)
        self.rollouts = Rollouts(node, catalog, self.traffic)
        queued = 2 * settings.max_queued_requests
        self.lobby = Lobby(
            lambda: sum(each.router.seats + queued for each in catalog.revisions()) + SPARE_VISITS
        )
        self._fetcher = ImageFetcher(settings.allowed_media_domains)
        self._quotas = Quotas(node)
        self._running: set[Generation] = set()

    def check_staying(self) -> None:
        if self.node.draining:
            raise _shutting_down()

    def note_failure(self, error: Exception) -> None:
        """A front calls it for each error that it answers with."""
        if isinstance(error, OverloadedError):
            self.metrics.note_refusal(error)

    @contextlib.asynccontextmanager
    async def generate(self, request: Request, order: Order) -> AsyncIterator[Generation]:
        """Check the request and start on it. Leaving the block, in any way, frees all that it holds."""
        with order.trace.recording(self.node.tracing.tracer, request, order.visit.tenant.name, order.journal):
            self.check_staying()
            try:
                async with asyncio.timeout(None) as patience:
                    with contextlib.ExitStack() as stack:
                        yield await self._start(request, order, patience, stack)
            except TimeoutError:
                raise UnavailableError("The stream was left unread for too long.", "slow_reader") from None

    async def render(self, request: Request, visit: Visit) -> tuple[Revision, Prompt]:
        """The one prompt that `generate` would compute."""
        revision = await self.traffic.usual(request.model, visit)
        (prompt,) = await revision.render(await self._with_images(request, visit, revision), visit)
        return revision, prompt

    def shed(self) -> bool:
        """In a drain, resumable streams go on at another gateway if there is one. The rest end here."""
        if any(member.id != self.node.id for member in self.node.members.ready("gateway")):
            for generation in self._running:
                if generation.journal and not self.node.members.redis_away:
                    generation.stop(_shutting_down())
        return not self._running

    def stop(self) -> None:
        for generation in self._running:
            generation.stop(_shutting_down())

    async def _start(
        self, request: Request, order: Order, patience: asyncio.Timeout, stack: contextlib.ExitStack
    ) -> Generation:
        """Prepare the request and start generating. Clean-up callbacks are pushed onto `stack`."""
        try:
            async with asyncio.timeout(_seconds_left(order)) as deadline:
                generation = await self._place(request, order, patience, stack)
        except TimeoutError:
            if deadline.expired():
                raise deadline_error() from None
            raise
        self._running.add(generation)
        stack.callback(self._running.remove, generation)
        if (left := _seconds_left(order)) is not None:
            stack.callback(
                asyncio.get_running_loop().call_later(left, generation.stop, deadline_error()).cancel
            )
        generation.start()
        return generation

    async def _place(
        self, request: Request, order: Order, patience: asyncio.Timeout, stack: contextlib.ExitStack
    ) -> Generation:
        """Choose a revision, and prepare the request for it or else for the stable one."""
        revision, draw = await self.traffic.place(request, order)
        generation: Generation | None = None
        if draw:
            stack.push(lambda _, error, __: self.traffic.settle(draw, generation, error))
        try:
            generation = await self._prepare(request, order, revision, patience, stack)
        except EXPECTED_ERRORS as error:  # A canary may have a shorter context, or a full queue.
            if isinstance(error, OverloadedError):
                error.model_name = revision.model.name
            if not (draw and (understudy := self._understudy(order, revision, error))):
                raise
            generation = await self._prepare(request, order, understudy, patience, stack)
        return generation

    def _understudy(self, order: Order, revision: Revision, error: Exception) -> Revision | None:
        """Which revision should take over a request that this one has failed, if any."""
        if not isinstance(error, EXPECTED_ERRORS) or isinstance(error, DeadlineError):
            return None
        return None if order.visit.revision or error.code in BLAMELESS else self.traffic.understudy(revision)

    async def _prepare(
        self,
        request: Request,
        order: Order,
        revision: Revision,
        patience: asyncio.Timeout,
        stack: contextlib.ExitStack,
    ) -> Generation:
        """Up to the point where it could start, with its quota taken."""
        order.trace.note_model(revision.model.name, revision.name)
        check_request(request, revision.model.architecture.vocab_size)
        stack.enter_context(revision.serving())
        with revision.admission.entering(
            order.visit.tenant, request.priority, len(request.prompts) * request.n
        ):
            generation = await self._read(request, order, revision, patience)
            stack.callback(generation.close)
            await generation.replay()
            bill = Bill(self._quotas, order.visit.tenant, generation)
            await bill.open()
            stack.callback(bill.close)
        return generation

    async def _read(
        self, request: Request, order: Order, revision: Revision, patience: asyncio.Timeout
    ) -> Generation:
        journal, visit, context = order.journal, order.visit, revision.max_model_len
        if journal and journal.is_resumed:
            request, context = replace(request, seed=journal.head.seed), journal.head.max_model_len
        elif not visit.revision and (understudy := self.traffic.understudy(revision)):
            context = min(context, understudy.max_model_len)  # It may have to finish the reply.
        request = await self._with_images(request, visit, revision)
        if isinstance(chat := request.prompts[0], Chat):  # A template may show the date.
            request = replace(request, prompts=[replace(chat, created=order.created)])
        # Workers compare priorities across tenants, so there a request may give way but not push in.
        priority = max(request.priority, 0) if self.keyring.has_several_tenants else request.priority
        choices = await revision.choices(
            request, visit, max_model_len=context, priority=priority, clamps=order.clamps
        )
        if journal:
            _pin(journal, revision, choices, context)
        return Generation(request, choices, order, revision, patience, partial(self._understudy, order))

    async def _with_images(self, request: Request, visit: Visit, revision: Revision) -> Request:
        if revision.sees and isinstance(chat := request.prompts[0], Chat):
            return replace(request, prompts=[await self._fetcher.fill(chat, visit)])
        return request


def _seconds_left(order: Order) -> float | None:
    return None if order.timeout is None else order.arrival + order.timeout - time.monotonic()


def _pin(journal: Journal, revision: Revision, choices: Sequence[Choice], max_model_len: int) -> None:
    """Note what the request became, or make sure that it has become the same again."""
    digest = hashlib.sha256(choices[0].sampling.SerializeToString(deterministic=True))
    digest.update(choices[0].constraints.message.SerializeToString(deterministic=True))
    for prompt in {id(choice.prompt): choice.prompt for choice in choices}.values():
        digest.update(prompt.digest())
    head = journal.head
    if not journal.is_resumed:
        head.seed, head.max_model_len, head.digest = choices[0].sampling.seed, max_model_len, digest.digest()
        head.model, head.revision = revision.model.name, revision.name
    elif head.digest != digest.digest():
        raise RequestError(
            "This gateway reads the stream's request differently: it has another model or chat template, or "
            "an image at a URL has changed. Send the request again."
        )


def _shutting_down() -> UnavailableError:
    return UnavailableError(
        "The gateway is shutting down. Resume the request, or send it again.", SHUTTING_DOWN
    )
