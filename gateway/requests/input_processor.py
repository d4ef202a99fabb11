"""Tokenizes a validated request for one model, and builds the state of each of its outputs (choices)."""

import hashlib
import json
from collections.abc import Sequence
from functools import cached_property, partial

from PIL import Image

from daybreak.v1.sequence_pb2 import Sampling
from daybreak_core.architectures.description import Model
from daybreak_core.architectures.generation import GenerationDefaults
from daybreak_core.architectures.registry import load_image_processor
from daybreak_core.errors import RequestError
from daybreak_core.tokenizer.detokenizer import Detokenizer
from daybreak_core.tokenizer.grammar_vocabulary import export_vocabulary
from gateway.admission.tenant_limiter import TenantPermit
from gateway.requests.constraints import CONSTRAINT_FIELDS, Constraints
from gateway.requests.grammars import GrammarCompiler
from gateway.requests.output_plan import OutputPlanner, with_response_format
from gateway.requests.prompts import LengthLimits, Prompt, PromptBuilder
from gateway.requests.request import GenerationRequest, check_echo_size, resolve_max_tokens, resolve_sampling
from gateway.streaming.output_processor import Choice
from kvstore.keys import salt_digest


def length_limits(request: GenerationRequest, max_model_len: int, clamp_max_tokens: bool) -> LengthLimits:
    """Return the checks that make a request's prompts and `max_tokens` fit the model's context length.

    With `clamp_max_tokens`, a `max_tokens` that does not fit is lowered instead of being rejected.
    """

    def reply_tokens(prompt_length: int) -> int:
        return resolve_max_tokens(request, prompt_length, max_model_len, clamp_max_tokens)

    return LengthLimits(max_model_len, reply_tokens, partial(check_echo_size, request))


class InputProcessor:
    """Prepares requests for one model revision: renders and tokenizes prompts, and resolves sampling."""

    def __init__(self, model: Model, prompts: PromptBuilder, defaults: GenerationDefaults) -> None:
        self._architecture, self._defaults = model.architecture, defaults
        self._layout = load_image_processor(model)
        self._tokenizer = prompts.tokenizer
        self.prompts = prompts
        self.accepts_images = self._layout is not None
        vocab_size, ends = model.architecture.vocab_size, defaults.end_token_ids
        self.grammars = GrammarCompiler(partial(export_vocabulary, self._tokenizer, vocab_size, ends))
        self._planner = OutputPlanner(self._tokenizer, prompts.chat_format, self.grammars)

    @cached_property
    def tokenizer_fingerprint(self) -> bytes:
        """A hash of the model's vocabulary and of how it turns images into tokens.

        Two revisions of a model with the same hash interpret token ids alike, so one can run a prompt or
        continue a reply that was tokenized for the other. The first access is slow, so make it in a thread.
        """
        architecture, layout, tokenizer = self._architecture, self._layout, self._tokenizer
        meanings: list[object] = [tokenizer.token_bytes(i).hex() for i in range(architecture.vocab_size)]
        if layout:
            image = Image.new("RGB", (64, 64))
            span = layout.tokens(layout.grid(image.size, "auto"), tokenizer)
            meanings += [architecture.image_token_id, layout.digest(image, "auto").hex(), span]
        return hashlib.sha256(json.dumps(meanings).encode()).digest()

    async def render(
        self, request: GenerationRequest, permit: TenantPermit, limits: LengthLimits | None = None
    ) -> list[Prompt]:
        """Apply the chat template where needed, tokenize the request's prompts, and return them.

        With `limits`, a prompt that is empty or too long for the context raises RequestError. Without
        `limits`, as for /tokenize, an empty prompt is allowed, and only the much higher limit on counted
        tokens applies (see `PromptBuilder.build`). `permit` runs slow work in the tenant's threads.
        """
        sources = [with_response_format(source, request.output_format) for source in request.prompts]
        prompts = await self.prompts.build(sources, permit, limits, salt_digest(request.cache_salt))
        if limits and not all(prompt.token_ids for prompt in prompts):
            raise RequestError("`prompt` is empty. Give at least 1 token.", param="prompt")
        return prompts

    async def make_choices(
        self,
        request: GenerationRequest,
        prompts: Sequence[Prompt],
        permit: TenantPermit,
        limits: LengthLimits,
        priority: int,
    ) -> list[Choice]:
        """Create the request's output sequences: `request.n` `Choice` objects for each tokenized prompt.

        Each choice gets its own sampling parameters and detokenizer. The grammar, logit bias and stop token
        ids are built once and shared by all. `permit` limits the tenant's grammar compilations, and `limits`
        sets each choice's `max_tokens`. Workers schedule the choices by `priority`, which may differ from
        `request.priority`. Raises RequestError if the output options conflict or the grammar does not
        compile.
        """
        # The output plan depends on the prompt only in a chat, and a chat is its request's only prompt.
        plan = await self._planner.plan(request, request.prompts[0], prompts[0], permit)
        settings = resolve_sampling(request, self._defaults, plan.worker_stop_token_ids)
        settings.MergeFrom(plan.sampling)
        constraints = Constraints(settings)
        for name in CONSTRAINT_FIELDS:
            settings.ClearField(name)
        choices: list[Choice] = []
        for prompt in prompts:
            for _ in range(request.n):
                sampling = Sampling(
                    choice=len(choices), max_tokens=limits.reply_tokens(len(prompt.token_ids))
                )
                sampling.MergeFrom(settings)
                detokenizer = Detokenizer(
                    self._tokenizer, self._tokenizer.skipped_token_ids, plan.strips_space
                )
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
