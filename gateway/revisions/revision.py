"""One revision of one model, as a gateway serves it: its own text rules, queue and workers."""

import contextlib
import hashlib
import json
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial

from PIL import Image

from daybreak.v1.sequence_pb2 import Sampling
from daybreak_core.architectures.description import Model
from daybreak_core.architectures.generation import GenerationDefaults, read_generation_defaults
from daybreak_core.errors import RequestError, SetupError
from daybreak_core.images.base import image_layout
from daybreak_core.mesh.node import Node
from daybreak_core.settings import Settings
from daybreak_core.tokenizer.detokenizer import Detokenizer
from daybreak_core.tokenizer.grammar_vocabulary import list_tokens
from daybreak_core.tokenizer.tokenizer import Tokenizer
from gateway.admission.queue import Admission
from gateway.admission.tenant_limiter import Visit
from gateway.observability.metrics import Metrics
from gateway.requests.constraints import FIELDS, Constraints
from gateway.requests.grammars import Grammars
from gateway.requests.output_plan import ReplyPlanner, told_of_format
from gateway.requests.prompts import Context, Prompt, PromptBuilder
from gateway.requests.request import RANGES, Request, check_echo_size, check_range, fill_sampling, reply_limit
from gateway.routing.dispatch import Shared
from gateway.routing.planner import Planner
from gateway.routing.quarantine import Quarantine
from gateway.routing.router import Router
from gateway.streaming.output_processor import Choice
from kvstore.keys import salt_digest


def load_generation_defaults(model: Model, tokenizer: Tokenizer) -> GenerationDefaults:
    """Read the model's sampling defaults, and refuse any that a request could not give either."""
    defaults = read_generation_defaults(model, tokenizer)
    try:
        for key, value in defaults.sampling.items():
            check_range(key, value, *RANGES[key])
    except RequestError as error:
        raise SetupError(f"In generation_config.json, {error}") from error
    return defaults


class Revision:
    """Making one reads the model's files, which takes a thread. They are not needed afterwards."""

    def __init__(self, settings: Settings, model: Model, name: str, node: Node, metrics: Metrics) -> None:
        self.model, self.name = model, name
        self.created = int(time.time())
        self.prompts = PromptBuilder(
            model, settings.chat_template, settings.tool_call_parser, settings.reasoning_parser
        )
        self.tokenizer = self.prompts.tokenizer
        self._layout = image_layout(model)
        self.sees = self._layout is not None
        self._defaults = load_generation_defaults(model, self.tokenizer)
        ends = self._defaults.end_token_ids
        self.grammars = Grammars(lambda: list_tokens(self.tokenizer, model.architecture.vocab_size, ends))
        self._replies = ReplyPlanner(self.tokenizer, self.prompts.chat_format, self.grammars)

        self.router = Router(node, model.name, name, ("vision", "decode") if self.sees else ("decode",))
        self.admission = Admission(self.router, settings.max_queued_requests)
        planner = Planner(settings, node, self.router)
        quarantine = Quarantine(self.router, node, f"{model.name}:{name}")
        self.shared = Shared(self.router, planner, self.admission, quarantine, metrics.of(model.name, name))
        self.open_requests = 0
        self.shared.metrics.watch(
            open_requests=lambda: self.open_requests, waiting=lambda: self.admission.waiting
        )

    def __str__(self) -> str:
        return f"revision {self.name} of {self.model.name}"

    @property
    def max_model_len(self) -> int:
        """What fits every worker, so that no reply is cut by where it happens to run."""
        return min([self.model.max_model_len, *self.router.context_limits()])

    @property
    def is_ready(self) -> bool:
        return not self.router.missing_roles()

    @cached_property
    def alphabet(self) -> bytes:
        """A digest of what token ids and image spans mean. It takes a thread the first time.

        Revisions that agree on it can read each other's prompts and go on with each other's replies.
        """
        architecture, layout = self.model.architecture, self._layout
        meanings: list[object] = [self.tokenizer.token_bytes(i).hex() for i in range(architecture.vocab_size)]
        if layout:
            image = Image.new("RGB", (64, 64))
            span = layout.tokens(layout.grid(image.size, "auto"), self.tokenizer)
            meanings += [architecture.image_token_id, layout.digest(image, "auto").hex(), span]
        return hashlib.sha256(json.dumps(meanings).encode()).digest()

    @contextlib.contextmanager
    def serving(self) -> Iterator[None]:
        """While any request is inside, the catalog keeps its router running."""
        self.open_requests += 1
        try:
            yield
        finally:
            self.open_requests -= 1

    def detokenizer(self) -> Detokenizer:
        """For a reply, whose text leaves out control tokens."""
        return Detokenizer(self.tokenizer, self.tokenizer.hidden)

    async def render(self, request: Request, visit: Visit, context: Context | None = None) -> list[Prompt]:
        """Build the request's prompts. Without `context` they are only counted, and need not fit."""
        sources = [told_of_format(source, request.output_format) for source in request.prompts]
        return await self.prompts.build(sources, visit, context, salt_digest(request.cache_salt))

    async def choices(
        self, request: Request, visit: Visit, *, max_model_len: int, priority: int, clamps: bool
    ) -> list[Choice]:
        """Build `n` choices for each prompt. They share the prompt, and all choices share the constraints."""
        max_tokens = partial(reply_limit, request, max_model_len=max_model_len, clamps=clamps)
        context = Context(max_model_len, max_tokens, partial(check_echo_size, request))
        prompts = await self.render(request, visit, context)
        for prompt in prompts:
            if not prompt.token_ids:
                raise RequestError("`prompt` is empty. Give at least 1 token.", param="prompt")
            self.shared.quarantine.check(visit.tenant.name, prompt)
        # A plan depends on its prompt only in a chat, and a chat is its request's only prompt.
        plan = await self._replies.plan(request, request.prompts[0], prompts[0], visit)
        settings = fill_sampling(replace(request, stop_token_ids=plan.worker_stop_token_ids), self._defaults)
        settings.MergeFrom(plan.sampling)
        constraints = Constraints(settings)
        for name in FIELDS:
            settings.ClearField(name)
        choices: list[Choice] = []
        for prompt in prompts:
            for _ in range(request.n):
                sampling = Sampling(choice=len(choices), max_tokens=max_tokens(len(prompt.token_ids)))
                sampling.MergeFrom(settings)
                detokenizer = Detokenizer(self.tokenizer, self.tokenizer.hidden, plan.strips_space)
                choices.append(
                    Choice(
                        prompt,
                        sampling,
                        priority,
                        detokenizer,
                        plan.stops,
                        plan.expected,
                        constraints=constraints,
                        stop_tokens=plan.stop_tokens,
                    )
                )
        return choices
