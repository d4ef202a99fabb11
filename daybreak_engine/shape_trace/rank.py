"""Runs one tensor-parallel rank's shard of a model without weights, to find its sizes and operator calls."""

import copy
import math
from collections import Counter
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import torch
from PIL import Image

from daybreak_core.architectures.description import Model
from daybreak_core.architectures.registry import load_image_processor
from daybreak_core.architectures.state import StateLayout
from daybreak_core.errors import SetupError
from daybreak_core.sampling_params import SamplingParams
from daybreak_engine.backends.sampling_inputs import SamplingBatch
from daybreak_engine.distributed.kv_shards import shard_state
from daybreak_engine.distributed.placement import Placement
from daybreak_engine.kv_cache.pools import dtype_of, state_bytes
from daybreak_engine.layers.context import ForwardContext, Residual
from daybreak_engine.layers.parameters import Array
from daybreak_engine.models import build_network
from daybreak_engine.models.decoder import DecoderLayer
from daybreak_engine.runner.forward import PipelineStage
from daybreak_engine.runner.persistent_batch import PersistentBatch, SequenceSpan, StepShape, step_of
from daybreak_engine.runner.sampler import Sampler
from daybreak_engine.shape_trace.declarations import TraceScope, concatenated_shape
from daybreak_engine.shape_trace.packing import PackingEstimator
from daybreak_engine.shape_trace.tracer import ShapeTracer, TracedGroup, zeros
from daybreak_engine.shape_trace.work import CacheTensors, Work
from daybreak_engine.staging import HOST, Staging

MAX_SIDE = 1 << 24  # The limit on a weight's dimensions, because a trace allocates real activation rows.


@dataclass(frozen=True)
class TextTrace:
    """Holds the operator calls that one token causes in the language model, and its activation sizes."""

    layers: list[Counter[Work]]  # The first includes the embedding, and the last excludes its MLP.
    logits: Counter[Work]  # The last MLP, the final norm, the LM head and sampling, for each sampled row.
    transfer_bytes: list[int]  # For each layer, the bytes per token that it passes to the next.
    peak_bytes: int  # The peak size of one token's live activations.


@dataclass(frozen=True)
class ImageTrace:
    """Holds the vision encoder's operator calls for one small sample tile, and how to scale them to an image.

    The real image is encoded as `tiles` tiles, each with `scale` times the pixels of the sample. The image
    becomes `tokens` prompt tokens.
    """

    work: Counter[Work]
    tiles: int
    scale: float
    tokens: int


