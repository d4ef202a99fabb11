"""Turns a gateway's messages into engine sequences, with one copy of what a request's choices share."""

import asyncio
from dataclasses import replace
from functools import partial

import grpc

from daybreak.errors import ERROR_CODE_KEY
from daybreak.v1 import sequence_pb2
from daybreak.v1.shared_inputs_pb2 import HoldRequest, HoldResponse
from daybreak.v1.shared_inputs_pb2_grpc import SharedInputsServicer, add_SharedInputsServicer_to_server
from daybreak_core.architectures.description import Model
from daybreak_core.cancellation import raise_if_cancelled, run_cancellable
from daybreak_core.errors import RequestError
from daybreak_core.mesh.rpc import abort
from daybreak_engine.engine import Engine
from daybreak_engine.scheduler.request import Sequence
from daybreak_engine.worker.messages import Constraints, Prompt, read_constraints, read_prompt, read_request
from daybreak_engine.worker.structured_output import Guides
from kvstore.servicer import Context

# Longer prompts are read and hashed off the event loop.
INLINE_TOKENS = 8192


class InputLost(Exception):
    """A sequence names an input that this worker does not hold. The gateway sends it again."""


class SequenceReader(SharedInputsServicer):
    """Reads sequences, and serves the calls that hold their shared inputs."""

    def __init__(self, model: Model, engine: Engine) -> None:
        self._architecture, self._engine = model.architecture, engine
        self._guides = Guides(model)
        self._held: dict[str, Prompt | Constraints] = {}

    def add_to(self, server: grpc.aio.Server) -> None:
        add_SharedInputsServicer_to_server(self, server)

    async def Hold(self, request: HoldRequest, context: Context) -> None:  # type: ignore[override]
        try:
            held = await run_cancellable(partial(self._read_input, request))
        except RequestError as error:
            code = ((ERROR_CODE_KEY, error.code),) if error.code else ()
            await abort(context, grpc.StatusCode.INVALID_ARGUMENT, str(error), code)
        self._held[request.id] = held
        try:
            await context.write(HoldResponse())
            await asyncio.Future()
        finally:
            # The gateway may have replaced this call before its cancellation arrived.
            if self._held.get(request.id) is held:
                del self._held[request.id]

    async def read(self, message: sequence_pb2.Sequence, *, park: bool) -> Sequence:
        """Check a message and make its sequence. With `park`, the sequence stops after one token."""
        prompt, constraints = (
            self._held.get(message.shared_prompt),
            self._held.get(message.shared_constraints),
        )
        if (message.shared_prompt and not prompt) or (message.shared_constraints and not constraints):
            raise InputLost("This worker no longer holds the request's shared input. Send it again.")
        assert not isinstance(prompt, Constraints) and not isinstance(constraints, Prompt)
        sampling = message.sampling
        has_grammar = bool(constraints.matcher if constraints else sampling.grammar)
        needs_guide = has_grammar or sampling.HasField("thinking_budget")

        def prepare() -> Sequence:
            own = constraints or read_constraints(sampling, self._architecture)
            request = read_request(message, self._architecture, prompt, own, park=park)
            raise_if_cancelled()
            guide = self._guides.build(message, own.matcher) if needs_guide else None
            return self._engine.prepare(replace(request, guide=guide))

        size = len(message.token_ids) + len(sampling.logit_bias) + len(sampling.stop_token_ids)
        return await run_cancellable(prepare) if needs_guide or size > INLINE_TOKENS else prepare()

    def _read_input(self, request: HoldRequest) -> Prompt | Constraints:
        if request.HasField("prompt"):
            return read_prompt(request.prompt, self._architecture, self._engine.runner.fingerprint)
        constraints, grammar = (
            read_constraints(request.constraints, self._architecture),
            request.constraints.grammar,
        )
        return replace(constraints, matcher=self._guides.compile(grammar)) if grammar else constraints
