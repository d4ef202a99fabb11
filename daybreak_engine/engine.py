"""Implements the engine's step loop, which does continuous batching.

Each `EngineCore.step` has three stages:

1. Schedule. `Scheduler.schedule` admits and preempts requests, and divides a token budget among the running
   ones. Prefill chunks and decode tokens share one batch. Any budget that is left goes to draft tokens. Each
   request's part of the batch becomes a `ScheduledRequest`.
2. Run. `Runner.start` runs the forward pass and samples. Meanwhile a helper thread computes the grammar
   bitmasks of requests with structured output.
3. Update. `_update_from_output` appends the sampled tokens, rolls back rejected draft tokens, advances
   `num_computed_tokens`, adds full blocks to the prefix cache, and checks the stop conditions.

With pipeline parallelism, up to `Runner.depth` steps are in flight, and stage 3 handles the oldest.

The engine is synchronous, and uses neither torch nor the network. One thread owns it: in a worker, the engine
thread that `worker.engine_loop` drives. Offline tools call `EngineCore.generate` instead.
"""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

from daybreak_core.errors import RequestError
from daybreak_core.settings import Speculation
from daybreak_engine.runner.ngram_proposer import next_draft_length, propose_drafts
from daybreak_engine.scheduler.kv_cache_manager import STATE_CHECKPOINT_STRIDE, CacheListener, KVCacheManager
from daybreak_engine.scheduler.kv_transfers import KVTransfers
from daybreak_engine.scheduler.request import (
    EngineCoreOutput,
    EngineCoreRequest,
    FinishReason,
    Request,
    RequestStatus,
    StepOutput,
)
from daybreak_engine.scheduler.scheduler import Scheduler
from daybreak_engine.scheduler.step import (
    GrammarBitmask,
    ImageEmbeddings,
    Logprobs,
    Runner,
    RunnerLost,
    RunnerOutput,
    ScheduledRequest,
)


@dataclass
class RequestOutput:
    """Accumulates the whole output of one request, as `EngineCore.generate` returns it."""

    token_ids: list[int] = field(default_factory=list)
    logprobs: list[Logprobs] = field(default_factory=list)
    prompt_logprobs: list[Logprobs] = field(default_factory=list)  # The first entry is for prompt position 1.
    finish_reason: FinishReason | None = None
    cached_tokens: int = 0

    def extend(self, update: EngineCoreOutput) -> None:
        """Append one step's output, or raise the step's error."""
        if update.error:
            raise update.error
        self.token_ids += update.token_ids
        self.logprobs += update.logprobs
        self.prompt_logprobs += update.prompt_logprobs
        self.finish_reason = update.finish_reason
        self.cached_tokens = update.request.cached_tokens or 0


