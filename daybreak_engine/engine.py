"""Implements the engine's step loop, which does continuous batching.

A step has three stages:

1. Schedule. `Scheduler.schedule` admits and preempts requests, and divides a token budget among the running
   ones. Prefill chunks and decode tokens share one batch. `StepBuilder` gives any budget that is left to
   draft tokens, and describes the step as changes to the runner's persistent batch.
2. Run. `Runner.start` starts the forward pass and the sampling. If a request has a grammar, the sampling
   starts only with `Runner.sample`, once a helper thread has computed the bitmasks.
3. Update. `_update_from_output` appends the sampled tokens, rolls back rejected draft tokens, advances
   `num_computed_tokens`, adds full blocks to the prefix cache, and checks the stop conditions.

With asynchronous scheduling, `EngineCore.step` starts step n + 1 before it waits for step n, so the device
computes while the host works. The input tokens of step n + 1 are then placeholders, which the runner fills in
on the device. If a request ends or is preempted meanwhile, its part of step n + 1 is discarded. With pipeline
parallelism, a step is in flight for each stage instead, and different steps decode different requests.

The engine is synchronous, and uses neither torch nor the network. One thread owns it: in a worker, the engine
thread that `worker.engine_loop` drives. Offline tools call `EngineCore.generate` instead.
"""

