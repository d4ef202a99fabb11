"""Defines `Revision`, which groups what a gateway keeps for one version of one model."""

import time

from daybreak_core.architectures.description import Model
from daybreak_core.architectures.generation import GenerationDefaults, read_generation_defaults
from daybreak_core.errors import RequestError, SetupError
from daybreak_core.mesh.node import Node
from daybreak_core.settings import Role, Settings
from daybreak_core.tokenizer.detokenizer import Detokenizer
from daybreak_core.tokenizer.tokenizer import Tokenizer
from gateway.admission.queue import FairQueue
from gateway.api_servers.client import CoordinatorClient
from gateway.api_servers.counts import local_count
from gateway.api_servers.records import RecordTables
from gateway.observability.metrics import GatewayMetrics
from gateway.requests.input_processor import InputProcessor
from gateway.requests.prompts import PromptBuilder
from gateway.requests.request import RANGES, check_range
from gateway.routing.planner import Planner
from gateway.routing.quarantine import Quarantine
from gateway.routing.router import Router


def load_generation_defaults(model: Model, tokenizer: Tokenizer) -> GenerationDefaults:
    """Read the model's default sampling parameters from its generation_config.json.

    Raises SetupError if one is outside the range that requests are allowed.
    """
    defaults = read_generation_defaults(model, tokenizer)
    try:
        for key, value in defaults.sampling.items():
            check_range(key, value, *RANGES[key])
    except RequestError as error:
        raise SetupError(f"In generation_config.json, {error}") from error
    return defaults


class Revision:
    """Groups the parts that serve one revision of a model: its input processor, queue, routing and metrics.

    The constructor reads the model's tokenizer and configuration files, so call it in a thread. The files
    are not needed afterwards.
    """

    def __init__(
        self,
        settings: Settings,
        model: Model,
        name: str,
        node: Node,
        metrics: GatewayMetrics,
        coordinator: CoordinatorClient | None,
        records: RecordTables,
    ) -> None:
        self.model, self.name = model, name
        self.created = int(time.time())

        prompts = PromptBuilder(
            model, settings.chat_template, settings.tool_call_parser, settings.reasoning_parser
        )
        self.tokenizer = prompts.tokenizer
        self.inputs = InputProcessor(model, prompts, load_generation_defaults(model, self.tokenizer))

        roles: tuple[Role, ...] = ("vision", "decode") if self.inputs.accepts_images else ("decode",)
        self.router = Router(node, model.name, name, roles, coordinator.count if coordinator else local_count)
        self.planner = Planner(settings, node, self.router)
        full_name = f"{model.name}:{name}"
        self.quarantine = Quarantine(self.router, node, full_name, records)
        self.queue = (
            coordinator.queue(full_name, self.router)
            if coordinator
            else FairQueue(self.router, settings.max_queued_requests)
        )

        self.open_requests = 0
        self.metrics = metrics.for_revision(model.name, name)
        self.metrics.watch(open_requests=lambda: self.open_requests, waiting=lambda: self.queue.num_waiting)

    def __str__(self) -> str:
        return f"revision {self.name} of {self.model.name}"

    @property
    def max_model_len(self) -> int:
        """The smallest context length among the model and its workers, so a request fits any worker."""
        return min([self.model.max_model_len, *self.router.context_limits()])

    @property
    def is_ready(self) -> bool:
        """Whether every role that the revision needs has a usable worker."""
        return not self.router.missing_roles()

    def begin_request(self) -> None:
        """Count one open request on this revision, until `end_request`.

        A revision that has been dropped keeps tracking its workers until it has no open request left.
        """
        self.open_requests += 1

    def end_request(self) -> None:
        self.open_requests -= 1

    def detokenizer(self) -> Detokenizer:
        """Return a new incremental detokenizer for a reply, whose text leaves out control tokens."""
        return Detokenizer(self.tokenizer, self.tokenizer.skipped_token_ids)