class EngineCore:
    """Runs requests step by step on a model runner, and owns their scheduler and KV cache manager.

    The runner must have been built with the same `max_*` limits. `speculation=None` turns speculative
    decoding off. Two callbacks run on the engine's thread:

    - `on_admit(request)` is called as soon as a request has its pages, before the step that follows. The
      request is then LOADING_KV, or RUNNING but perhaps blocked by `missing_images`.
    - `on_cache_change(kind, key, present)` is called when a block or a state checkpoint enters or leaves the
      prefix cache.
    """

    def __init__(
        self,
        runner: Runner,
        *,
        max_model_len: int,
        max_num_seqs: int,
        max_num_batched_tokens: int,
        state_checkpoint_stride: int = STATE_CHECKPOINT_STRIDE,
        speculation: Speculation | None = None,
        on_admit: Callable[[Request], None] = lambda request: None,
        on_cache_change: CacheListener = lambda kind, key, present: None,
    ) -> None:
        self.runner = runner
        self.max_model_len = max_model_len
        self.kv_cache_manager = KVCacheManager(runner, state_checkpoint_stride, on_cache_change)
        self.scheduler = Scheduler(self.kv_cache_manager, max_num_seqs, max_num_batched_tokens, on_admit)
        self.transfers = KVTransfers(runner, self.kv_cache_manager, self.scheduler)
        self.prefilled_tokens = 0
        self.decoded_tokens = 0
        self.num_draft_tokens = 0
        self.num_accepted_tokens = 0
        # The worker's self-test request, which runs alone in its steps.
        self.isolated: Request | None = None
        self._in_flight: deque[tuple[dict[Request, ScheduledRequest], Callable[[], list[RunnerOutput]]]] = (
            deque()
        )
        self._speculation, self._token_budget = speculation, max_num_batched_tokens
        # A single thread, so that each grammar matcher sees its request's tokens in order. The executor
        # starts it when the first bitmask is needed.
        self._grammar_thread = ThreadPoolExecutor(1, "grammar")

    def generate(self, requests: Iterable[EngineCoreRequest]) -> list[RequestOutput]:
        """Run the requests to completion with continuous batching, and return their outputs in order.

        The engine must have no other requests. If any request fails, all are aborted and its error is raised.
        """
        outputs = {self.prepare(core_request): RequestOutput() for core_request in requests}
        try:
            for request in outputs:
                self.add(request)
            while self.has_work:
                for update in self.step().by_request():
                    outputs[update.request].extend(update)
            if any(request.status is not RequestStatus.FINISHED for request in outputs):
                raise ValueError(
                    "A request cannot finish: it is held for a KV transfer, or an image has no embeddings."
                )
        finally:
            for request in outputs:
                self.abort(request)
        return list(outputs.values())

    def prepare(self, core_request: EngineCoreRequest) -> Request:
        """Validate a request's length and hash its blocks, and return a `Request` that is ready for `add`.

        Raise RequestError if the request is empty, or longer than the context or the KV cache. Any thread may
        call this.
        """
        length = len(core_request.token_ids)
        if not length:
            raise RequestError("The prompt is empty. Give it at least one token.", param="prompt")
        for limit, what, flag in (
            (self.max_model_len, "context", "--max-model-len"),
            (self.kv_cache_manager.capacity, "KV cache", "--kv-cache-memory-bytes"),
        ):
            if length > limit:
                raise RequestError(
                    f"The prompt has {length} tokens, but this worker's {what} holds only {limit}. "
                    f"Shorten it or raise {flag}.",
                    param="prompt",
                    code="context_length_exceeded",
                )
        return Request(core_request, self.runner.fingerprint)

    def add(self, request: Request, *, load_kv: bool = False) -> None:
        """Put a prepared request in the scheduler's waiting queue.

        Set `load_kv` if the request's KV will come from another worker or from storage. On admission the
        request then gets its pages but does not run. It stays in status LOADING_KV while the caller fills the
        pages through `transfers`, and until it ends the load there.
        """
        request.loads_kv = load_kv
        self.scheduler.add(request)

    def abort(self, request: Request) -> None:
        """Finish a request in any status, and free its pages. Its full blocks stay in the prefix cache.

        No output reports the end, and the request's result from a step in flight is discarded.
        """
        if request.status is not RequestStatus.FINISHED:
            self.scheduler.set_status(request, RequestStatus.FINISHED)

    @property
    def has_work(self) -> bool:
        """Whether `step` should be called: a request can run or might be admitted, or a step is in flight."""
        return self.scheduler.has_work or bool(self._in_flight)

    def step(self) -> StepOutput:
        """Run one iteration of the engine, and return an output for each request that advanced or ended.

        This schedules and starts a batch, then waits for the oldest batch in flight. It returns without
        waiting if it started a batch and the pipeline has room for another. An exception from the runner
        fails only the requests of that batch, except for `RunnerLost`, which is raised. A request that has
        outgrown the whole KV cache ends with the finish reason "length".
        """
        too_long = [r for r in self.scheduler.running if r.num_tokens > self.kv_cache_manager.capacity]
        updates = [self._finish(request, finish_reason="length") for request in too_long]
        batch = self._schedule()
        try:
            if batch:
                self._in_flight.append((batch, self.runner.start(list(batch.values()))))
            if not self._in_flight or (batch and len(self._in_flight) < self.runner.depth):
                return StepOutput(others=updates)
            batch, wait = self._in_flight.popleft()
            outputs = wait()
        except RunnerLost:
            raise
        except Exception as error:
            failed = [request for request, scheduled in batch.items() if request.in_flight is scheduled]
            return StepOutput(others=updates + [self._finish(request, error=error) for request in failed])
        step_output = StepOutput(others=updates)
        for (request, scheduled), output in zip(batch.items(), outputs, strict=True):
            if request.in_flight is scheduled:  # Otherwise it was preempted or aborted during the step.
                update = self._update_from_output(request, scheduled, output)
                is_special = update.logprobs or update.finish_reason or update.held_for_transfer
                is_later = request.num_tokens - 1 > request.first_sampled_position
                if len(update.token_ids) == 1 and is_later and not is_special:
                    step_output.requests.append(request)
                    step_output.token_ids += update.token_ids
                else:
                    updates.append(update)
        return step_output

    def _schedule(self) -> dict[Request, ScheduledRequest]:
        """Build the next batch. Draft tokens get only the budget that the scheduler leaves unused.

        If the self-test request, `isolated`, is scheduled, the batch holds nothing else.
        """
        num_scheduled_tokens = self.scheduler.schedule(self.runner.depth)
        if self.isolated and self.isolated in num_scheduled_tokens:
            num_scheduled_tokens = {self.isolated: num_scheduled_tokens[self.isolated]}
        batch, spare_budget = {}, self._token_budget - sum(num_scheduled_tokens.values())
        for request, num_tokens in num_scheduled_tokens.items():
            draft_tokens = self._propose_drafts(request, spare_budget)
            spare_budget -= len(draft_tokens)
            batch[request] = request.in_flight = self._scheduled_request(request, num_tokens, draft_tokens)
        return batch

    def _propose_drafts(self, request: Request, budget: int) -> Sequence[int]:
        """Return at most `budget` speculative draft tokens for a request, and reserve KV space for them.

        The result is empty unless speculative decoding is on and the request is decoding.
        """
        is_decoding = (
            request.num_computed_tokens == request.num_tokens - 1
            and request.num_output_tokens
            and not request.hold_for_transfer
        )
        if not self._speculation or not is_decoding:
            return ()
        max_drafts = min(
            request.draft_length,
            self._speculation.num_speculative_tokens,
            budget,
            self._remaining_tokens(request) - 1,
        )
        draft_tokens: list[int] = []
        if max_drafts > 0:
            draft_tokens = propose_drafts(request.tokens, self._speculation, max_drafts).tolist()
        return draft_tokens[: self.kv_cache_manager.allocate_for_drafts(request, len(draft_tokens))]

    def _scheduled_request(
        self, request: Request, num_tokens: int, draft_tokens: Sequence[int]
    ) -> ScheduledRequest:
        """Build the runner's input for the request's next `num_tokens` tokens, followed by `draft_tokens`."""
        start, end = request.num_computed_tokens, request.num_computed_tokens + num_tokens + len(draft_tokens)
        sample = end >= request.num_tokens and self._remaining_tokens(request) > 0
        return ScheduledRequest(
            tokens=request.tokens_followed_by(draft_tokens) if draft_tokens else request.tokens,
            prompt_length=request.prompt_length,
            start=start,
            end=end,
            pages=request.pages,
            slot=request.slot,
            sampling=request.sampling,
            sample=sample,
            num_draft_tokens=len(draft_tokens),
            grammar_bitmask=self._start_grammar_bitmask(request, draft_tokens) if sample else None,
            needs_prompt_logprobs=bool(request.pending_prompt_logprobs)
            and end > request.pending_prompt_logprobs.start,
            images=[
                ImageEmbeddings(image.positions, image.rows)
                for image in request.images
                if image.rows is not None and image.positions[-1] >= start and image.positions[0] < end
            ],
            grids=request.grids,
        )

    def _start_grammar_bitmask(
        self, request: Request, draft_tokens: Sequence[int]
    ) -> Future[GrammarBitmask] | None:
        """Start computing the request's grammar bitmask, in parallel with the forward pass.

        Return None if the request has neither a grammar nor a reasoning budget.
        """
        if request.grammar_matcher is None:
            return None
        return self._grammar_thread.submit(
            request.grammar_matcher.compute_bitmask, request.tokens[request.prompt_length :], draft_tokens
        )

    def _update_from_output(
        self, request: Request, scheduled: ScheduledRequest, output: RunnerOutput
    ) -> EngineCoreOutput:
        """Update a request with the runner's output for one step, and return the output for the caller.

        This appends the sampled tokens, rolls back rejected draft tokens, caches new full blocks, and
        finishes the request if it has reached a stop condition. Otherwise a `hold_for_transfer` request that
        has its token becomes HELD_FOR_TRANSFER. If a token was due but none was sampled, the request ends
        with an error instead.
        """
        if scheduled.sample and not output.tokens:
            fault = scheduled.grammar_bitmask and scheduled.grammar_bitmask.exception()
            error = RuntimeError(fault) if fault else FloatingPointError("its logits are not finite")
            grammar_error = request.grammar_matcher and request.grammar_matcher.error
            return self._finish(request, error=grammar_error or error)
        update, request.in_flight = EngineCoreOutput(request, request.num_output_tokens, scheduled.end), None
        self.prefilled_tokens += max(0, min(scheduled.end, request.prompt_length) - scheduled.start)
        if scheduled.needs_prompt_logprobs:
            # After a preemption, the chunk may begin with positions that were already reported.
            pending = request.pending_prompt_logprobs
            update.prompt_logprobs = output.prompt_logprobs[pending.start - scheduled.start :]
            update.prompt_logprobs_offset = pending.start + 1
            request.pending_prompt_logprobs = pending[len(update.prompt_logprobs) :]
        if scheduled.end >= request.num_tokens:
            self._append_output_tokens(request, output, update)
        if self._speculation and scheduled.num_draft_tokens:
            num_accepted = len(output.tokens) - 1
            self.num_draft_tokens += scheduled.num_draft_tokens
            self.num_accepted_tokens += num_accepted
            request.draft_length = next_draft_length(
                request.draft_length, scheduled.num_draft_tokens, num_accepted, self._speculation
            )
            update.num_computed_tokens = self.kv_cache_manager.roll_back_rejected_drafts(
                request, request.num_tokens - 1, scheduled.end
            )
        if update.num_computed_tokens > request.num_computed_tokens:
            self.kv_cache_manager.mark_computed(request, update.num_computed_tokens)
            self.scheduler.on_progress(request)
        if update.finish_reason:
            # A normal completion needs the same clean-up as a cancellation: `abort` only marks the request
            # FINISHED and frees its pages. The caller learns the finish reason from `update`.
            self.abort(request)
        elif request.hold_for_transfer and update.token_ids and not scheduled.num_draft_tokens:
            # A transfer carries exactly one token. So if a drain asked for the hold while draft tokens
            # were in flight, the request runs one more step first.
            update.held_for_transfer = True
            self.scheduler.set_status(request, RequestStatus.HELD_FOR_TRANSFER)
        return update

    def _append_output_tokens(self, request: Request, output: RunnerOutput, update: EngineCoreOutput) -> None:
        """Append the sampled tokens up to the first stop token, and set any finish reason.

        The stop token is appended too. It ends the request only if at least `min_tokens` tokens precede it.
        """
        sampling = request.sampling
        for token in output.tokens:
            # The token of a KV transfer is sampled as part of prefill, and does not count as decoded.
            self.decoded_tokens += not request.hold_for_transfer
            request.append(token)
            update.token_ids.append(token)
            if token in sampling.stop_token_ids and request.num_output_tokens > sampling.min_tokens:
                update.finish_reason = "stop"
                break
        update.logprobs += output.logprobs[: len(update.token_ids)]
        if not update.finish_reason and self._remaining_tokens(request) <= 0:
            update.finish_reason = "length"

    def _remaining_tokens(self, request: Request) -> int:
        """Return how many more tokens the request may generate, under `max_tokens` and `max_model_len`."""
        return min(
            request.sampling.max_tokens - request.num_output_tokens, self.max_model_len - request.num_tokens
        )

    def _finish(
        self, request: Request, finish_reason: FinishReason | None = None, error: Exception | None = None
    ) -> EngineCoreOutput:
        """End a request without new tokens, and return the output that reports why."""
        update = EngineCoreOutput(request, request.num_output_tokens, request.num_computed_tokens)
        update.finish_reason, update.error = finish_reason, error
        self.abort(request)
        return update
