"""Turns the scheduler's choice of requests into a step for the runner, and keeps its record while it runs."""

from collections.abc import Callable
from concurrent.futures import Executor, Future
from dataclasses import dataclass, field

import numpy as np

from daybreak_core.errors import RequestError
from daybreak_core.settings import Speculation
from daybreak_engine.scheduler.kv_cache_manager import KVCacheManager
from daybreak_engine.scheduler.ngram_proposer import propose_drafts
from daybreak_engine.scheduler.request import Request
from daybreak_engine.scheduler.scheduler import Schedule
from daybreak_engine.scheduler.step import (
    NO_INTS,
    NO_PAGES,
    Chunk,
    GrammarBitmask,
    ImageEmbeddings,
    Int32s,
    NewRow,
    RunnerOutput,
    SchedulerOutput,
    images_between,
)
from daybreak_engine.scheduler.structured_output import allows_only


@dataclass(eq=False, slots=True)
class Step:
    """Records a step in flight: which request each part of it belongs to, and its grammar bitmask."""

    number: int  # The step still counts for a request whose `last_discarded_step` is lower.
    message: SchedulerOutput
    decoding: list[Request]  # The requests of `message.decoding`.
    chunks: dict[Request, Chunk]
    with_grammar: list[Request]  # The requests of `message.masked_samples`.
    wait: Callable[[], RunnerOutput] = field(init=False)  # What `Runner.start` returned.
    # Why no token can be sampled under a request's bitmask.
    grammar_errors: dict[Request, Exception] = field(default_factory=dict)
    _bitmask: Future[GrammarBitmask] | None = None

    @property
    def has_drafts(self) -> bool:
        return any(chunk.num_samples > 1 for chunk in self.chunks.values())

    @property
    def awaits_bitmask(self) -> bool:
        return self._bitmask is not None

    def start_bitmask(self, thread: Executor) -> None:
        """Start computing the grammar bitmask on `thread`, unless there is none or that has been started.

        The requests must have all their tokens from earlier steps.
        """
        if self.with_grammar:
            outputs = {request: request.tokens[request.prompt_length :] for request in self.with_grammar}
            self._bitmask, self.with_grammar = thread.submit(self._compute_bitmask, outputs), []

    def take_bitmask(self) -> GrammarBitmask:
        """Wait for the bitmask that `start_bitmask` started, and return it."""
        assert self._bitmask is not None
        future, self._bitmask = self._bitmask, None
        return future.result()

    def _compute_bitmask(self, outputs: dict[Request, Int32s]) -> GrammarBitmask:
        """Return a row for each masked sample, given each request's output so far.

        A row that a grammar does not give allows no token, so its sample fails.
        """
        bitmask, first = np.empty((0, 0), np.uint8), 0
        for request, output in outputs.items():
            matcher, chunk = request.grammar_matcher, self.chunks.get(request)
            assert matcher is not None
            if not first:
                bitmask = np.zeros((len(self.message.masked_samples), matcher.bitmask_bytes), np.uint8)
            drafts = chunk.draft_token_ids if chunk else []
            try:
                if request.last_discarded_step < self.number:
                    rows = matcher.compute_bitmask(output, drafts)
                    if len(rows):
                        bitmask[first : first + len(rows)] = rows
                        if error := _min_tokens_conflict(request, len(output), rows):
                            self.grammar_errors[request] = error
                    elif error := matcher.error:
                        self.grammar_errors[request] = error
            except Exception as fault:  # It ends only this request.
                self.grammar_errors[request] = matcher.error or RuntimeError(fault)
            first += len(drafts) + 1
        return bitmask


