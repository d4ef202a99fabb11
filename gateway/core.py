"""What the REST and gRPC fronts share: everything but the wire format."""

import contextlib
import hmac
import time
from collections.abc import AsyncIterator

from daybreak.v1.sequence_pb2 import Sampling
from families.description import Model
from families.detokenizer import Detokenizer
from families.generation import read_generation_defaults
from families.spellings import well_formed
from gateway.choice import Choice
from gateway.errors import UnavailableError, UnknownModelError, quoted
from gateway.generation import Generation
from gateway.metrics import Metrics
from gateway.prompts import PromptBuilder
from gateway.request import RANGES, Request, check_range, check_request, fill_sampling, reply_limit
from gateway.router import Router
from mesh.errors import RequestError, SetupError
from mesh.node import Node
from mesh.settings import Settings

KEY_REFUSAL = "The API key is missing or wrong. Send the server's --api-key as `Authorization: Bearer KEY`."


class Gateway:
    def __init__(self, settings: Settings, model: Model, node: Node) -> None:
        self.model = model
        self.node = node
        self.prompts = PromptBuilder(model, settings.chat_template)
        self.tokenizer = self.prompts.tokenizer
        self.metrics = Metrics(model.name)
        sees = model.architecture.image_token_id is not None
        self.router = Router(node, model.name, ("vision", "decode") if sees else ("decode",))
        self._api_key = settings.api_key
        self._defaults = read_generation_defaults(model, self.tokenizer)
        try:
            for name, value in self._defaults.sampling.items():
                check_range(name, value, *RANGES[name])
        except RequestError as error:
            raise SetupError(f"In generation_config.json, {error}") from error
        self._running: set[Generation] = set()
        self.metrics.in_flight.set_function(lambda: len(self._running))

    @property
    def max_model_len(self) -> int:
        """What fits every worker, so that no reply is cut by where it happens to run."""
        return min([self.model.max_model_len, *self.router.context_limits()])

    def admits(self, authorization: bytes) -> bool:
        if not self._api_key:
            return True
        scheme, _, key = authorization.partition(b" ")
        expected = self._api_key.encode(errors="surrogateescape")
        return scheme.lower() == b"bearer" and hmac.compare_digest(key.strip(), expected)

    def check_model(self, name: str | None) -> None:
        if name and name != self.model.name:
            raise UnknownModelError(
                f"The model {quoted(name)} is not served here. The models are: {self.model.name}.",
                param="model",
                code="model_not_found",
            )

    def detokenizer(self) -> Detokenizer:
        """For a reply, whose text leaves out control tokens."""
        return Detokenizer(self.tokenizer, self.tokenizer.hidden)

    @contextlib.asynccontextmanager
    async def generate(self, request: Request) -> AsyncIterator[Generation]:
        """Check the request and start on it. Leaving the block, in any way, frees all that it holds."""
        arrival = time.monotonic()
        generation = Generation(request, await self._choices(request), self.router, self.metrics, arrival)
        self._running.add(generation)
        generation.start()
        try:
            yield generation
        finally:
            generation.stop()
            self._running.remove(generation)
            usage = generation.usage()
            self.metrics.prompt_tokens.inc(usage.prompt_tokens)
            self.metrics.cached_tokens.inc(usage.cached_tokens)

    def stop(self) -> None:
        for generation in self._running:
            generation.stop(UnavailableError("The gateway is shutting down. Send the request again."))

    async def _choices(self, request: Request) -> list[Choice]:
        self.check_model(request.model)
        check_request(request, self.model.architecture.vocab_size)
        shared = fill_sampling(request, self._defaults)
        stops = [well_formed(stop) for stop in request.stop]
        choices: list[Choice] = []
        for prompt in await self.prompts.build(request.prompts):
            if not prompt.token_ids:
                raise RequestError("`prompt` is empty. Give at least 1 token.", param="prompt")
            limit = reply_limit(request, len(prompt.token_ids), self.max_model_len)
            for _ in range(request.n):
                sampling = Sampling(choice=len(choices), max_tokens=limit)
                sampling.MergeFrom(shared)
                choices.append(Choice(prompt, sampling, request.priority, self.detokenizer(), stops))
        return choices
