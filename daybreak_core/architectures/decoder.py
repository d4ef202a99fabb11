"""Decoders whose layers differ in kind."""

from collections.abc import Sequence
from dataclasses import dataclass

from daybreak_core.architectures.config import Config
from daybreak_core.architectures.description import Architecture
from daybreak_core.architectures.layers import Mixer, Mlp, Moe
from daybreak_core.architectures.rope import Rope
from daybreak_core.architectures.state import PagedState, SlotState, StateLayout
from daybreak_core.errors import SetupError


@dataclass(frozen=True)
class Block:
    mixer: Mixer
    feed_forward: Mlp | Moe


@dataclass(frozen=True, kw_only=True)
class Hybrid(Architecture):
    blocks: tuple[Block, ...]
    norm_eps: float
    rope: Rope | None
    norm_offset: float = 0.0  # It is added to the stored weights of the norms between sublayers.


def assemble(
    config: Config,
    mixers: Sequence[Mixer],
    feed_forwards: Sequence[Mlp | Moe],
    norm_eps: float,
    rope: Rope | None = None,
) -> Hybrid:
    states = [state for layer, mixer in enumerate(mixers) for state in mixer.states(layer)]
    paged = tuple(state for state in states if isinstance(state, PagedState))
    if not paged:
        raise SetupError("config.json lists only linear attention layers, but Daybreak needs one full one.")
    positions = config.size(config.either("max_position_embeddings", "model_max_length"))
    return Hybrid(
        vocab_size=config.size("vocab_size"),
        hidden_size=config.size("hidden_size"),
        max_positions=max(positions, rope.positions if rope else 0),
        state=StateLayout(paged, tuple(state for state in states if isinstance(state, SlotState))),
        blocks=tuple(Block(*pair) for pair in zip(mixers, feed_forwards, strict=True)),
        norm_eps=norm_eps,
        tied_embeddings=config.get("tie_word_embeddings", bool, False),
        rope=rope,
    )
