"""Every operator in plain torch, on any device. This is the definition that other backends meet.

Activations are float32 [rows, width], and may be column slices of wider ones. Operators that work
head by head take [rows, heads, width], and return [rows, heads * width].
"""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from daybreak_core.architectures.layers import Activation, Gating, Routing
from daybreak_core.architectures.state import StateLayout
from daybreak_engine.backends import attention, delta_rule
from daybreak_engine.backends.accelerator import Accelerator
from daybreak_engine.backends.forward_batch import Batch, Pages
from daybreak_engine.backends.paging import gather, scatter, sequences
from daybreak_engine.kv_cache.device_pools import DevicePools
from daybreak_engine.kv_cache.pools import Pools, StatePools
from daybreak_engine.numerics import Numerics
from kvstore.keys import BLOCK_TOKENS
from quant.rtn import dequantize, round_activations
from quant.schemes import COLUMN_ORDERS, STATIC_SCALES, ZERO_POINTS, QuantizedMatrix, WeightFormat

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PackedMatrices:
    """What `pack` gave for each expert or head, or for one plain matrix, stacked along a new dimension."""

    tensors: Mapping[str, Tensor]
    format: WeightFormat | None
    outputs: int
    inputs: int
    exact: bool = False  # A router or a gate, whose products should not be rounded to 16 bits.


@dataclass(frozen=True)
class IndexerInputs:
    """The arguments of `indexer_topk`."""

    queries: Tensor
    head_weights: Tensor
    keys: Tensor
    count: int


