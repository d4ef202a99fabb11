"""The step loop: schedule, run, settle. It is synchronous and belongs to one thread."""

from collections import deque
from collections.abc import Callable, Iterable
from collections.abc import Sequence as Values
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

from daybreak_core.errors import RequestError
from daybreak_core.settings import Speculation
from daybreak_engine.runner.ngram_proposer import guess, next_allowance
from daybreak_engine.scheduler.kv_cache_manager import SNAPSHOT_STRIDE, CacheListener, StateCache
from daybreak_engine.scheduler.request import FinishReason, Request, Sequence, Stage, Tail, Update
from daybreak_engine.scheduler.scheduler import Scheduler
from daybreak_engine.scheduler.step import (
    Chunk,
    ChunkResult,
    ImageEmbeddings,
    Logprobs,
    Masks,
    Runner,
    RunnerLost,
)


@dataclass
class Reply:
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[Logprobs] = field(default_factory=list)
    prompt_logprobs: list[Logprobs] = field(default_factory=list)  # From position 1.
    finish_reason: FinishReason | None = None
    cached_tokens: int = 0

    def extend(self, update: Update) -> None:
        if update.error:
            raise update.error
        self.token_ids += update.token_ids
        self.logprobs += update.logprobs
        self.prompt_logprobs += update.prompt_logprobs
        self.finish_reason = update.finish_reason
        self.cached_tokens = update.sequence.cached_tokens or 0