class RankTrace:
    """Builds one tensor-parallel rank's shard of a model without weights, and records its operator calls.

    `text` runs one token through the language model, and `image` runs an image through the vision encoder.
    """

    def __init__(
        self,
        model: Model,
        packing: PackingEstimator,
        tensor: int = 1,
        context: int = 1,
        expert_parallel: bool = False,
    ) -> None:
        """Build the shard of the last tensor-parallel rank, which is the largest if a split is uneven.

        `tensor` and `context` are the tensor parallel and decode context parallel sizes. Raise a `SetupError`
        if a weight has a dimension above `MAX_SIDE`.
        """
        self.model, self.packing, self.tracer = model, packing, ShapeTracer(packing.traits.page_tokens)
        self._placement = Placement(
            TracedGroup(tensor, tensor - 1, tracer=self.tracer),
            TracedGroup(context, 0, tracer=self.tracer),
            expert_parallel=expert_parallel,
        )
        self.scope = TraceScope(self.tracer, self._placement)
        self.network = build_network(self.scope, model)
        for source in (source for each in self.scope.declarations for source in each.parameter.sources):
            if max(source.shape, default=0) > MAX_SIDE:
                raise SetupError(
                    f"The config makes {source.name} {list(source.shape)}, and no side may be longer than "
                    f"{MAX_SIDE:,}. Check its sizes, and any --hf-overrides."
                )

    @cached_property
    def sizes(self) -> dict[int, int]:
        """Map the `id` of each declared weight to its bytes in memory. Routed experts count as one expert."""
        return {id(each): self.packing.bytes(each) for each in self.scope.declarations}

    def state(self, layers: range | None = None) -> StateLayout:
        """Return the shapes of this rank's KV cache and recurrent state, for `layers` or for all layers."""
        numerics = self.packing.numerics
        sizes = partial(state_bytes, kv_dtype=numerics.kv_dtype)
        return shard_state(
            numerics.stored(self.model.architecture.state), layers, self.scope.cuts, sizes
        ).layout

    @cached_property
    def text(self) -> TextTrace:
        """Run one token through the text model, and return each layer's operator calls and output size."""
        self._bind()
        tracer, network = self.tracer, copy.copy(self.network)
        layers: list[Counter[Work]] = [Counter() for _ in range(network.num_layers)]
        logits: Counter[Work] = Counter()
        transfer_bytes: list[int] = []

        def traced(number: int, layer: DecoderLayer) -> DecoderLayer:
            """Return a copy of `layer` that records its operator calls and output size as layer `number`."""
            indices_bytes = 0

            def forward_attention(residual: Residual, context: ForwardContext) -> Residual:
                nonlocal indices_bytes
                tracer.work = layers[number]
                residual = layer.forward_attention(residual, context)
                indices_bytes = 0 if context.topk_indices is None else context.topk_indices.nbytes
                return residual

            def forward_mlp(residual: Residual) -> Residual:
                if number == network.num_layers - 1:  # The last MLP runs only on the rows that need logits.
                    tracer.work = logits
                residual = layer.forward_mlp(residual)
                transfer_bytes.append(indices_bytes + sum(part.nbytes for part in residual))
                return residual

            wrapper = copy.copy(layer)
            vars(wrapper).update(forward_attention=forward_attention, forward_mlp=forward_mlp)
            return wrapper

        network.layers = [traced(number, layer) for number, layer in enumerate(network.layers)]
        tracer.work, tracer.peak_bytes = layers[0], 0
        context = self._placement.context.rank_in_group, self._placement.context.size
        inputs = PersistentBatch(1, 1, 1, self._pools(), Staging(HOST), context=context)
        step = step_of([SequenceSpan([0], 0, [0])])
        inputs.fill(step)
        hidden = PipelineStage(network, tracer, self._placement).forward(
            inputs.forward_batch(StepShape.of(step))
        )
        peak = tracer.peak_bytes
        sampler, first = Sampler(tracer, network.head, 1, 1), zeros([1], torch.int32)
        options = sampler.set_row(0, SamplingParams(1, temperature=1.0), np.zeros(1, np.int32), 1)
        sampler.sample(hidden, SamplingBatch(first, first, options))
        (sampling,) = (work for work in logits if work.operator == "sample")
        passes = self.packing.traits.sampling_passes
        logits[sampling._replace(activation_bytes=passes * sampling.activation_bytes)] = logits.pop(sampling)
        return TextTrace(layers, logits, transfer_bytes, peak)

    def image(self, size: tuple[int, int]) -> ImageTrace:
        """Return the vision encoder's operator calls for an image of `size` pixels (width, height).

        For speed, the encoder runs only on a small version of the image, as for `detail: "low"`. The result
        includes the factors that scale its cost up to the full image.
        """
        layout, encoder, image = (
            load_image_processor(self.model),
            self.network.vision_encoder,
            Image.new("RGB", size),
        )
        assert layout and encoder
        self._bind()
        small, full = layout.pixels(image, "low").shape[-3:], layout.pixels(image, "auto").shape
        self.tracer.work = Counter()
        *_, rows = encoder([zeros(small)])
        assert rows is not None
        tiles, scale = math.prod(full[:-3]), math.prod(full[-3:]) / math.prod(small)
        return ImageTrace(self.tracer.work, tiles, scale, round(len(rows) * tiles * scale))

    def _bind(self) -> None:
        """Give each declared weight a placeholder value, so that the forward pass can run."""
        for declared in self.scope.declarations:
            if not isinstance(parameter := declared.parameter, Array):
                parameter.value = self.packing.weight(declared)
                continue
            shape = concatenated_shape(parameter.sources)
            value = torch.zeros(shape[1:]).expand(shape) if parameter.is_table else zeros(shape)
            parameter.value = value.flatten(1).T if parameter.transposed else value

    def _pools(self) -> dict[str, torch.Tensor]:
        """Allocate the smallest KV cache and recurrent state that one token needs, and return them by name.

        Each KV cache tensor has one page plus a scratch page, and each recurrent state holds one sequence.
        The tracer is told of these tensors, so that it does not count them as activations.
        """
        layout, dtype, tokens = self.state(), self.packing.numerics.kv_dtype, self.tracer.page_tokens
        pages = {
            state.name: zeros((2, state.heads, tokens // state.pool, state.width), dtype_of(state, dtype))
            for state in layout.paged
        }
        slots = {state.name: zeros((1, *state.shape)) for state in layout.slots}
        tokens_per_page = tokens * self._placement.context.size
        self.tracer.states = CacheTensors(
            set(map(id, pages.values())), set(map(id, slots.values())), tokens_per_page
        )
        return pages | slots
