"""Runs one step of a model on one device: prepare the inputs, run the forward pass, and sample.

A step that samples at each of its tokens, such as a decode step, is captured as a graph the first time that
its shape occurs, and replayed afterwards. Steps with prefill chunks or images, large steps with draft tokens,
and all steps under --enforce-eager run eagerly.

`scheduler.step.Runner` documents the interface.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import islice

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from daybreak_core.architectures.description import Model
from daybreak_core.sampling_params import SamplingParams
from daybreak_core.settings import Settings
from daybreak_core.telemetry.metrics import peak_memory_bytes
from daybreak_engine.kv_cache.capacity import addressable_pages, plan_capacity
from daybreak_engine.kv_cache.device_pools import DevicePools
from daybreak_engine.kv_cache.mapped_pools import mapped_token_bytes
from daybreak_engine.kv_cache.memory_claims import MemoryClaims
from daybreak_engine.kv_cache.pools import slot_bytes, token_bytes
from daybreak_engine.layers.expert_load import ExpertLoad
from daybreak_engine.runner.forward import PipelineStage
from daybreak_engine.runner.input_buffers import InputBuffers
from daybreak_engine.runner.sampler import Logits, logprobs_of, sample
from daybreak_engine.scheduler.step import RunnerOutput, RunnerUsage, ScheduledRequest
from daybreak_engine.weights.loader import LoadedModel, load_model
from kvstore.keys import BLOCK_TOKENS

# Prompt logprobs need the logits of every position. They are computed this many rows at a time.
LOGIT_ROWS = 64
# A step with draft tokens is captured only up to this many requests. Such steps come in many shapes, and
# Python's overhead matters less as they grow.
MAX_CAPTURED_DRAFT_REQUESTS = 4
PADDING_MULTIPLE = 8


class ModelRunner:
    """Owns a loaded model and its KV cache on one device, and executes scheduled batches on them.

    Construction sizes and allocates the KV cache. On an accelerator, a profile run first measures the memory
    that steps need. On the CPU, the size depends on how much memory the host's other workers have reserved.
    """

    ranks, depth, communication_seconds = 1, 1, 0.0
    num_pages: int
    num_slots: int

    def __init__(self, loaded: LoadedModel, settings: Settings, model: Model) -> None:
        self._network = PipelineStage(loaded.network, loaded.ops, loaded.placement)
        self._ops, self._eager = loaded.ops, settings.enforce_eager
        context_ranks = loaded.placement.context.size
        ops, layout, dtype = loaded.ops, loaded.state.layout, loaded.numerics.kv_dtype
        self._samples = loaded.placement.samples
        self.fingerprint = loaded.fingerprint
        self.device, self.backend = str(ops.device), ops.name
        # With decode context parallelism, each rank of the group holds a part of every page.
        self.page_tokens = ops.page_tokens * context_ranks
        self.block_bytes = BLOCK_TOKENS * token_bytes(layout, dtype)
        self.state_checkpoint_bytes = slot_bytes(layout)
        longest = -(-model.max_model_len // self.page_tokens)
        max_rows, sequences = settings.max_num_batched_tokens, settings.max_num_seqs
        self._max_padded_size = min(max_rows, sequences)
        self._logits = torch.empty(
            max(sequences, LOGIT_ROWS), model.architecture.vocab_size, device=ops.device
        )
        self._experts = ExpertLoad(ops, loaded.routers, max_rows)
        self._decode_steps: dict[tuple[int, int], Callable[[], None]] = {}

        def allocate(pages: int, slots: int) -> None:
            self.num_pages, self.num_slots = pages, slots
            # One extra page and slot absorb the writes of padding, and of tokens whose KV other ranks hold.
            spare = int(ops.pads_steps or context_ranks > 1)
            self.kv = self._pools = ops.pools(layout, dtype, pages + spare, slots + spare)
            state, is_host, mrope = self._pools.tensors, ops.accelerator is None, model.architecture.mrope
            self._inputs = InputBuffers(max_rows, sequences, longest, state, ops.device, is_host, mrope)

        memory, page_bytes = None, ops.page_tokens * token_bytes(layout, dtype)
        if ops.accelerator:
            steps = profile_run_steps(max_rows, sequences, model.max_model_len, self.page_tokens)
            allocate(-(-max(spans[-1].stop for spans in steps) // self.page_tokens), 1)
            memory = ops.accelerator.measure(lambda: self._profile_run(steps))
            if isinstance(self._pools, DevicePools):
                page_bytes += self._pools.extra_page_bytes
        in_file = ops.page_tokens * mapped_token_bytes(layout, dtype) if settings.latent_pool_dir else 0
        sizes = memory, page_bytes, self.state_checkpoint_bytes, longest, in_file
        if ops.accelerator:
            capacity = plan_capacity(settings, *sizes)
        else:
            weights = loaded.weight_bytes
            with MemoryClaims(settings.cache_dir, loaded.fingerprint.hex()[:16]) as claims:
                others = claims.claimed_by_others
                capacity = plan_capacity(settings, *sizes, weight_bytes=weights, claimed_by_others=others)
                pool = capacity.pages * (page_bytes - in_file) + capacity.slots * self.state_checkpoint_bytes
                claims.claim(self, weights, pool)
        allocate(
            addressable_pages(capacity.pages, layout, ops.page_tokens, ops.largest_state), capacity.slots
        )

    @property
    def fallbacks(self) -> Sequence[str]:
        return self._ops.fallbacks

    def usage(self) -> RunnerUsage:
        device_bytes = self._ops.accelerator.peak_bytes if self._ops.accelerator else None
        return RunnerUsage(peak_memory_bytes(), device_bytes, self._experts.layers, self._experts.read())

    def start(self, scheduled_requests: Sequence[ScheduledRequest]) -> Callable[[], list[RunnerOutput]]:
        """Run the step to completion, and return a function that returns its outputs."""
        outputs = self.run(scheduled_requests)
        return lambda: outputs

    def run(self, scheduled_requests: Sequence[ScheduledRequest]) -> list[RunnerOutput]:
        """Run the forward pass, and return each request's sampled tokens and logprobs.

        With several ranks, only the rank that samples may call this. The others call `logits`.
        """
        logits = self.logits(scheduled_requests)
        return [_sample_request(scheduled, logits) for scheduled in scheduled_requests]

    def logits(self, scheduled_requests: Sequence[ScheduledRequest]) -> Iterator[Logits]:
        """Run the forward pass, and return an iterator over logits vectors, as numpy arrays.

        There is one vector for each position that is sampled or needs a prompt logprob, in batch order. A
        vector is valid only until the iterator advances. The vectors may be computed lazily, by collectives,
        so every rank must exhaust the iterator. It yields nothing on a rank that does not sample.
        """
        rows = sum(scheduled.end - scheduled.start for scheduled in scheduled_requests)
        images = self._inputs.image_rows(scheduled_requests)
        wanted = _rows_needing_logits(scheduled_requests)
        self._experts.set_num_tokens(rows)
        num_sampled = sum(
            scheduled.num_draft_tokens + 1 for scheduled in scheduled_requests if scheduled.sample
        )
        is_capturable = rows == len(scheduled_requests) or (
            len(scheduled_requests) <= MAX_CAPTURED_DRAFT_REQUESTS and rows <= LOGIT_ROWS
        )
        if rows == num_sampled == len(wanted) and is_capturable and images is None and not self._eager:
            padding = self._padding(rows) if self._ops.pads_steps and rows == len(scheduled_requests) else []
            self._inputs.fill([*scheduled_requests, *padding])
            return self._copy_to_host(
                self._run_captured(rows + len(padding), len(scheduled_requests) + len(padding))[:rows]
            )
        self._inputs.fill(scheduled_requests)
        hidden = self._network.forward(self._inputs.batch(rows, len(scheduled_requests), images), wanted)
        self._experts.count()
        # Finish all KV writes: once the step returns, other threads may copy its blocks.
        if self._ops.accelerator:
            self._ops.accelerator.synchronize()
        return self._compute_logits(hidden)

    def _profile_run(self, steps: Sequence[Sequence[range]]) -> None:
        """Run forward passes on dummy tokens, in the batch shapes that `profile_run_steps` returned.

        The caller measures their peak memory. They also reveal which operators fall back to the reference
        backend.
        """
        size, pages = self.page_tokens, np.arange(self.num_pages, dtype=np.int32)
        tokens = np.arange(len(pages) * size, dtype=np.int32) % self._logits.shape[1]
        for spans in steps:
            scheduled_requests = []
            for span in spans:
                page, start = divmod(span.start, size)
                positions = range(start, start + len(span))
                scheduled_requests.append(_dummy_request(tokens[page * size :], positions, pages[page:], 0))
            self._inputs.fill(scheduled_requests)
            rows = sum(map(len, spans))
            hidden = self._network.forward(self._inputs.batch(rows, len(spans)))
            if rows > len(spans):
                list(self._compute_logits(hidden[:LOGIT_ROWS]))
            elif self._network.is_last:  # A decode step computes all its logits at once.
                self._network.compute_logits(hidden)
            self._experts.count()

    def _padding(self, sequences: int) -> list[ScheduledRequest]:
        """Return dummy one-token requests that pad a decode step to 1, 2, 4 or a multiple of 8 requests.

        Padding limits the number of graphs to capture, and stops at the largest batch that the settings
        allow. `sequences` is the number of real requests. The dummies write their KV to a spare page, each at
        a different position, because kernels may require distinct write addresses.
        """
        padded = sequences + -sequences % (
            PADDING_MULTIPLE if sequences > 4 else 1 << (sequences - 1).bit_length()
        )
        tokens, page = np.zeros(PADDING_MULTIPLE, np.int32), np.array([self.num_pages], np.int32)
        count = min(padded, self._max_padded_size) - sequences
        return [_dummy_request(tokens, range(n, n + 1), page, self.num_slots) for n in range(count)]

    def _run_captured(self, rows: int, sequences: int) -> Tensor:
        """Run a decode step of `rows` tokens and `sequences` requests as a graph, and return the logits.

        The inputs must already be in the input buffers. The first step of each shape is captured, and later
        steps of that shape replay the graph.
        """
        out = self._logits[:rows]
        if replay := self._decode_steps.get((rows, sequences)):
            replay()
        else:
            network, batch = self._network, self._inputs.batch(rows, sequences)

            def step() -> None:
                hidden = network.forward(batch)
                if network.is_last:
                    self._ops.copy(network.compute_logits(hidden), out)
                self._experts.count()

            self._decode_steps[rows, sequences] = self._ops.capture_graph(step)
        return out

    def _compute_logits(self, hidden: Tensor) -> Iterator[Logits]:
        """Yield each token's logits from the final hidden states, computing LOGIT_ROWS tokens at a time."""
        for first in range(0, len(hidden) if self._network.is_last else 0, LOGIT_ROWS):
            yield from self._copy_to_host(self._network.compute_logits(hidden[first : first + LOGIT_ROWS]))

    def _copy_to_host(self, logits: Tensor) -> Iterator[Logits]:
        """Wait for the device, copy `logits` to the host, and return an iterator over each token's logits.

        On a rank that does not sample, the iterator is empty.
        """
        if not self._samples and self._ops.accelerator:
            self._ops.accelerator.synchronize()
        return iter(logits.cpu().numpy() if self._samples else ())


