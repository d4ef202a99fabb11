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
    """Names the earlier matrix (`producer`) into which a later matrix's SmoothQuant factors can be folded.

    Input channel `i` of the later matrix is proportional to output channel `outputs[i]` of `producer`.
    """

    producer: Matrix
    outputs: Tensor


def is_linear_in_up(gating: Gating) -> bool:
    """Return whether scaling the up projection's output scales the gated activation by the same factor."""
    return gating.activation != "situ" and gating.up_limit == torch.inf


def sublayers(network: DecoderModel) -> list[object]:
    """Return the components of all decoder layers: norms, attentions, MLPs and other attributes."""
    return [part for layer in network.layers for part in vars(layer).values()]


def find_smoothing_pairs(network: DecoderModel) -> tuple[list[RmsNorm], dict[str, SmoothingPair]]:
    """Find the earlier weights into which each matrix's SmoothQuant factors can be folded.

    The first result lists the RMSNorms before each layer's attention and MLP, except zero-centred ones. The
    second maps the name of a dense or shared MLP's down projection to its up projection, and the name of a
    grouped-query attention's output projection to its value projection. An up or value projection that has a
    bias does not qualify, nor does an MLP whose gating fails `is_linear_in_up`.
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
