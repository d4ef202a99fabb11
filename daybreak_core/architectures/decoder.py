"""Describes the decoder that every model uses: a stack of layers, each with attention and an MLP."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from daybreak_core.architectures.config import Config
from daybreak_core.architectures.description import Architecture
from daybreak_core.architectures.layers import AttentionSpec, Mlp, Moe
from daybreak_core.architectures.rope import Rope
from daybreak_core.architectures.state import PagedState, SlotState, StateLayout
from daybreak_core.errors import SetupError


@dataclass(frozen=True)
class LayerSpec:
    """Holds the attention spec and the MLP (dense or MoE) spec of one decoder layer."""

    attention: AttentionSpec
    mlp: Mlp | Moe


@dataclass(frozen=True, kw_only=True)
class DecoderSpec(Architecture):
    """Describes a decoder-only transformer layer by layer. The layers may differ in kind."""

    layer_specs: tuple[LayerSpec, ...]
    norm_eps: float
    rope: Rope | None  # None in a model without rotary embeddings.
    norm_offset: float = 0.0  # Added to the stored weights of the norms between sublayers.
    residual_scale: float = 1.0  # Multiplies each sublayer's output before it is added to the residual.
    # The checkpoint may hold one more layer, for multi-token prediction (MTP). That layer is not loaded.
    has_mtp_layer: bool = False

    @property
    def num_layers(self) -> int:
        return len(self.layer_specs)

    def with_attention(self, **changes: Any) -> Self:
        """Return a copy of this spec with `changes` applied to the fields of every layer's attention spec.

        The cache layout is not recomputed, so the changes must not affect the shapes that attention caches.
        """
        layers = (replace(layer, attention=replace(layer.attention, **changes)) for layer in self.layer_specs)
        return replace(self, layer_specs=tuple(layers))

    def with_mlps(self, mlps: Sequence[Mlp | Moe]) -> Self:
        """Return a copy in which each layer has the corresponding MLP of `mlps`."""
        layers = (replace(layer, mlp=mlp) for layer, mlp in zip(self.layer_specs, mlps, strict=True))
        return replace(self, layer_specs=tuple(layers))


def describe_decoder(
    config: Config,
    attentions: Sequence[AttentionSpec],
    mlps: Sequence[Mlp | Moe],
    norm_eps: float,
    rope: Rope | None = None,
    *,
    max_positions: int | None = None,
    has_mtp_layer: bool = True,
) -> DecoderSpec:
    """Build a decoder's spec and cache layout from one attention spec and one MLP spec per layer.

    The vocabulary size, the hidden size, embedding tying and, unless it is given, `max_positions` are read
    from `config`. RoPE scaling may raise `max_positions`. `has_mtp_layer` lets the checkpoint hold an extra
    multi-token prediction layer, which is not loaded. Raises a SetupError if all the layers have linear
    attention.
    """
    states = [state for layer, attention in enumerate(attentions) for state in attention.states(layer)]
    paged = tuple(state for state in states if isinstance(state, PagedState))
    if not paged:
        raise SetupError("config.json lists only linear attention layers, but Daybreak needs one full one.")
    positions = max_positions or config.size(config.either("max_position_embeddings", "model_max_length"))
    return DecoderSpec(
        vocab_size=config.size("vocab_size"),
        hidden_size=config.size("hidden_size"),
        max_positions=max(positions, rope.positions if rope else 0),
        state=StateLayout(paged, tuple(state for state in states if isinstance(state, SlotState))),
        layer_specs=tuple(LayerSpec(*pair) for pair in zip(attentions, mlps, strict=True)),
        norm_eps=norm_eps,
        tied_embeddings=config.get("tie_word_embeddings", bool, False),
        rope=rope,
        has_mtp_layer=has_mtp_layer,
    )
