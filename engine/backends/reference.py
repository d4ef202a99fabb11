"""Every operator in plain torch, on any device. This is the definition that other back ends meet.

Activations are float32 [rows, width], and may be column slices of wider ones.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from engine.batch import Batch
from kvstore.keys import BLOCK_TOKENS
from quant.rounding import dequantize, round_activations
from quant.schemes import QuantizedMatrix, WeightFormat

Activation = Literal["silu", "gelu_tanh"]


@dataclass(frozen=True)
class PackedMatrices:
    """What `pack` gave for each expert, or for one plain matrix, stacked along a new first dimension."""

    tensors: Mapping[str, Tensor]
    format: WeightFormat | None
    outputs: int
    inputs: int


class Backend:
    name = "reference"
    packing_version = 1  # Raise it when `pack` changes, so that cached weights are packed again.
    page_tokens = BLOCK_TOKENS

    def __init__(self, device: torch.device) -> None:
        self.device = device

    @property
    def fallbacks(self) -> list[str]:
        """The operators that a faster back end leaves to this one."""
        if type(self) is Backend:
            return []
        return [name for name in OPERATORS if getattr(type(self), name) is getattr(Backend, name)]

    def pack(self, matrix: Tensor | QuantizedMatrix, gated: bool) -> dict[str, Tensor]:
        """Lay out an [outputs, inputs] matrix for the cache. A gated one is an expert's gate over its up."""
        return (
            {"values": matrix}
            if isinstance(matrix, Tensor)
            else {"codes": matrix.codes, "scales": matrix.scales}
        )

    def bind(self, packed: PackedMatrices) -> Any:
        """The weight that `linear` and `experts` take."""
        tensors = {name: tensor.to(self.device) for name, tensor in packed.tensors.items()}
        return PackedMatrices(tensors, packed.format, packed.outputs, packed.inputs)

    def record(self, step: Callable[[], None]) -> Callable[[], None]:
        """Run `step`, and return the quickest way to run it again on new contents of the same tensors."""
        step()
        return step

    def take_rows(self, table: Tensor, indices: Tensor) -> Tensor:
        return table[indices].float()

    def put_rows(self, x: Tensor, indices: Tensor, rows: Tensor) -> None:
        x[indices] = rows

    def copy(self, x: Tensor, out: Tensor) -> None:
        out.copy_(x)

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return x * factor

    def add(self, x: Tensor, y: Tensor, y_factor: float = 1.0) -> Tensor:
        return x + y * y_factor

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return F.rms_norm(x, weight.shape, weight, eps)

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        return F.layer_norm(x, weight.shape, weight, bias, eps)

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        return _activate(x, activation)

    def glu(self, gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
        return _activate(gate, activation) * up

    def linear(self, x: Tensor, weight: Any, bias: Tensor | None = None) -> Tensor:
        product = _multiply(x, weight, 0)
        return product if bias is None else product + bias

    def route(self, logits: Tensor, active: int) -> tuple[Tensor, Tensor]:
        """Each row's softmax over its best experts, and their int32 ids. Ties go to the lower id."""
        best, chosen = logits.sort(dim=-1, descending=True, stable=True)
        return best[:, :active].softmax(-1), chosen[:, :active].int()

    def experts(
        self, x: Tensor, shares: Tensor, chosen: Tensor, gate_up: Any, down: Any, activation: Activation
    ) -> Tensor:
        """The sum over each row's chosen experts of share * down(activation(gate x) * up x)."""
        out = x.new_zeros(len(x), down.outputs)
        for expert in sorted(set(chosen.flatten().tolist())):
            rows, places = torch.where(chosen == expert)
            gate, up = _multiply(x[rows], gate_up, expert).chunk(2, dim=-1)
            out[rows] += (
                _multiply(_activate(gate, activation) * up, down, expert) * shares[rows, places, None]
            )
        return out

    def rotary_angles(self, positions: Tensor, frequencies: Tensor, magnitude: float) -> Tensor:
        """[rows, 2 * frequencies]: the cosines, then the sines."""
        angles = positions[:, None].float() * frequencies
        return torch.cat([angles.cos(), angles.sin()], dim=-1) * magnitude

    def rotate(self, x: Tensor, angles: Tensor, head_size: int) -> None:
        """In place, turn channel i with channel i + frequencies, in each head."""
        turned = x.unflatten(1, (-1, head_size))[..., : angles.shape[1]]
        (first, second), (cos, sin) = turned.chunk(2, dim=-1), angles[:, None].chunk(2, dim=-1)
        turned.copy_(torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1))

    def store(self, x: Tensor, pages: Tensor, batch: Batch) -> None:
        """Write each row at its position, rounded to the pages' type and kept within its range."""
        _, heads, page_tokens, width = pages.shape
        limit = torch.finfo(pages.dtype).max
        stored = x.clamp(-limit, limit).to(pages.dtype).unflatten(1, (heads, width))
        for sequence, rows in _sequences(batch):
            positions = batch.positions[rows]
            pages[batch.page_table[sequence, positions // page_tokens], :, positions % page_tokens] = stored[
                rows
            ]

    def paged_attention(
        self, queries: Tensor, keys: Tensor, values: Tensor, batch: Batch, scale: float
    ) -> Tensor:
        """Causal attention over stored keys and values, which include this step's own."""
        outputs = []
        for sequence, rows in _sequences(batch):
            positions = batch.positions[rows]
            length = int(positions[-1]) + 1
            seen = torch.arange(length, device=self.device) <= positions[:, None]
            k, v = (_gather(pages, batch.page_table[sequence], length) for pages in (keys, values))
            outputs.append(_attend(_by_head(queries[rows], k.shape[-1]), k, v, seen, scale))
        return torch.cat(outputs)

    def full_attention(
        self, queries: Tensor, keys: Tensor, values: Tensor, head_size: int, scale: float
    ) -> Tensor:
        """Every row attends to every row, and nothing is kept."""
        q, k, v = (_by_head(x, head_size) for x in (queries, keys, values))
        return _attend(q, k, v, None, scale)


OPERATORS = [
    name
    for name, member in vars(Backend).items()
    if callable(member) and not name.startswith("_") and name not in ("pack", "bind", "record")
]


def _activate(x: Tensor, activation: Activation) -> Tensor:
    return F.silu(x) if activation == "silu" else F.gelu(x, approximate="tanh")


def _multiply(x: Tensor, weight: PackedMatrices, index: int) -> Tensor:
    if weight.format is None:
        return x @ weight.tensors["values"][index].float().T
    matrix = QuantizedMatrix(weight.format, weight.tensors["codes"][index], weight.tensors["scales"][index])
    return round_activations(x, weight.format) @ dequantize(matrix).T


def _sequences(batch: Batch) -> Iterator[tuple[int, slice]]:
    return enumerate(slice(*bounds) for bounds in pairwise(batch.row_starts.tolist()))


def _gather(pages: Tensor, table: Tensor, length: int) -> Tensor:
    """A sequence's state as [heads, length, width]."""
    used = table[: -(-length // pages.shape[2])]
    return pages[used].transpose(0, 1).flatten(1, 2)[:, :length].float()


def _by_head(x: Tensor, head_size: int) -> Tensor:
    return x.unflatten(1, (-1, head_size)).transpose(0, 1)


def _attend(q: Tensor, k: Tensor, v: Tensor, seen: Tensor | None, scale: float) -> Tensor:
    mixed = F.scaled_dot_product_attention(q[None], k[None], v[None], seen, scale=scale, enable_gqa=True)
    return mixed[0].transpose(0, 1).flatten(1)