def _dummy_request(
    tokens: NDArray[np.int32], positions: range, pages: NDArray[np.int32], slot: int
) -> ScheduledRequest:
    return ScheduledRequest(
        tokens, 0, positions.start, positions.stop, pages, slot, SamplingParams(0), sample=False
    )


def _prompt_logprob_positions(scheduled: ScheduledRequest) -> range:
    """Return the positions in this chunk whose logits are needed for prompt logprobs.

    The logits at position p give the logprob of prompt token p + 1. The range is empty if the request needs
    no prompt logprobs.
    """
    return range(
        scheduled.start,
        min(scheduled.end, scheduled.prompt_length - 1) if scheduled.needs_prompt_logprobs else 0,
    )


def _rows_needing_logits(scheduled_requests: Sequence[ScheduledRequest]) -> list[int]:
    """Return the batch indices of the tokens that need logits, for prompt logprobs or for sampling."""
    rows: list[int] = []
    first = 0
    for scheduled in scheduled_requests:
        rows += range(first, first + len(_prompt_logprob_positions(scheduled)))
        first += scheduled.end - scheduled.start
        if scheduled.sample:
            rows += range(first - 1 - scheduled.num_draft_tokens, first)
    return rows


def _sample_request(scheduled: ScheduledRequest, logits: Iterator[Logits]) -> RunnerOutput:
    """Take one request's logits vectors from `logits`, and return its prompt logprobs and sampled tokens.

    A draft token is accepted if it equals the token sampled at its position. After the first rejection, the
    request's remaining vectors are consumed without sampling. Sampling also stops at logits that are not
    finite, or where the grammar bitmask's rows end, so there may be no token at all.
    """
    params, prompt_positions = scheduled.sampling, _prompt_logprob_positions(scheduled)
    prompt_logprobs = [
        logprobs_of(row, int(scheduled.tokens[position + 1]), params.prompt_logprobs or 0)
        for position, row in zip(prompt_positions, islice(logits, len(prompt_positions)), strict=True)
    ]
    if not scheduled.sample:
        return RunnerOutput(prompt_logprobs=prompt_logprobs)
    tokens: list[int] = []
    logprobs = []
    first, bitmask = scheduled.end - scheduled.num_draft_tokens, scheduled.grammar_bitmask
    masks = list(bitmask.result()) if bitmask else [None] * (scheduled.num_draft_tokens + 1)
    for position in range(first, scheduled.end + 1):
        row = next(logits)
        is_reached = masks and tokens == scheduled.tokens[first:position].tolist()
        if is_reached and math.isfinite(row.max()):  # If no token is sampled, the engine fails this request.
            context = scheduled.tokens[:position]
            tokens.append(sample(row, context, scheduled.prompt_length, params, masks.pop(0)))
            if params.logprobs is not None:
                logprobs.append(logprobs_of(row, tokens[-1], params.logprobs))
    return RunnerOutput(tokens, logprobs, prompt_logprobs)


