"""Runs the steps of a model on one device: update the persistent batch, run the forward pass, and sample.

A step is only enqueued on an accelerator. Its one host wait is for the download of the sampled token ids.

A step that samples after each of its tokens, such as a decode step, replays two graphs: the forward pass, and
the LM head with the sampling. An accelerator's graphs are captured at start-up. The CPU's cost no more than
an eager step, and are captured when their shape first occurs. Steps with prefill chunks or images, large
steps with draft tokens, and all steps under --enforce-eager run eagerly, as does sampling under a grammar.

`scheduler.step.Runner` documents the interface.
"""

import logging
import time
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, reduce
from operator import or_

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from daybreak_core.architectures.description import Model
from daybreak_core.settings import Settings
from daybreak_core.telemetry.metrics import peak_memory_bytes
from daybreak_engine.backends.sampling_inputs import (
    TOP_LOGPROBS,
    TOP_TOKEN_IDS,
    SamplingBatch,
    SamplingOptions,
)
from daybreak_engine.kv_cache.capacity import addressable_pages, plan_capacity
from daybreak_engine.kv_cache.device_pools import DevicePools
from daybreak_engine.kv_cache.mapped_pools import mapped_token_bytes
from daybreak_engine.kv_cache.memory_claims import MemoryClaims
from daybreak_engine.kv_cache.pools import slot_bytes, token_bytes
from daybreak_engine.layers.expert_load import ExpertLoad
from daybreak_engine.runner.forward import PipelineStage
from daybreak_engine.runner.persistent_batch import PersistentBatch, SequenceSpan, StepShape, step_of
from daybreak_engine.runner.sampler import PROMPT_LOGPROB_POSITIONS, Sampler, SamplerOutput
from daybreak_engine.runner.step_shapes import (
    MAX_CAPTURED_DRAFT_TOKENS,
    draft_shapes,
    is_worth_a_graph,
    padded_sizes,
    profile_run_steps,
)
from daybreak_engine.scheduler.step import (
    Chunk,
    GrammarBitmask,
    Int32s,
    LogprobsColumns,
    RunnerOutput,
    RunnerUsage,
    SchedulerOutput,
)
from daybreak_engine.staging import Download
from daybreak_engine.weights.loader import LoadedModel, load_model
from kvstore.keys import BLOCK_TOKENS

log = logging.getLogger(__name__)

_LOGPROBS = SamplingOptions.LOGPROBS.value  # An enum's operations are too slow for every step.