class Engine:
    """Runs sequences on a runner that was built for the same limits.

    `on_admit` hears of a sequence as soon as it has its pages, before the step that follows. By
    then it is either LOADING, or RUNNING and perhaps held up by `missing_images`.
    """

    def __init__(
        self,
        runner: Runner,
        *,
        max_model_len: int,
        max_num_seqs: int,
        max_num_batched_tokens: int,
        snapshot_stride: int = SNAPSHOT_STRIDE,
        speculation: Speculation | None = None,
        on_admit: Callable[[Sequence], None] = lambda sequence: None,
        on_cache_change: CacheListener = lambda kind, key, present: None,
    ) -> None:
        self.runner = runner
        self.max_model_len = max_model_len
        self.cache = StateCache(runner, snapshot_stride, on_cache_change)
        self.scheduler = Scheduler(self.cache, max_num_seqs, max_num_batched_tokens, on_admit)
        self.prefilled_tokens = 0
        self.decoded_tokens = 0
        self.guessed_tokens = 0
        self.confirmed_tokens = 0
        self.isolated: Sequence | None = None  # It shares its steps with no other sequence.
        self._in_flight: deque[tuple[dict[Sequence, Chunk], Callable[[], list[ChunkResult]]]] = deque()
        self._speculation, self._token_budget = speculation, max_num_batched_tokens
        # One thread, so that a guide sees its reply grow in order. It starts with the first mask.
        self._masker = ThreadPoolExecutor(1, "masks")

    def generate(self, requests: Iterable[Request]) -> list[Reply]:
        """Run the requests together to their ends, on an engine that has no others."""
        replies = {self.prepare(request): Reply() for request in requests}
        try:
            for sequence in replies:
                self.add(sequence)
            while self.has_work:
                for update in self.step():
                    replies[update.sequence].extend(update)
            if any(sequence.stage is not Stage.DONE for sequence in replies):
                raise ValueError("A request cannot finish: it is parked, or an image has no rows.")
        finally:
            for sequence in replies:
                self.abort(sequence)
        return list(replies.values())

    def prepare(self, request: Request) -> Sequence:
        """Check and hash a request. Any thread may call this."""
        length = len(request.token_ids)
        if not length:
            raise RequestError("The prompt is empty. Give it at least one token.", param="prompt")
        for limit, holder, flag in (
            (self.max_model_len, "context", "--max-model-len"),
            (self.cache.capacity, "KV cache", "--kv-cache-memory-bytes"),
        ):
            if length > limit:
                raise RequestError(
                    f"The prompt has {length} tokens, but this worker's {holder} holds only {limit}. "
                    f"Shorten it or raise {flag}.",
                    param="prompt",
                    code="context_length_exceeded",
                )
        return Sequence(request, self.runner.fingerprint)

    def add(self, sequence: Sequence, *, load: bool = False) -> None:
        """With `load`, it is given pages and waits for `load_block`s, then `take_over` or `end_load`."""
        sequence.load = load
        self.scheduler.add(sequence)

    def abort(self, sequence: Sequence) -> None:
        """Release whatever it holds, at any stage. Its finished blocks stay cached."""
        if sequence.stage is not Stage.DONE:
            self.scheduler.move(sequence, Stage.DONE)

    # State that arrives for a sequence that is no longer loading is dropped: its pages are another's.

    def load_block(self, sequence: Sequence, data: bytes | memoryview) -> None:
        if sequence.stage is Stage.LOADING:
            self.cache.write_block(sequence, data)
            self.scheduler.note_progress(sequence)

    def load_snapshot(self, sequence: Sequence, key: bytes, data: bytes | memoryview) -> None:
        if sequence.stage is Stage.LOADING:
            self.cache.write_snapshot(sequence, key, data)

    def take_over(self, sequence: Sequence, tail: Tail, token: int) -> None:
        """All full blocks are loaded. Go on from `token`, which the other engine drew."""
        if sequence.stage is Stage.LOADING:
            self.cache.write_tail(sequence, tail)
            sequence.unscored = range(0)
            sequence.append(token)
            self.scheduler.move(sequence, Stage.RUNNING)

    def unload(self, sequence: Sequence) -> None:
        """Give its pages back, until it is added again. What arrived stays cached."""
        if sequence.stage is Stage.LOADING:
            self.scheduler.move(sequence, Stage.NEW)

    def end_load(self, sequence: Sequence) -> None:
        """Whatever arrived is in the cache, so the sequence starts as any other, from its longest hit."""
        if sequence.stage is Stage.LOADING:
            self.scheduler.move(sequence, Stage.WAITING)

    @property
    def has_work(self) -> bool:
        return self.scheduler.has_work or bool(self._in_flight)

    def step(self) -> list[Update]:
        """Start a step, and settle the oldest unless a pipeline has room for more."""
        outgrown = [s for s in self.scheduler.running if s.length > self.cache.capacity]
        updates = [self._end(sequence, finish_reason="length") for sequence in outgrown]
        shares = self.scheduler.schedule(self.runner.depth)
        if self.isolated and self.isolated in shares:
            shares = {self.isolated: shares[self.isolated]}
        chunks, spare = {}, self._token_budget - sum(shares.values())
        for sequence, tokens in shares.items():
            chunks[sequence] = sequence.in_flight = self._chunk(
                sequence, tokens, self._guess(sequence, spare)
            )
            spare -= chunks[sequence].guesses
        try:
            if chunks:
                self._in_flight.append((chunks, self.runner.start(list(chunks.values()))))
            if not self._in_flight or (chunks and len(self._in_flight) < self.runner.depth):
                return updates
            chunks, wait = self._in_flight.popleft()
            results = wait()
        except RunnerLost:
            raise
        except Exception as error:
            return updates + [
                self._end(s, error=error) for s, chunk in chunks.items() if s.in_flight is chunk
            ]
        settled = zip(chunks.items(), results, strict=True)
        return updates + [
            self._settle(s, chunk, result) for (s, chunk), result in settled if s.in_flight is chunk
        ]

    def _guess(self, sequence: Sequence, budget: int) -> Values[int]:
        is_decoding = sequence.computed == sequence.length - 1 and sequence.reply_length and not sequence.park
        if not self._speculation or not is_decoding:
            return ()
        most = min(
            sequence.guess_allowance,
            self._speculation.num_speculative_tokens,
            budget,
            self._room(sequence) - 1,
        )
        guesses: list[int] = guess(sequence.tokens, self._speculation, most).tolist() if most > 0 else []
        return guesses[: self.cache.make_room_for_guesses(sequence, len(guesses))]

    def _chunk(self, sequence: Sequence, tokens: int, guesses: Values[int]) -> Chunk:
        start, end = sequence.computed, sequence.computed + tokens + len(guesses)
        sample = end >= sequence.length and self._room(sequence) > 0
        return Chunk(
            tokens=sequence.followed_by(guesses) if guesses else sequence.tokens,
            prompt_length=sequence.prompt_length,
            start=start,
            end=end,
            pages=sequence.pages,
            slot=sequence.slot,
            sampling=sequence.sampling,
            sample=sample,
            guesses=len(guesses),
            masks=self._masks(sequence, guesses) if sample else None,
            score=bool(sequence.unscored) and end > sequence.unscored.start,
            images=[
                ImageEmbeddings(image.positions, image.rows)
                for image in sequence.images
                if image.rows is not None and image.positions[-1] >= start and image.positions[0] < end
            ],
            grids=sequence.grids,
        )

    def _masks(self, sequence: Sequence, guesses: Values[int]) -> Future[Masks] | None:
        if sequence.guide is None:
            return None
        return self._masker.submit(sequence.guide.masks, sequence.tokens[sequence.prompt_length :], guesses)

    def _settle(self, sequence: Sequence, chunk: Chunk, result: ChunkResult) -> Update:
        if chunk.sample and not result.tokens:
            fault = chunk.masks and chunk.masks.exception()
            error = RuntimeError(fault) if fault else FloatingPointError("its logits are not finite")
            return self._end(sequence, error=(sequence.guide and sequence.guide.error) or error)
        update, sequence.in_flight = Update(sequence, sequence.reply_length, chunk.end), None
        self.prefilled_tokens += max(0, min(chunk.end, sequence.prompt_length) - chunk.start)
        if chunk.score:  # After a preemption, the chunk may begin with positions already reported.
            update.prompt_logprobs = result.prompt_logprobs[sequence.unscored.start - chunk.start :]
            update.prompt_logprobs_offset = sequence.unscored.start + 1
            sequence.unscored = sequence.unscored[len(update.prompt_logprobs) :]
        if chunk.end >= sequence.length:
            self._extend(sequence, result, update)
        if self._speculation and chunk.guesses:
            right = len(result.tokens) - 1
            self.guessed_tokens += chunk.guesses
            self.confirmed_tokens += right
            sequence.guess_allowance = next_allowance(
                sequence.guess_allowance, chunk.guesses, right, self._speculation
            )
            update.computed = self.cache.settle_guesses(sequence, sequence.length - 1, chunk.end)
        if update.computed > sequence.computed:
            self.cache.advance(sequence, update.computed)
            self.scheduler.note_progress(sequence)
        if update.finish_reason:
            self.abort(sequence)
        elif sequence.park and update.token_ids and not chunk.guesses:  # A drain may find them in flight.
            update.parked = True
            self.scheduler.move(sequence, Stage.PARKED)
        return update

    def _extend(self, sequence: Sequence, result: ChunkResult, update: Update) -> None:
        """Append the drawn tokens, as far as the reply goes."""
        sampling = sequence.sampling
        for token in result.tokens:
            self.decoded_tokens += not sequence.park  # The engine that takes over does the decoding.
            sequence.append(token)
            update.token_ids.append(token)
            if token in sampling.stop_token_ids and sequence.reply_length > sampling.min_tokens:
                update.finish_reason = "stop"
                break
        update.logprobs += result.logprobs[: len(update.token_ids)]
        if not update.finish_reason and self._room(sequence) <= 0:
            update.finish_reason = "length"

    def _room(self, sequence: Sequence) -> int:
        """How many more tokens its reply may have."""
        return min(sequence.sampling.max_tokens - sequence.reply_length, self.max_model_len - sequence.length)

    def _end(
        self, sequence: Sequence, finish_reason: FinishReason | None = None, error: Exception | None = None
    ) -> Update:
        update = Update(sequence, sequence.reply_length, sequence.computed)
        update.finish_reason, update.error = finish_reason, error
        self.abort(sequence)
        return update
