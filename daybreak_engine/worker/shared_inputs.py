"""Turns a gateway's `Sequence` messages into engine requests, keeping one copy of inputs that they share.

An API request for `n` outputs (choices) arrives as `n` messages. If they have the same long prompt, grammar,
or large `logit_bias` and `stop_token_ids`, the gateway sends that shared input to each worker once, in a
`Hold` call, and the messages refer to it by id. The worker hashes the prompt and compiles the grammar once. A
choice gets its own copy of the token ids, 4 bytes each, when it generates its first token.

A shared input is kept until its `Hold` call is cancelled and no request uses it.
"""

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
from daybreak_engine.engine import EngineCore
from daybreak_engine.scheduler.request import Request
from daybreak_engine.worker.messages import (
    SharedPrompt,
    WorkerConstraints,
    read_constraints,
    read_prompt,
    read_request,
)
from daybreak_engine.worker.structured_output import GrammarMatcherFactory
from kvstore.servicer import RpcContext

# Longer prompts are read and hashed off the event loop.
INLINE_TOKENS = 8192


class InputLost(Exception):
    """Signals that a request refers by id to a prompt or to sampling constraints that this worker lacks.

    The gateway sends such inputs ahead, once for all `n` outputs of an API request. The worker answers
    ABORTED, and the gateway sends the input again.
    """


class RequestReader(SharedInputsServicer):
    """Builds engine requests from the gateway's `Sequence` messages.

    It also implements the SharedInputs gRPC service, by which a gateway sends a long prompt or a grammar once
    for all `n` outputs of an API request.
    """

    def __init__(self, model: Model, engine: EngineCore) -> None:
        self._architecture, self._engine = model.architecture, engine
        self._matchers = GrammarMatcherFactory(model)
        self._held: dict[str, SharedPrompt | WorkerConstraints] = {}

    def add_to(self, server: grpc.aio.Server) -> None:
        add_SharedInputsServicer_to_server(self, server)

    async def Hold(self, request: HoldRequest, context: RpcContext) -> None:  # type: ignore[override]
        """Store a prompt or sampling constraints, so that later `Sequence` messages can refer to them by id.

        The constraints are a grammar, a logit bias and stop token ids. The call responds once the input is
        stored, and then stays open. The input is dropped when the gateway cancels the call.
        """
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

    async def read(self, message: sequence_pb2.Sequence, *, hold_for_transfer: bool) -> Request:
        """Validate a `Sequence` message, and return a `Request` that is ready to be added to the engine.

        With `hold_for_transfer`, the request stops after one token and keeps its KV cache for another worker
        to pull. Raise RequestError if the message is invalid, or InputLost if it refers to a shared input
        that this worker does not hold.
        """
        prompt, constraints = (
            self._held.get(message.shared_prompt),
            self._held.get(message.shared_constraints),
        )
        if (message.shared_prompt and not prompt) or (message.shared_constraints and not constraints):
            raise InputLost("This worker no longer holds the request's shared input. Send it again.")
        assert not isinstance(prompt, WorkerConstraints) and not isinstance(constraints, SharedPrompt)
        sampling = message.sampling
        has_grammar = bool(constraints.matcher if constraints else sampling.grammar)
        needs_matcher = has_grammar or sampling.HasField("reasoning_budget")

        def prepare() -> Request:
            own = constraints or read_constraints(sampling, self._architecture)
            core_request = read_request(
                message, self._architecture, prompt, own, hold_for_transfer=hold_for_transfer
            )
            raise_if_cancelled()
            if needs_matcher:
                matcher = self._matchers.build(message, own.matcher)
                core_request = replace(core_request, grammar_matcher=matcher)
            return self._engine.prepare(core_request)

        size = len(message.token_ids) + len(sampling.logit_bias) + len(sampling.stop_token_ids)
        return await run_cancellable(prepare) if needs_matcher or size > INLINE_TOKENS else prepare()

    def _read_input(self, request: HoldRequest) -> SharedPrompt | WorkerConstraints:
        if request.HasField("prompt"):
            return read_prompt(request.prompt, self._architecture, self._engine.runner.fingerprint)
        constraints, grammar = (
            read_constraints(request.constraints, self._architecture),
            request.constraints.grammar,
        )
        return replace(constraints, matcher=self._matchers.compile(grammar)) if grammar else constraints