from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from daybreak_core.errors import RequestError
from daybreak_core.settings import Speculation
from daybreak_engine.scheduler.kv_cache_manager import STATE_CHECKPOINT_STRIDE, CacheListener, KVCacheManager
from daybreak_engine.scheduler.kv_transfers import KVTransfers
from daybreak_engine.scheduler.ngram_proposer import next_draft_length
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
    Chunk,
    Logprobs,
    Runner,
    RunnerLost,
    RunnerOutput,
    max_steps_in_flight,
)
from daybreak_engine.scheduler.step_builder import Step, StepBuilder
from kvstore.keys import BLOCK_TOKENS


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
    decoding off. `async_scheduling=None` turns asynchronous scheduling on if the runner has an accelerator.
    Two callbacks run on the engine's thread:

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
        async_scheduling: bool | None = None,
        on_admit: Callable[[Request], None] = lambda request: None,
        on_cache_change: CacheListener = lambda kind, key, present: None,
    ) -> None:
        self.runner = runner
        self.max_model_len = max_model_len
        self.kv_cache_manager = KVCacheManager(runner, state_checkpoint_stride, on_cache_change)
        self._max_in_flight = max_steps_in_flight(runner.depth, runner.is_asynchronous, async_scheduling)
        self._runs_ahead = self._max_in_flight > runner.depth
        self.scheduler = Scheduler(
            self.kv_cache_manager,
            max_num_seqs,
            max_num_batched_tokens,
            self._admitted,
            runner.depth,
            self._runs_ahead,
        )
        self._builder = StepBuilder(self.kv_cache_manager, max_num_batched_tokens, speculation)
        self._on_admit = on_admit
        self.transfers = KVTransfers(runner, self.kv_cache_manager, self.scheduler)
        self.prefilled_tokens = 0
        self.decoded_tokens = 0
        self.num_draft_tokens = 0
        self.num_accepted_tokens = 0
        # The worker's self-test request, which runs alone in its steps.
        self.isolated: Request | None = None
        self._in_flight: deque[Step] = deque()
        self._speculation = speculation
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
        request = Request(core_request, self.runner.fingerprint)
        request.max_length = min(request.max_length, self.max_model_len)
        return request

    def add(self, request: Request) -> None:
        """Put a prepared request in the scheduler's waiting queue.

        A request whose KV will come from another worker or from storage is added by `transfers.begin`
        instead.
        """
        self.scheduler.add(request)

    def _admitted(self, request: Request) -> None:
        self.transfers.on_admit(request)
        self._on_admit(request)

    def abort(self, request: Request) -> None:
        """Finish a request in any status, and free its pages. Its full blocks stay in the prefix cache.

        No output reports the end, and the request's results from steps in flight are discarded.
        """
        if request.status is not RequestStatus.FINISHED:
            self.scheduler.set_status(request, RequestStatus.FINISHED)

    @property
    def has_work(self) -> bool:
        """Whether `step` should be called: a request can run or might be admitted, or a step is in flight."""
        return self.scheduler.has_work or bool(self._in_flight)

    def step(self) -> StepOutput:
        """Start the next step, then wait for the oldest step in flight and return what that one produced.

        This returns without waiting if it started a step and there is room for another. An exception from the
        runner fails only the requests of that step, except for `RunnerLost`, which is raised. A request that
        has outgrown the whole KV cache ends with the finish reason "length".
        """
        output, in_flight = StepOutput(), self._in_flight
        if in_flight:
            try:
                self._sample(in_flight[-1])
            except Exception as error:
                self._fail(in_flight[-1], error, output)
        # Where a request with drafts continues is known only when their step has ended. Leaving such requests
        # out of the next step would split the batch in two.
        must_wait = self._runs_ahead and in_flight and in_flight[-1].has_drafts
        has_started = not must_wait and self._schedule_and_start(output)
        if len(in_flight) >= (self._max_in_flight if has_started else 1):
            self._finish_step(in_flight.popleft(), output)
            if in_flight:
                in_flight[-1].start_bitmask(self._grammar_thread)
        return output

    def _schedule_and_start(self, output: StepOutput) -> bool:
        """Schedule a step and start it. Return False if no request can run, or if the start failed."""
        schedule = self.scheduler.schedule()
        output.others += [self._finish(request, finish_reason="length") for request in schedule.too_long]
        if self.isolated and self.isolated in schedule.decoding:  # The self-test runs alone.
            schedule = schedule._replace(decoding=[self.isolated], prefilling={})
        if not schedule.decoding and not schedule.prefilling:
            return False
        step = self._builder.build(schedule, self.scheduler.take_freed_rows())
        self._in_flight.append(step)
        if not (self._runs_ahead and len(self._in_flight) > 1):  # Otherwise the grammars lack a token.
            step.start_bitmask(self._grammar_thread)
        try:
            step.wait = self.runner.start(step.message)
        except Exception as error:
            self._fail(step, error, output)
            return False
        return True

    def _finish_step(self, step: Step, output: StepOutput) -> None:
        """Wait for the end of a step, and update its requests."""
        try:
            self._sample(step)
            result = step.wait()
        except Exception as error:
            self._fail(step, error, output)
        else:
            self._update_from_output(step, result, output)

    def _sample(self, step: Step) -> None:
        """Wait for the step's grammar bitmask and start its sampling, unless that has been started."""
        if step.awaits_bitmask:
            self.runner.sample(step.take_bitmask())

    def _fail(self, step: Step, error: Exception, output: StepOutput) -> None:
        """End the requests of a step in which the runner raised `error`, or raise it if it is fatal."""
        if isinstance(error, RunnerLost):
            raise error
        if step in self._in_flight:
            self._in_flight.remove(step)
        requests = [r for r in (*step.decoding, *step.chunks) if r.last_discarded_step < step.number]
        output.others += [self._finish(request, error=error) for request in requests]

    def _update_from_output(self, step: Step, result: RunnerOutput, output: StepOutput) -> None:
        """Update the requests of a finished step from its `result`, and report them in `output`."""
        token_ids: list[int] = result.token_ids.tolist()
        for sample, (request, token) in enumerate(zip(step.decoding, token_ids, strict=False)):
            if request.last_discarded_step >= step.number:
                continue
            position, sampling = request.num_tokens, request.sampling
            if (
                token < 0
                or token in sampling.stop_token_ids
                or not request.first_new_position < position < request.max_length - 1
                or sampling.logprobs is not None
                or request.hold_for_transfer
            ):
                output.others.append(self._update_request(step, request, 1, [token], result, sample))
                continue
            request.append(token)
            request.num_in_flight_tokens -= 1
            self._mark_computed(request, position)
            output.requests.append(request)
            output.token_ids.append(token)
        self.decoded_tokens += len(output.requests)
        sample, scored = len(step.decoding), 0
        for request, chunk in step.chunks.items():
            if request.last_discarded_step < step.number:
                sampled = token_ids[sample : sample + chunk.num_samples]
                update = self._update_request(step, request, len(chunk.token_ids), sampled, result, sample)
                _add_prompt_logprobs(update, chunk, result, scored)
                output.others.append(update)
            sample, scored = sample + chunk.num_samples, scored + len(chunk.scored_token_ids)

    def _update_request(
        self,
        step: Step,
        request: Request,
        num_tokens: int,
        sampled: list[int],
        result: RunnerOutput,
        sample: int,
    ) -> EngineCoreOutput:
        """Update a request for which `step` computed `num_tokens` tokens, and return its output.

        `sampled` is its part of the result's token ids, which starts at index `sample`. This appends the
        accepted draft tokens and the one after them, rolls back rejected drafts, caches new full blocks, and
        finishes the request if it has reached a stop condition. Otherwise a `hold_for_transfer` request that
        has its token becomes HELD_FOR_TRANSFER. If no token could be sampled, the request ends with an error.
        """
        if sampled and sampled[0] < 0:
            error = step.grammar_errors.get(request) or FloatingPointError("its logits are not finite")
            return self._finish(request, error=error)
        sampled = [token for token in sampled if token >= 0]
        start, end = request.num_computed_tokens, request.num_computed_tokens + num_tokens
        num_drafts = max(0, end - request.num_tokens)
        update = EngineCoreOutput(request, request.num_output_tokens, end)
        request.num_in_flight_tokens -= num_tokens
        self.prefilled_tokens += max(0, min(end, request.prompt_length) - start)
        if end >= request.num_tokens:
            self._append_output_tokens(request, sampled, update)
        if result.logprobs is not None and request.sampling.logprobs is not None:
            update.logprobs = result.logprobs.entries(sample, update.token_ids, request.sampling.logprobs)
        if self._speculation and num_drafts:
            self.num_draft_tokens += num_drafts
            self.num_accepted_tokens += len(sampled) - 1
            request.draft_length = next_draft_length(
                request.draft_length, num_drafts, len(sampled) - 1, self._speculation
            )
            update.num_computed_tokens = self.kv_cache_manager.roll_back_rejected_drafts(
                request, request.num_tokens - 1, end
            )
        if update.num_computed_tokens > start:
            self._mark_computed(request, update.num_computed_tokens)
        # A transfer carries exactly one token, and the state just before that token. So if a drain asked for
        # the hold while drafts or a later step were in flight, the request runs one more step first.
        can_transfer = update.token_ids and not num_drafts and not request.num_in_flight_tokens
        if update.finish_reason:
            # A normal completion needs the same clean-up as a cancellation: `abort` only marks the request
            # FINISHED and frees its pages. The caller learns the finish reason from `update`.
            self.abort(request)
        elif request.hold_for_transfer and can_transfer:
            update.held_for_transfer = True
            self.scheduler.set_status(request, RequestStatus.HELD_FOR_TRANSFER)
        return update

    def _mark_computed(self, request: Request, num_computed_tokens: int) -> None:
        """Advance the request's `num_computed_tokens`, and cache any blocks that this fills."""
        if num_computed_tokens // BLOCK_TOKENS == request.num_full_blocks:
            request.num_computed_tokens = num_computed_tokens
            return
        if request.pending_state_checkpoints:  # Once its slot is in the cache, a waiting request may take it.
            self.scheduler.retry_admission()
        self.kv_cache_manager.mark_computed(request, num_computed_tokens)
        self.scheduler.on_progress(request)

    def _append_output_tokens(self, request: Request, tokens: list[int], update: EngineCoreOutput) -> None:
        """Append the sampled tokens up to the first stop token, and set any finish reason.

        The stop token is appended too. It ends the request only if at least `min_tokens` tokens precede it.
        """
        sampling = request.sampling
        for token in tokens:
            # The token of a KV transfer is sampled as part of prefill, and does not count as decoded.
            self.decoded_tokens += not request.hold_for_transfer
            request.append(token)
            update.token_ids.append(token)
            if token in sampling.stop_token_ids and request.num_output_tokens > sampling.min_tokens:
                update.finish_reason = "stop"
                return
        if request.num_tokens >= request.max_length:
            update.finish_reason = "length"

    def _finish(
        self, request: Request, finish_reason: FinishReason | None = None, error: Exception | None = None
    ) -> EngineCoreOutput:
        """End a request without new tokens, and return the output that reports why."""
        update = EngineCoreOutput(request, request.num_output_tokens, request.num_computed_tokens)
        update.finish_reason, update.error = finish_reason, error
        self.abort(request)
        return update


def _add_prompt_logprobs(update: EngineCoreOutput, chunk: Chunk, result: RunnerOutput, first: int) -> None:
    """Put the chunk's prompt logprobs, which start at index `first` of the result's, into `update`."""
    request = update.request
    if result.prompt_logprobs is not None and len(chunk.scored_token_ids):
        token_ids, alternatives = chunk.scored_token_ids.tolist(), request.sampling.prompt_logprobs or 0
        update.prompt_logprobs = result.prompt_logprobs.entries(first, token_ids, alternatives)
        update.prompt_logprobs_offset = chunk.first_scored + 1
        request.pending_prompt_logprobs = request.pending_prompt_logprobs[len(token_ids) :]