class Backend:
    name = "reference"
    packing_version = 1  # Raise it when `pack` changes, so that cached weights are packed again.
    format_extras: tuple[str, ...] = (ZERO_POINTS, STATIC_SCALES, COLUMN_ORDERS)  # Those that it implements.
    page_tokens = BLOCK_TOKENS  # Or a multiple of it.
    largest_state: int | None = None  # The most values that the operators can address in one paged state.
    pads_steps = False  # Decode steps are filled up to a few sizes, as each recorded one is costly.

    def __init__(self, device: torch.device, accelerator: Accelerator | None = None) -> None:
        self.device = device
        self.accelerator = accelerator or (None if device.type == "cpu" else Accelerator(device))
        self._shape_fallbacks: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"the {self.name} backend"

    @property
    def fallbacks(self) -> list[str]:
        """The operators that a faster backend leaves to this one, wholly or for some shapes."""
        if type(self) is Backend:
            return []
        inherited = [name for name in OPERATORS if getattr(type(self), name) is getattr(Backend, name)]
        return [*inherited, *self._shape_fallbacks]

    def fall_back(self, operator: str, cause: str) -> None:
        """Report, once, that a call is left to this backend. A worker's trial steps meet every shape."""
        if (entry := f"{operator} ({cause})") not in self._shape_fallbacks:
            self._shape_fallbacks += (entry,)
            log.warning("%s runs on the reference backend, which is slower", entry)

    def prepare(self, numerics: Numerics) -> None:
        """Take note of the model's arithmetic before its weights are packed, or refuse it."""

    def pools(self, layout: StateLayout, dtype: torch.dtype, pages: int, slots: int) -> Pools:
        """The memory of a model's state, laid out as this backend's operators want it."""
        if self.accelerator is None and self.page_tokens == BLOCK_TOKENS:
            return StatePools(layout, dtype, pages, slots, self.device)
        return DevicePools(layout, dtype, pages, slots, self.page_tokens, self.device, self.accelerator)

    def pack(self, matrix: Tensor | QuantizedMatrix, gated: bool) -> dict[str, Tensor]:
        """Lay out an [outputs, inputs] matrix for the cache. A gated one is an expert's gate over its up."""
        if isinstance(matrix, Tensor):
            return {"values": matrix}
        return {name: tensor for name, tensor in vars(matrix).items() if isinstance(tensor, Tensor)}

    def bind(self, packed: PackedMatrices) -> Any:
        """The weight that `linear` and `fused_experts` take."""
        tensors = {name: tensor.to(self.device) for name, tensor in packed.tensors.items()}
        return PackedMatrices(tensors, packed.format, packed.outputs, packed.inputs)

    def capture_graph(self, step: Callable[[], None]) -> Callable[[], None]:
        """Run `step`, and return the quickest way to run it again on new contents of the same tensors."""
        step()
        return step

    def in_torch(self, compute: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """Run torch code, such as a collective, as part of a step that may be recorded.

        It may read only its inputs and tensors that never change, and gives a float32 or int32 matrix.
        """
        return compute(*inputs)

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

    def rms_norm(self, x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
        return F.rms_norm(x, x.shape[-1:], weight, eps).flatten(1)

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        return F.layer_norm(x, weight.shape, weight, bias, eps)

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        return _activate(x, activation)

    def glu(self, gate: Tensor, up: Tensor, gating: Gating) -> Tensor:
        """The gate alone may be by head."""
        return _glu(gate.flatten(1), up, gating)

    def linear(self, x: Tensor, weight: Any, bias: Tensor | None = None) -> Tensor:
        """With heads, each meets a matrix of its own."""
        heads = x.unbind(1) if x.ndim == 3 else [x]
        product = torch.cat([_multiply(head, weight, index) for index, head in enumerate(heads)], dim=1)
        return product if bias is None else product + bias

    def select_experts(
        self, logits: Tensor, routing: Routing, bias: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Each row's shares and int32 expert ids. The bias sways only the choice. Ties go to the lower id."""
        weights = logits.sigmoid() if routing.sigmoid else logits.softmax(-1)
        scores = (weights if routing.sigmoid else logits) + (0 if bias is None else bias)
        if routing.groups > 1:
            groups = scores.unflatten(1, (routing.groups, -1))
            order = groups.topk(2).values.sum(-1).sort(descending=True, stable=True).indices
            struck = torch.zeros_like(order, dtype=torch.bool).scatter_(
                1, order[:, routing.active_groups :], True
            )
            scores = groups.masked_fill(struck[..., None], -torch.inf).flatten(1)
        topk_ids = scores.sort(descending=True, stable=True).indices[:, : routing.active]
        topk_weights = weights.gather(1, topk_ids)
        if routing.normalize:
            topk_weights = topk_weights / (topk_weights.sum(-1, keepdim=True) + 1e-20)
        return topk_weights * routing.scale, topk_ids.int()

    def fused_experts(
        self, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, gate_up: Any, down: Any, gating: Gating
    ) -> Tensor:
        """The sum over each row's chosen experts of share * down(glu(gate x, up x)). -1 is no expert."""
        out = x.new_zeros(len(x), down.outputs)
        for expert in sorted(set(topk_ids.flatten().tolist()) - {-1}):
            rows, places = torch.where(topk_ids == expert)
            gate, up = _multiply(x[rows], gate_up, expert).chunk(2, dim=-1)
            out[rows] += _multiply(_glu(gate, up, gating), down, expert) * topk_weights[rows, places, None]
        return out

    def rotary_cos_sin(self, positions: Tensor, frequencies: Tensor, magnitude: float) -> Tensor:
        """[rows, 2 * pairs]: the cosines, then the sines.

        With positions [rows, axes] and frequencies [axes, pairs], an angle is the sum over the axes.
        """
        angles = positions[..., None].float() * frequencies
        angles = angles if positions.ndim == 1 else angles.sum(1)
        return torch.cat([angles.cos(), angles.sin()], dim=-1) * magnitude

    def apply_rotary_emb(self, x: Tensor, angles: Tensor, interleaved: bool = False) -> None:
        """In place, turn each head's first channels in pairs: i with i + frequencies, or else neighbours."""
        rotated = x[..., : angles.shape[1]]
        first, second = (rotated[..., 0::2], rotated[..., 1::2]) if interleaved else rotated.chunk(2, dim=-1)
        cos, sin = angles[:, None].chunk(2, dim=-1)
        first[:], second[:] = first * cos - second * sin, second * cos + first * sin

    def hadamard(self, x: Tensor, block: int) -> Tensor:
        """The unnormalized Walsh-Hadamard transform of each run of 32, 64 or 128 channels."""
        return (x.reshape(-1, block) @ attention.hadamard_signs(block, x.device)).view(x.shape)

    def reshape_and_cache(self, x: Tensor, pages: Pages, batch: Batch) -> None:
        """Write each row at its position, rounded to the pages' type and kept within its range."""
        for sequence, rows in sequences(batch):
            scatter(pages, batch.page_table[sequence], batch.positions[rows], x[rows])

    def pool_and_cache(
        self, keys: Tensor, gates: Tensor, gate_bias: Tensor, open_pools: Tensor, pages: Tensor, batch: Batch
    ) -> None:
        """Write one key for each pool that ends: per channel, the mean under a softmax of gate plus bias.

        `open_pools` is [slots, keys or gates, pool, width], and keeps the tokens of an unfinished one.
        """
        pool = len(gate_bias)
        for sequence, rows in sequences(batch):
            kept, (first, waiting) = (
                open_pools[int(batch.slots[sequence])],
                divmod(int(batch.positions[rows][0]), pool),
            )
            tokens = torch.cat([kept[:, :waiting], torch.stack([keys[rows], gates[rows]])], dim=1)
            finished, waiting = divmod(tokens.shape[1], pool)
            k, g = tokens[:, : finished * pool].unflatten(1, (finished, pool))
            entries = torch.arange(first, first + finished, device=self.device)
            scatter(pages, batch.page_table[sequence], entries, ((g + gate_bias).softmax(1) * k).sum(1))
            kept[:, :waiting] = tokens[:, finished * pool :]

    def paged_attention(
        self, queries: Tensor, keys: Pages, values: Pages, batch: Batch, scale: float
    ) -> Tensor:
        """Causal attention over stored keys and values, which include this step's own."""
        outputs = []
        for sequence, rows in sequences(batch):
            positions = batch.positions[rows]
            length = int(positions[-1]) + 1
            seen = torch.arange(length, device=self.device) <= positions[:, None]
            k, v = (gather(pages, batch.page_table[sequence], length) for pages in (keys, values))
            outputs.append(_attend(_by_head(queries[rows], k.shape[-1]), k, v, seen, scale))
        return torch.cat(outputs)

    def full_attention(
        self, queries: Tensor, keys: Tensor, values: Tensor, head_size: int, scale: float
    ) -> Tensor:
        """Every row attends to every row, and nothing is kept."""
        q, k, v = (_by_head(x, head_size) for x in (queries, keys, values))
        return _attend(q, k, v, None, scale)

    def indexer_topk(
        self, queries: Tensor, head_weights: Tensor, keys: Tensor, batch: Batch, count: int
    ) -> Tensor:
        """Each row's `count` best entries by the sum over heads of weight * relu(query . key).

        Ties go to the lower position.
        Returns int32 [rows, (count + 1) * pool - 1]: the positions of those entries in ascending
        order, then those of the row's unfinished pool, then -1. A backend may give the positions
        in another order.
        """
        return attention.indexer_topk(queries, head_weights, keys, batch, count, self.page_tokens)[0]

    def latent_attention(
        self,
        queries: Tensor,
        q_pe: Tensor | None,
        latents: Pages,
        k_pe: Tensor | None,
        batch: Batch,
        topk_indices: Tensor | None,
        scale: float,
    ) -> Tensor:
        """Causal attention in which all heads read the latents as both keys and values.

        The extra parts add to the scores alone. With a `topk_indices`, a row sees only those positions.
        """
        return attention.latent(queries, q_pe, latents, k_pe, batch, topk_indices, scale)[0]

    def causal_conv1d(self, x: Tensor, conv_weight: Tensor, conv_state: Tensor, batch: Batch) -> Tensor:
        """SiLU of a causal convolution of each channel."""
        outputs = []
        for sequence, rows in sequences(batch):
            past = conv_state[int(batch.slots[sequence])]
            inputs = torch.cat([past, x[rows]])
            outputs.append(F.silu((inputs.unfold(0, len(conv_weight), 1) * conv_weight.T).sum(-1)))
            past.copy_(inputs[-len(past) :])
        return torch.cat(outputs)

    def delta_rule(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        decay_logits: Tensor,
        beta_logits: Tensor,
        a_log: Tensor,
        dt_bias: Tensor,
        decay_bound: float | None,
        state: Tensor,
        batch: Batch,
    ) -> Tensor:
        """The gated delta rule over unit queries and keys. `state` is [slots, heads, key, value].

        A head of the queries and keys serves a run of the values' heads. Each of those has a decay for
        every channel, or one for all.
        """
        gates = decay_logits, beta_logits, a_log, dt_bias, decay_bound
        inputs = delta_rule.prepare(queries, keys, values, *gates)
        outputs = []
        for sequence, rows in sequences(batch):
            form = delta_rule.recurrent if rows.stop - rows.start == 1 else delta_rule.chunked
            outputs.append(
                form(state[int(batch.slots[sequence])], *(x[rows].transpose(0, 1) for x in inputs))
            )
        return torch.cat(outputs, dim=1).transpose(0, 1).flatten(1)

    def weighted_sum(self, parts: Sequence[Tensor], weights: Tensor) -> Tensor:
        """Weighted sums of the parts, side by side. `weights` is [rows, sums * parts]."""
        return (torch.unflatten(weights, 1, (-1, len(parts))) @ torch.stack(list(parts), dim=1)).flatten(1)

    def attention_residual_weights(
        self, parts: Sequence[Tensor], norm: Tensor, query: Tensor, eps: float
    ) -> Tensor:
        """[rows, parts]: the softmax of query . rms_norm(part)."""
        return (F.rms_norm(torch.stack(list(parts), dim=1), norm.shape, norm, eps) @ query).softmax(-1)

    def hyper_connection_weights(
        self, logits: Tensor, scales: Tensor, bias: Tensor, streams: int, iterations: int, eps: float
    ) -> Tensor:
        """A hyper-connection's weights, as `weighted_sum` takes them.

        First those of the sublayer's input. Then, for each new stream, those of the old streams and
        of the sublayer's result.
        """
        sizes = [streams, streams, streams**2]
        parts = zip(logits.split_with_sizes(sizes, 1), scales, bias.split_with_sizes(sizes), strict=True)
        before, after, mixing = (logit * scale + offset for logit, scale, offset in parts)
        mixing = mixing.unflatten(1, (streams, streams)).softmax(-1) + eps
        for dimension in [1, 2] * (iterations - 1) + [1]:
            mixing = mixing / (mixing.sum(dimension, keepdim=True) + eps)
        outgoing = torch.cat([mixing.mT, 2 * after.sigmoid()[..., None]], dim=2)
        return torch.cat([before.sigmoid() + eps, outgoing.flatten(1)], dim=1)

    # For a context that is spread over ranks. Here a row's position is that of the last token that it sees,
    # or -1. Attention also gives the log of each softmax's total, as [rows, heads].

    def partial_attention(
        self, queries: Tensor, keys: Pages, values: Pages, batch: Batch, scale: float
    ) -> tuple[Tensor, Tensor]:
        self._context_parallel_falls_back("paged_attention")
        return attention.partial(queries, keys, values, batch, scale)

    def partial_latent_attention(
        self,
        queries: Tensor,
        q_pe: Tensor | None,
        latents: Pages,
        k_pe: Tensor | None,
        batch: Batch,
        topk_indices: Tensor | None,
        scale: float,
    ) -> tuple[Tensor, Tensor]:
        self._context_parallel_falls_back("latent_attention")
        return attention.latent(queries, q_pe, latents, k_pe, batch, topk_indices, scale)

    def indexer_topk_with_scores(self, index: IndexerInputs, batch: Batch) -> tuple[Tensor, Tensor]:
        """What `indexer_topk` gives, and the listed entries' scores as [rows, count], filled up with -inf."""
        self._context_parallel_falls_back("indexer_topk")
        return attention.indexer_topk(
            index.queries, index.head_weights, index.keys, batch, index.count, self.page_tokens
        )

    def _context_parallel_falls_back(self, operator: str) -> None:
        if type(self) is not Backend:
            self.fall_back(operator, "decode context parallelism")

    # Fusions. Each is made of the operators above, so a backend without one loses only speed.

    def fused_add_norm(
        self,
        x: Tensor,
        y: Tensor,
        y_factor: float,
        weight: Tensor,
        bias: Tensor | None,
        eps: float,
        consumer_weight: Any = None,
    ) -> tuple[Tensor, Tensor]:
        """A residual sum and its norm: a layer norm if there is a bias, and otherwise an RMS norm.

        `consumer_weight` is the weight that will multiply the norm, which may be quantized for it on the way.
        """
        x = self.add(x, y, y_factor)
        return x, self.rms_norm(x, weight, eps) if bias is None else self.layer_norm(x, weight, bias, eps)

    def indexed_attention(
        self,
        index: IndexerInputs,
        queries: Tensor,
        q_pe: Tensor | None,
        latents: Pages,
        k_pe: Tensor | None,
        batch: Batch,
        scale: float,
    ) -> tuple[Tensor, Tensor]:
        """Latent attention over the positions that `index` selects, and those positions."""
        topk_indices = self.indexer_topk(index.queries, index.head_weights, index.keys, batch, index.count)
        mixed = self.latent_attention(queries, q_pe, latents, k_pe, batch, topk_indices, scale)
        return mixed, topk_indices


FUSIONS = ("fused_add_norm", "indexed_attention")

_SETUP = ("fall_back", "prepare", "pools", "pack", "bind", "capture_graph", "in_torch")
_CONTEXT_PARALLEL = ("partial_attention", "partial_latent_attention", "indexer_topk_with_scores")

OPERATORS = [
    name
    for name, member in vars(Backend).items()
    if callable(member) and not name.startswith("_") and name not in (*_SETUP, *_CONTEXT_PARALLEL, *FUSIONS)
]


def _activate(x: Tensor, activation: Activation) -> Tensor:
    if activation in ("gelu", "gelu_tanh"):
        return F.gelu(x, approximate="tanh" if activation == "gelu_tanh" else "none")
    return F.silu(x) if activation == "silu" else x.sigmoid()


def _glu(gate: Tensor, up: Tensor, gating: Gating) -> Tensor:
    a, c = gating.gate_limit, gating.up_limit
    if gating.activation == "situ":
        return a * (gate / a).tanh() * gate.sigmoid() * c * (up / c).tanh()
    return _activate(gate.clamp_max(a), gating.activation) * up.clamp(-c, c)


def _multiply(x: Tensor, weight: PackedMatrices, index: int) -> Tensor:
    if weight.format is None:
        return x @ weight.tensors["values"][index].float().T
    matrix = QuantizedMatrix(weight.format, **{name: stack[index] for name, stack in weight.tensors.items()})
    return round_activations(x, weight.format) @ dequantize(matrix).T


def _by_head(x: Tensor, head_size: int) -> Tensor:
    return torch.unflatten(x, 1, (-1, head_size)).transpose(0, 1)


def _attend(q: Tensor, k: Tensor, v: Tensor, seen: Tensor | None, scale: float) -> Tensor:
    mixed = F.scaled_dot_product_attention(q[None], k[None], v[None], seen, scale=scale, enable_gqa=True)
    return mixed[0].transpose(0, 1).flatten(1)
