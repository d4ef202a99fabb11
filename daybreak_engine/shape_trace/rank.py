"""One tensor rank's share of every layer: its weights, its state, and the work of a row."""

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
from daybreak_engine.distributed.kv_shards import shard_state
from daybreak_engine.distributed.placement import Placement
from daybreak_engine.kv_cache.pools import dtype_of, state_bytes
from daybreak_engine.layers.context import ForwardContext, Residual
from daybreak_engine.layers.parameters import Array
from daybreak_engine.models import build_network
from daybreak_engine.models.decoder import DecoderLayer
from daybreak_engine.runner.forward import PipelineStage
from daybreak_engine.runner.input_buffers import InputBuffers
from daybreak_engine.scheduler.step import ScheduledRequest
from daybreak_engine.shape_trace.declarations import TraceScope, joined_shape
from daybreak_engine.shape_trace.packing import Packing
from daybreak_engine.shape_trace.tracer import TracedGroup, Tracer, zeros
from daybreak_engine.shape_trace.work import States, Work

MAX_SIDE = 1 << 24  # A trace makes real rows.


@dataclass(frozen=True)
class TextTrace:
    layers: list[Counter[Work]]  # The first includes the embedding, and the last excludes its MLP.
    logits: Counter[Work]  # The last MLP, the final norm and the LM head, for each row that is sampled.
    transfer_bytes: list[int]  # What each layer gives the next.
    peak_bytes: int  # Of a row's activations.


@dataclass(frozen=True)
class ImageTrace:
    """An image is several pictures, each `scale` times as large as the one whose work this is."""

    work: Counter[Work]
    images: int
    scale: float
    tokens: int


class RankTrace:
    def __init__(
        self, model: Model, packing: Packing, tensor: int = 1, context: int = 1, expert_parallel: bool = False
    ) -> None:
        """Of the last tensor rank, since an unequal share is largest there."""
        self.model, self.packing, self.tracer = model, packing, Tracer(packing.traits.page_tokens)
        self._placement = Placement(
            TracedGroup(tensor, tensor - 1, tracer=self.tracer),
            TracedGroup(context, 0, tracer=self.tracer),
            expert_parallel=expert_parallel,
        )
        self.scope = TraceScope(self.tracer, self._placement)
        self.network = build_network(self.scope, model)
        for source in (source for each in self.scope.held for source in each.parameter.sources):
            if max(source.shape, default=0) > MAX_SIDE:
                raise SetupError(
                    f"The config makes {source.name} {list(source.shape)}, and no side may be longer than "
                    f"{MAX_SIDE:,}. Check its sizes, and any --hf-overrides."
                )

    @cached_property
    def sizes(self) -> dict[int, int]:
        """The bytes of each declared weight, by its identity. Of routed experts, one's."""
        return {id(each): self.packing.bytes(each) for each in self.scope.held}

    def state(self, layers: range | None = None) -> StateLayout:
        numerics = self.packing.numerics
        sizes = partial(state_bytes, kv_dtype=numerics.kv_dtype)
        return shard_state(
            numerics.stored(self.model.architecture.state), layers, self.scope.cuts, sizes
        ).layout

    @cached_property
    def text(self) -> TextTrace:
        self._bind()
        tracer, network = self.tracer, copy.copy(self.network)
        layers: list[Counter[Work]] = [Counter() for _ in range(network.num_layers)]
        logits: Counter[Work] = Counter()
        transfer_bytes: list[int] = []

        def traced(number: int, layer: DecoderLayer) -> DecoderLayer:
            """Return a copy of the layer that counts its work apart and measures its output."""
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
        inputs, first = InputBuffers(1, 1, 1, self._pools(), tracer.device, True), np.zeros(1, np.int32)
        inputs.fill([ScheduledRequest(first, 0, 0, 1, first, 0, SamplingParams(0), sample=False)])
        hidden = PipelineStage(network, tracer, self._placement).forward(inputs.batch(1, 1))
        peak = tracer.peak_bytes
        network.compute_logits(hidden)
        return TextTrace(layers, logits, transfer_bytes, peak)

    def image(self, size: tuple[int, int]) -> ImageTrace:
        """The tower runs on the smallest form of the image, which is quick."""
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
        images, scale = math.prod(full[:-3]), math.prod(full[-3:]) / math.prod(small)
        return ImageTrace(self.tracer.work, images, scale, round(len(rows) * images * scale))

    def _bind(self) -> None:
        for declared in self.scope.held:
            if not isinstance(parameter := declared.parameter, Array):
                parameter.value = self.packing.weight(declared)
                continue
            shape = joined_shape(parameter.sources)
            value = torch.zeros(shape[1:]).expand(shape) if parameter.is_table else zeros(shape)
            parameter.value = value.flatten(1).T if parameter.transposed else value

    def _pools(self) -> dict[str, torch.Tensor]:
        """One page and a spare one, and one slot."""
        layout, dtype, tokens = self.state(), self.packing.numerics.kv_dtype, self.tracer.page_tokens
        pages = {
            state.name: zeros((2, state.heads, tokens // state.pool, state.width), dtype_of(state, dtype))
            for state in layout.paged
        }
        slots = {state.name: zeros((1, *state.shape)) for state in layout.slots}
        turn = tokens * self._placement.context.size
        self.tracer.states = States(set(map(id, pages.values())), set(map(id, slots.values())), turn)
        return pages | slots
