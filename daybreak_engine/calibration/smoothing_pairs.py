"""Finds the norms and matrices that can absorb the SmoothQuant factors of a later matrix's inputs."""

from typing import NamedTuple

import torch
from torch import Tensor

from daybreak_core.architectures.layers import Gating
from daybreak_engine.calibration.budget import name_of
from daybreak_engine.layers.attention import Attention
from daybreak_engine.layers.basic import RmsNorm
from daybreak_engine.layers.feed_forward import GatedMlp, MixtureOfExperts
from daybreak_engine.layers.parameters import Matrix
from daybreak_engine.models.decoder import DecoderModel


class SmoothingPair(NamedTuple):
    """Names the earlier matrix whose outputs can be scaled in order to smooth a matrix's inputs.

    Input channel `i` of the later matrix is proportional to output `outputs[i]` of `producer`.
    """

    producer: Matrix
    outputs: Tensor


def is_linear_in_up(gating: Gating) -> bool:
    """Return whether scaling the up projection's output scales the gated activation by the same factor."""
    return gating.activation != "situ" and gating.up_limit == torch.inf


def sublayers(network: DecoderModel) -> list[object]:
    """Return the attributes of every decoder layer, which include its norms, attention and MLP."""
    return [part for layer in network.layers for part in vars(layer).values()]


def find_smoothing_pairs(network: DecoderModel) -> tuple[list[RmsNorm], dict[str, SmoothingPair]]:
    """Return the norms that can absorb smoothing factors, and the matrix pairs by the consumer's name.

    A norm qualifies if only matrices consume its output. A pair is an up and a down projection, or a value
    and an output projection, where the first has no bias.
    """
    norms, pairs = [], {}
    for part in sublayers(network):
        if isinstance(part, MixtureOfExperts) and part.spec.shared_size:
            part = part.shared
        # A zero-centred norm stores its weight minus one, which cannot be scaled without rounding error.
        if isinstance(part, RmsNorm) and part.consumer_weight and not part.weight.offset:
            norms.append(part)
        elif isinstance(part, GatedMlp) and is_linear_in_up(part.gating) and not part.gate_up.bias:
            width = part.down.weight.inputs
            pairs[name_of(part.down.weight)] = SmoothingPair(
                part.gate_up.weight, torch.arange(width, 2 * width)
            )
        elif isinstance(part, Attention) and not part.qkv.bias:
            spec, total = part.spec, part.qkv.weight.outputs
            values = torch.arange(total - spec.kv_heads * spec.head_size, total).view(spec.kv_heads, -1)
            by_head = values.repeat_interleave(spec.heads // spec.kv_heads, dim=0).flatten()
            pairs[name_of(part.output.weight)] = SmoothingPair(part.qkv.weight, by_head)
    return norms, pairs