def load_runner(settings: Settings, model: Model) -> ModelRunner:
    """Load the language model's weights, and return a runner with its KV cache allocated."""
    return ModelRunner(load_model(settings, model, "text"), settings, model)


def profile_run_steps(max_rows: int, max_sequences: int, longest: int, page_tokens: int) -> list[list[range]]:
    """Return the batch shapes of the profile run, which measures peak memory before the KV cache is sized.

    There are up to four steps: the longest prefill chunk, `max_rows` tokens spread over `max_sequences`
    requests, the largest decode batch, and a single token. The shapes depend only on the settings, so all
    ranks run the same steps. `longest` is the model's context length.

    Each step is a list with one range for each request, which gives the KV cache positions of the request's
    tokens. The requests are packed into shared pages, because a page for each could take more memory than the
    step itself. A request's context reaches back only to the start of its first token's page.
    """
    sequences = min(max_sequences, max_rows)
    rows = min(max_rows, sequences * longest)
    evenly_split = [(rows + number) // sequences for number in range(sequences)]
    steps = []
    for counts in dict.fromkeys(map(tuple, ([min(max_rows, longest)], evenly_split, [1] * sequences, [1]))):
        spans, start = [], 0
        for count in counts:
            if start % page_tokens + count > longest:
                start += -start % page_tokens
            spans.append(range(start, start := start + count))
        steps.append(spans)
    return steps