@dataclass(slots=True)
class _StartedStep:
    """Holds what a step's sampling needs from its forward pass, and then the download of its results."""

    samples: int  # Without the padding.
    has_drafts: bool
    masked_samples: Sequence[int]
    hidden: Tensor  # The final hidden states to sample from, with any padding.
    is_replayed: bool  # Whether `hidden` is the buffer that the graphs use.
    results: dict[str, Tensor]  # By their names in `RunnerOutput`.
    download: Download | None = None

    def wait(self) -> RunnerOutput:
        assert self.download is not None, "The step's sampling still waits for its bitmask"
        arrays, output = dict(zip(self.results, self.download.result(), strict=True)), RunnerOutput()
        if "token_ids" in arrays:
            output.token_ids = arrays["token_ids"][: self.samples]
        if "logprobs" in arrays:
            output.logprobs = _columns(arrays["logprobs"][: self.samples])
        if "prompt_logprobs" in arrays:
            output.prompt_logprobs = _columns(arrays["prompt_logprobs"])
        return output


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
        sequences, max_rows = settings.batch_limits
        self.is_asynchronous = ops.accelerator is not None
        speculation = settings.speculative_config
        max_drafts = speculation.num_speculative_tokens if speculation else 0
        self._max_samples = min(max_rows, sequences * (1 + max_drafts))
        self._padded_sizes = padded_sizes(min(max_rows, sequences)) if ops.pads_steps else []
        self._draft_shapes = draft_shapes(min(max_rows, model.max_model_len), sequences, max_drafts)
        self._vocab_size = model.architecture.vocab_size
        # The forward graphs leave their final hidden states here, for the sampling graphs.
        graph_tokens = min(max_rows, max(sequences, MAX_CAPTURED_DRAFT_TOKENS))
        self._hidden = torch.empty(graph_tokens, model.architecture.hidden_size, device=ops.device)
        self._sampler = (
            Sampler(ops, loaded.network.head, sequences, max_rows) if self._network.is_last else None
        )
        self._row_options = [0] * (sequences + 1)  # Each row's `SamplingOptions`.
        self._experts = ExpertLoad(ops, loaded.routers, max_rows)
        self._may_capture = not self._eager and not self.is_asynchronous
        self._forward_graphs: dict[StepShape, Callable[[], None]] = {}
        # A step leaves the processor's caches cold, so even a slice or a flag operation is worth keeping.
        self._hidden_view = cache(lambda size, hidden=self._hidden: hidden[:size])
        self._variants: dict[int, SamplingOptions] = {}
        self._sampling_graphs: dict[tuple[int, int], tuple[Callable[[], None], SamplerOutput]] = {}
        self._latest: _StartedStep | None = None

        def allocate(pages: int, slots: int) -> None:
            self.num_pages, self.num_slots = pages, slots
            # One extra page and slot absorb the writes of padding, and of tokens whose KV other ranks hold.
            spare = int(ops.pads_steps or context_ranks > 1)
            self.kv = self._pools = ops.pools(layout, dtype, pages + spare, slots + spare)
            state, mrope = self._pools.tensors, model.architecture.mrope
            context = loaded.placement.context.rank_in_group, context_ranks
            self._batch = PersistentBatch(
                max_rows, sequences, longest, state, ops.staging, mrope, (pages, slots), context
            )

        memory, page_bytes = None, ops.page_tokens * token_bytes(layout, dtype)
        if ops.accelerator:
            steps = profile_run_steps(max_rows, sequences, model.max_model_len, self.page_tokens)
            allocate(-(-max(spans[-1].stop for spans in steps) // self.page_tokens), 1)
            memory = ops.accelerator.measure(lambda: self._profile_run(steps, longest))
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
                claims.claim(self, weights, pool + (self._sampler.nbytes if self._sampler else 0))
        allocate(
            addressable_pages(capacity.pages, layout, ops.page_tokens, ops.largest_state), capacity.slots
        )

    @property
    def fallbacks(self) -> Sequence[str]:
        return self._ops.fallbacks

    def usage(self) -> RunnerUsage:
        device_bytes = self._ops.accelerator.peak_bytes if self._ops.accelerator else None
        return RunnerUsage(peak_memory_bytes(), device_bytes, self._experts.layers, self._experts.read())

    def start(self, step: SchedulerOutput) -> Callable[[], RunnerOutput]:
        """Enqueue a step, and return a function that waits for its output. Any thread may call that function.

        Every rank of a replica must start every step. Those of the last pipeline stage get equal outputs.
        """
        shape, results = StepShape.of(step), {}
        if sampler := self._sampler:
            for new in step.new_rows:
                options = sampler.set_row(new.row, new.sampling, new.token_ids, new.prompt_length)
                self._row_options[new.row] = options.value
        sampled, scored = _output_indices(step) if shape.samples < shape.tokens else (None, [])
        if scored:
            needed = np.union1d(sampled or [], scored).astype(np.int32)
            hidden, is_replayed = self._forward(step, shape, needed)
            if sampler:
                token_ids = np.concatenate([chunk.scored_token_ids for chunk in step.chunks])
                results["prompt_logprobs"] = sampler.prompt_logprobs(
                    self._take(hidden, needed.searchsorted(scored)), self._ops.staging.upload(token_ids)
                )
                hidden = self._take(hidden, needed.searchsorted(sampled)) if sampled else hidden[:0]
        else:
            hidden, is_replayed = self._forward(
                step, shape, None if sampled is None else np.array(sampled, np.int32)
            )
        has_drafts = bool(step.chunks) and any(chunk.num_samples > 1 for chunk in step.chunks)
        started = _StartedStep(shape.samples, has_drafts, step.masked_samples, hidden, is_replayed, results)
        self._latest = started
        if not (sampler and step.masked_samples):
            self.sample(None)
        return started.wait

    def sample(self, bitmask: GrammarBitmask | None) -> None:
        """Enqueue the sampling of the latest step, and the download of its results."""
        step, self._latest = self._latest, None
        assert step is not None
        if self._sampler and step.samples:
            rows = self._batch.sample_rows(step.samples)
            options = reduce(or_, map(self._row_options.__getitem__, rows))
            if (variant := self._variants.get(options)) is None:
                variant = self._variants[options] = self._sampler.variant(options)
            size, sampled = step.hidden.shape[0], None
            if step.is_replayed and bitmask is None and not step.has_drafts:
                sampled = self._replay_sampling(size, variant)
            if sampled is None:
                batch = self._batch.sampling_batch(
                    size, variant, step.has_drafts, step.masked_samples, bitmask
                )
                sampled = self._sampler.sample(step.hidden, batch)
            self._batch.keep_sampled_tokens(sampled.token_ids, rows)
            step.results["token_ids"] = sampled.token_ids
            if options & _LOGPROBS:
                step.results["logprobs"] = sampled.logprobs
        # Even with no results, the download's event tells when the step's KV has been written.
        step.download = self._ops.staging.download(*step.results.values())

    def logits(self, spans: Sequence[SequenceSpan], *, are_drafts: bool = False) -> Tensor:
        """Run a forward pass, and return the logits after each token of `spans`, on the host.

        This is for tools and tests, and no engine may be using the runner. It runs graphs where a served step
        would, taking longer spans for prefill chunks unless `are_drafts`. With several ranks, all must call
        this, and all but the one that reports samples get no rows.
        """
        step = step_of(spans)
        shape = StepShape.of(step)
        is_decode = are_drafts or shape.tokens == shape.sequences
        hidden, _ = self._forward(step, shape._replace(samples=shape.tokens if is_decode else 0), None)
        parts = hidden[: shape.tokens].split(PROMPT_LOGPROB_POSITIONS) if self._network.is_last else ()
        logits = [self._network.compute_logits(part).to("cpu", torch.float32, copy=True) for part in parts]
        return torch.cat(logits) if self._samples else torch.empty(0, self._vocab_size)

    def capture_graphs(self) -> None:
        """Capture all of an accelerator's graphs. Call this once, before any step, on every rank.

        A capture waits for the device, so none happens later. The graphs' memory comes from the reserve that
        the profile run measured. They share a pool, and so the largest are captured first.
        """
        accelerator = self._ops.accelerator
        # The dummy steps write to the spare page and slot, which only a backend that pads steps has.
        if self._eager or not (accelerator and self._ops.pads_steps):
            return
        started_at, held_bytes = time.monotonic(), accelerator.peak_bytes
        self._may_capture = True
        for size in reversed(self._padded_sizes):
            self._batch.fill(SchedulerOutput(), padding=size)
            self._replay_forward(StepShape(size, size, size))
            for variant in self._ops.sampling_variants if self._sampler else ():
                self._replay_sampling(size, variant)
        for shape in reversed(self._draft_shapes):
            token_ids = np.zeros(shape.tokens - shape.sequences + 1, np.int32)
            chunk = Chunk(self._batch.padding_row, self._batch.spare_slot, 0, token_ids)
            self._batch.fill(SchedulerOutput(chunks=[chunk]), padding=shape.sequences - 1)
            self._replay_forward(shape)
        self._may_capture = False
        accelerator.synchronize()
        log.info(
            "Prepared graphs for %d shapes of decode step in %.1f s. Peak device memory grew by %d MiB.",
            len(self._forward_graphs),
            time.monotonic() - started_at,
            (accelerator.peak_bytes - held_bytes) >> 20,
        )

    def _forward(self, step: SchedulerOutput, shape: StepShape, needed: Int32s | None) -> tuple[Tensor, bool]:
        """Enqueue a step's forward pass. Return its final hidden states, and whether a graph computed them.

        `needed` has the batch indices of the tokens whose hidden states to return, and None means all. A
        graph's result may be followed by padding. Only the last pipeline stage's result has a meaning.
        """
        self._experts.set_num_tokens(shape.tokens)
        images = self._batch.image_rows(step)
        is_graph = shape.tokens == shape.samples and is_worth_a_graph(shape) and not (images or self._eager)
        padding = self._padding(shape) if is_graph else 0
        self._batch.fill(step, padding)
        shape = shape.padded(padding)
        if is_graph and self._replay_forward(shape):
            return self._hidden_view(shape.tokens), True
        hidden = self._network.forward(self._batch.forward_batch(shape, images), needed)
        self._experts.count()
        return hidden, False

    def _padding(self, shape: StepShape) -> int:
        """Return how many dummy requests bring a decode step to the next size that has a graph."""
        sizes = self._padded_sizes
        if shape.tokens > shape.sequences or not sizes or shape.sequences > sizes[-1]:
            return 0
        return sizes[bisect_left(sizes, shape.sequences)] - shape.sequences

    def _replay_forward(self, shape: StepShape) -> bool:
        """Run the forward pass into `_hidden` as a graph. Return False, and do nothing, if there is none."""
        if replay := self._forward_graphs.get(shape):
            replay()
        elif self._may_capture:
            batch, out = self._batch.forward_batch(shape), self._hidden[: shape.tokens]
            network, ops, experts = self._network, self._ops, self._experts

            def forward() -> None:
                hidden = network.forward(batch)
                if network.is_last:
                    ops.copy(hidden, out)
                experts.count()

            self._forward_graphs[shape] = ops.capture_graph(forward)
        return shape in self._forward_graphs

    def _replay_sampling(self, size: int, variant: SamplingOptions) -> SamplerOutput | None:
        """Sample from the first `size` rows of `_hidden` as a graph. Return None if there is no graph."""
        if graph := self._sampling_graphs.get((size, variant)):
            replay, sampled = graph
            replay()
            return sampled
        if not (self._may_capture and (sampler := self._sampler)):
            return None
        hidden, batch = self._hidden[:size], self._batch.sampling_batch(size, variant)
        outputs: list[SamplerOutput] = []

        def sample() -> None:
            outputs[:] = [sampler.sample(hidden, batch)]

        self._sampling_graphs[size, variant] = self._ops.capture_graph(sample), outputs[0]
        return outputs[0]

    def _take(self, hidden: Tensor, indices: NDArray[np.intp]) -> Tensor:
        return self._ops.take_rows(hidden, self._ops.staging.upload(indices.astype(np.int32)))

    def _profile_run(self, steps: Sequence[Sequence[range]], max_pages: int) -> None:
        """Run forward passes on dummy tokens, in the batch shapes that `profile_run_steps` returned.

        The caller measures their peak memory. They also reveal which operators fall back to the reference
        backend. The largest sampling that the settings allow runs too, with every option.
        """
        size, pages, upload = self.page_tokens, range(self.num_pages), self._ops.staging.upload
        for spans in steps:
            step = step_of(
                [
                    SequenceSpan(
                        np.array(span) % self._vocab_size,
                        span.start % size,
                        pages[span.start // size :][:max_pages],
                    )
                    for span in spans
                ]
            )
            self._batch.fill(step)
            hidden = self._network.forward(self._batch.forward_batch(StepShape.of(step)))
            self._experts.count()
            if self._sampler:
                hidden, count = hidden[: self._max_samples], min(len(hidden), self._max_samples)
                zeros = upload(np.zeros(count, np.int32))
                bitmask = upload(np.full((1, -(-self._vocab_size // 8)), 0xFF, np.uint8))
                rows = zeros + self._sampler.padding_row
                self._sampler.sample(
                    hidden, SamplingBatch(rows, zeros, bitmasks=bitmask, bitmask_indices=zeros)
                )
                self._sampler.prompt_logprobs(hidden, zeros)


def _output_indices(step: SchedulerOutput) -> tuple[list[int], list[int]]:
    """Return the batch indices of the tokens whose logits are sampled, and of those for prompt logprobs."""
    first = step.decoding.shape[1]
    sampled, scored = list(range(first)), list[int]()
    for chunk in step.chunks:
        first_scored = first + chunk.first_scored - chunk.start
        scored += range(first_scored, first_scored + len(chunk.scored_token_ids))
        first += len(chunk.token_ids)
        sampled += range(first - chunk.num_samples, first)
    return sampled, scored


def _columns(logprobs: NDArray[np.float32]) -> LogprobsColumns:
    """Split the sampler's [positions, LOGPROBS_WIDTH] logprobs into their columns."""
    top_token_ids = logprobs[:, TOP_TOKEN_IDS].astype(np.int32)
    return LogprobsColumns(logprobs[:, 0], top_token_ids, logprobs[:, TOP_LOGPROBS])


def load_runner(settings: Settings, model: Model) -> ModelRunner:
    """Load the language model's weights, and return a runner with its KV cache and its graphs."""
    runner = ModelRunner(load_model(settings, model, "text"), settings, model)
    runner.capture_graphs()
    return runner