class StepBuilder:
    """Builds each step's `SchedulerOutput`, and counts the step's tokens as in flight.

    The runner learns of a request's row and pages in the first step that needs them. If a step fails, only
    its own requests have therefore missed anything.
    """

    def __init__(self, kv_cache: KVCacheManager, token_budget: int, speculation: Speculation | None) -> None:
        self._kv_cache, self._token_budget, self._speculation = kv_cache, token_budget, speculation

    def build(self, schedule: Schedule, freed_rows: list[int]) -> Step:
        """Build the step for `schedule`. Draft tokens get only the budget that the scheduler left unused."""
        requests = [*schedule.decoding, *schedule.prefilling]
        if self._kv_cache.slots.size:
            for request in requests:
                self._kv_cache.checkpoint_before_next_step(request)
        drafts = self._propose_drafts(schedule) if self._speculation else {}
        decoding: list[Request] = []
        columns: list[int] = []
        chunks: dict[Request, Chunk] = {}
        for request in schedule.decoding:
            position = request.num_computed_tokens + request.num_in_flight_tokens
            if request in drafts:
                token_ids = np.array([request.input_token(position), *drafts[request]], np.int32)
                chunks[request] = Chunk(request.row, request.slot or 0, position, token_ids, len(token_ids))
            elif request.prompt_length <= position < request.max_length - 1:
                decoding.append(request)
                columns += (request.row, request.slot or 0, position, request.input_token(position))
                request.num_in_flight_tokens += 1
            else:
                chunks[request] = _prefill_chunk(request, 1)
        for request, num_tokens in schedule.prefilling.items():
            chunks[request] = _prefill_chunk(request, num_tokens)
        for request, chunk in chunks.items():
            request.num_in_flight_tokens += len(chunk.token_ids)
        grown = [request for request in requests if len(request.pages) > request.num_sent_pages]
        masked = _masked_samples(decoding, chunks)
        message = SchedulerOutput(
            freed_rows,
            [_new_row(request) for request in grown if not request.num_sent_pages],
            _take_new_pages(grown) if grown else NO_PAGES,
            np.array(columns, np.int32).reshape(-1, 4).T,
            list(chunks.values()),
            [sample for samples in masked.values() for sample in samples],
        )
        return Step(schedule.number, message, decoding, chunks, list(masked))

    def _propose_drafts(self, schedule: Schedule) -> dict[Request, list[int]]:
        """Return the draft tokens of those decoding requests that get any, and reserve KV space for them."""
        assert self._speculation is not None
        budget = self._token_budget - len(schedule.decoding) - sum(schedule.prefilling.values())
        drafts = {}
        for request in schedule.decoding:
            position = request.next_position
            room = min(budget, request.max_length - position - 2)
            max_drafts = min(request.draft_length, self._speculation.num_speculative_tokens, room)
            if max_drafts <= 0 or position < request.prompt_length or request.hold_for_transfer:
                continue
            # A request that runs ahead needs a guess at its placeholder too, for the drafts to follow.
            unseen = position + 1 - request.num_tokens
            guess = propose_drafts(
                request.tokens, request.ngram_index, self._speculation, unseen + max_drafts
            )
            if len(guess) and (count := self._kv_cache.allocate_for_drafts(request, max_drafts)):
                drafts[request] = guess[unseen : unseen + count].tolist()
                budget -= count
        return drafts


def _min_tokens_conflict(
    request: Request, num_output_tokens: int, rows: GrammarBitmask
) -> RequestError | None:
    """Return the error for a request whose bitmask allows only stop tokens, while `min_tokens` bans those.

    Only the first row matters. A sample that fails after a draft token is taken again in the next step.
    """
    sampling = request.sampling
    if num_output_tokens >= sampling.min_tokens or not allows_only(rows[0], sampling.stop_token_ids):
        return None
    return RequestError(
        f"After {num_output_tokens} tokens, the reasoning budget or the grammar allows only a stop token, "
        f"which `min_tokens` forbids. Lower `min_tokens` to {num_output_tokens}, or remove that stop token.",
        param="min_tokens",
    )


def _prefill_chunk(request: Request, num_tokens: int) -> Chunk:
    """Return the chunk that computes the request's next `num_tokens` tokens."""
    start, tokens = request.next_position, request.tokens
    end = start + num_tokens
    samples = request.num_tokens == end < request.max_length
    chunk = Chunk(request.row, request.slot or 0, start, tokens[start:end], int(samples))
    if pending := request.pending_prompt_logprobs:
        # After a preemption, the chunk may begin with positions that were already reported.
        chunk.first_scored = max(start, pending.start)
        chunk.scored_token_ids = tokens[chunk.first_scored + 1 : min(end, pending.stop) + 1]
    if request.images:
        images = [ImageEmbeddings(i.positions, i.rows) for i in request.images if i.rows is not None]
        chunk.images = images_between(images, start, end)
    return chunk


def _new_row(request: Request) -> NewRow:
    token_ids = request.tokens if request.sampling.has_penalties else NO_INTS
    return NewRow(request.row, request.sampling, request.prompt_length, token_ids, request.grids)


def _take_new_pages(requests: list[Request]) -> Int32s:
    """Return the page table entries of `requests` that the runner lacks, and count them as sent."""
    rows: list[int] = []
    indices: list[int] = []
    pages: list[int] = []
    for request in requests:
        sent, request.num_sent_pages = request.num_sent_pages, len(request.pages)
        rows += [request.row] * (len(request.pages) - sent)
        indices += range(sent, len(request.pages))
        pages += request.pages[sent:]
    return np.array([rows, indices, pages], np.int32)


def _masked_samples(decoding: list[Request], chunks: dict[Request, Chunk]) -> dict[Request, range]:
    """Return the indices of the samples of each request that a grammar or a reasoning budget may restrict.

    The step's tokens must already count as in flight.
    """

    def is_masked(request: Request) -> bool:
        matcher = request.grammar_matcher
        return matcher is not None and matcher.may_restrict(request.next_position - request.prompt_length)

    masked = {r: range(n, n + 1) for n, r in enumerate(decoding) if r.grammar_matcher and is_masked(r)}
    first = len(decoding)
    for request, chunk in chunks.items():
        if chunk.num_samples and is_masked(request):
            masked[request] = range(first, first + chunk.num_samples)
        first += chunk.num_samples
    return masked
