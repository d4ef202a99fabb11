"""Defines every operator in plain torch, for any device. Other backends must match these definitions.

Activations are float32 [rows, width] with one row per token, and may be column slices of wider tensors. An
operator that is given [rows, heads, width] returns its heads flattened, as [rows, heads * width].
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
from daybreak_engine.accelerator import Accelerator
from daybreak_engine.backends import attention, delta_rule, sampling
from daybreak_engine.backends.forward_batch import ForwardBatch, Pages
from daybreak_engine.backends.paging import gather, scatter, sequences
from daybreak_engine.backends.sampling_inputs import SamplingBatch, SamplingOptions, SamplingState, VocabShard
from daybreak_engine.kv_cache.access import Pools
from daybreak_engine.kv_cache.device_pools import DevicePools
from daybreak_engine.kv_cache.pools import StatePools
from daybreak_engine.numerics import Numerics
from daybreak_engine.staging import Staging
from kvstore.keys import BLOCK_TOKENS
from quant.rtn import dequantize, fake_quantize_activations
from quant.schemes import COLUMN_ORDERS, STATIC_SCALES, ZERO_POINTS, QuantizedMatrix, WeightFormat

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PackedMatrices:
    """Holds a layer's weight matrices after `Backend.pack` has converted them to a backend's layout.

    Each tensor's first dimension runs over the layer's matrices: one per expert, one per head, or just one
    for a plain linear layer. `format` is the quantization format, or None for float weights.
    """

    tensors: Mapping[str, Tensor]
    format: WeightFormat | None
    outputs: int
    inputs: int
    exact: bool = False  # True for a router or a gate, whose products must not be rounded to 16 bits.


@dataclass(frozen=True)
class IndexerInputs:
    """Holds the inputs from which sparse attention's indexer selects the top `count` keys for each token.

    The fields are the arguments of `Backend.indexer_topk`.
    """

    queries: Tensor
    head_weights: Tensor
    keys: Tensor
    count: int


class Backend:
    """Implements every model operator (norms, matmuls, attention, MoE) in plain torch, as the reference.

    The faster backends subclass this class. A subclass overrides the operators that it has kernels for, and
    inherits the rest as fallbacks.
    """

    name = "reference"
    packing_version = 1  # Increase this when `pack` changes, so that cached weights are packed again.
    # The optional features of quantized formats that this backend implements.
    format_extras: tuple[str, ...] = (ZERO_POINTS, STATIC_SCALES, COLUMN_ORDERS)
    page_tokens = BLOCK_TOKENS  # The tokens in a page. It must be a multiple of the block size.
    # The most values that the operators can address in one paged cache tensor, or None for no limit.
    largest_state: int | None = None
    # Whether decode batches are padded to a few sizes, because each captured graph is costly.
    pads_steps = False
    # The values of `SamplingBatch.options` that are worth a graph each, cheapest first. The last is ALL.
    sampling_variants: tuple[SamplingOptions, ...] = (
        SamplingOptions.GREEDY,
        SamplingOptions.RANDOM,
        SamplingOptions.RANDOM | SamplingOptions.FILTERS,
        SamplingOptions.ALL,
    )

    def __init__(self, device: torch.device, accelerator: Accelerator | None = None) -> None:
        self.device = device
        self.accelerator = accelerator or (None if device.type == "cpu" else Accelerator(device))
        self.staging = self.accelerator or Staging(device)
        self._shape_fallbacks: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"the {self.name} backend"

    @property
    def fallbacks(self) -> list[str]:
        """List the operators that run the slow plain-torch reference code instead of this backend's kernels.

        An operator that falls back only for some calls is listed with the cause in parentheses. The list is
        empty for the reference backend itself. Subclasses leave out operators that need no kernel.
        """
        if type(self) is Backend:
            return []
        inherited = [name for name in OPERATORS if getattr(type(self), name) is getattr(Backend, name)]
        return [*inherited, *self._shape_fallbacks]

    def fall_back(self, operator: str, cause: str) -> None:
        """Add `operator` and `cause` to `fallbacks`, and log a warning the first time that the pair is seen.

        A backend calls this when its kernel cannot handle a call. This only keeps the record: the caller must
        run the reference code itself. A worker's profile run exercises the model's shapes, so that fallbacks
        are found at start-up.
        """
        if (entry := f"{operator} ({cause})") not in self._shape_fallbacks:
            self._shape_fallbacks += (entry,)
            log.warning("%s runs on the reference backend, which is slower", entry)

    def prepare(self, numerics: Numerics) -> None:
        """Configure the backend for the model's quantization scheme and KV cache dtype.

        This is called before any weight is packed. A backend may raise an error if it does not support
        `numerics`.
        """

    def pools(self, layout: StateLayout, dtype: torch.dtype, pages: int, slots: int) -> Pools:
        """Allocate the KV cache and the recurrent state, in the layout that this backend's kernels use.

        The KV cache has `pages` pages. The recurrent state has `slots` slots, each of which holds one
        sequence's state.
        """
        if self.accelerator is None and self.page_tokens == BLOCK_TOKENS:
            return StatePools(layout, dtype, pages, slots)
        return DevicePools(layout, dtype, pages, slots, self.page_tokens, self.device, self.accelerator)

    def pack(self, matrix: Tensor | QuantizedMatrix, gated: bool) -> dict[str, Tensor]:
        """Convert an [outputs, inputs] weight matrix to the layout that this backend's kernels read.

        Return the packed tensors by name. They are saved in the weight cache on disk, and later passed to
        `bind`. If `gated`, the matrix is an expert's gate projection stacked on its up projection.
        """
        if isinstance(matrix, Tensor):
            return {"values": matrix}
        return {name: tensor for name, tensor in vars(matrix).items() if isinstance(tensor, Tensor)}

    def bind(self, packed: PackedMatrices) -> Any:
        """Move packed matrices to the device, and return a weight for `linear` or `fused_experts`."""
        tensors = {name: tensor.to(self.device) for name, tensor in packed.tensors.items()}
        return PackedMatrices(tensors, packed.format, packed.outputs, packed.inputs)

    def capture_graph(self, step: Callable[[], None]) -> Callable[[], None]:
        """Run `step` once and capture it, as with a CUDA graph. Return a function that replays the step.

        A replay reads the current contents of the same input tensors. A backend that cannot capture the step,
        such as this reference, returns `step` unchanged.
        """
        step()
        return step

    def in_torch(self, compute: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """Return `compute(*inputs)`, and include that call in any graph that is being captured.

        Models must wrap torch code that is not a backend operator, such as a collective, in this method,
        because the CPU backend's graphs otherwise record only its own kernels. `compute` may read only
        `inputs` and tensors that never change. It must return a float32 or int32 matrix.
        """
        return compute(*inputs)

    def take_rows(self, table: Tensor, indices: Tensor) -> Tensor:
        """Return `table[indices]` in float32, as in an embedding lookup."""
        return table[indices].float()

    def put_rows(self, x: Tensor, indices: Tensor, rows: Tensor) -> None:
        """Set `x[indices] = rows` in place."""
        x[indices] = rows

    def copy(self, x: Tensor, out: Tensor) -> None:
        out.copy_(x)

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return x * factor

    def add(self, x: Tensor, y: Tensor, y_factor: float = 1.0) -> Tensor:
        """Return `x + y * y_factor`."""
        return x + y * y_factor

    def rms_norm(self, x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
        """Return the RMSNorm of `x` over its last dimension, multiplied by `weight` unless that is None.

        An input with heads is normalized per head, and returned as [tokens, heads * width].
        """
        return F.rms_norm(x, x.shape[-1:], weight, eps).flatten(1)

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        return F.layer_norm(x, weight.shape, weight, bias, eps)

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        return _activate(x, activation)

    def glu(self, gate: Tensor, up: Tensor, gating: Gating) -> Tensor:
        """Return the gated linear unit `activation(gate) * up`, such as SwiGLU.

        `gating` gives the activation and the clamping limits. `up` is [tokens, width], and `gate` is either
        the same shape or [tokens, heads, head size].
        """
        return _glu(gate.flatten(1), up, gating)

    def linear(self, x: Tensor, weight: Any, bias: Tensor | None = None) -> Tensor:
        """Return `x @ weight.T + bias`. `weight` must come from `Backend.bind`.

        If `x` is [tokens, heads, width], `weight` holds one matrix per head, and each head is multiplied by
        its own matrix.
        """
        heads = x.unbind(1) if x.ndim == 3 else [x]
        product = torch.cat([_multiply(head, weight, index) for index, head in enumerate(heads)], dim=1)
        return product if bias is None else product + bias

    def select_experts(
        self, logits: Tensor, routing: Routing, bias: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Choose each token's experts from the router logits, and return (`topk_weights`, int32 `topk_ids`).

        This covers softmax routing (`topk_softmax`) and sigmoid routing within groups (`grouped_topk`). With
        groups, experts come only from the best groups, which are ranked by the sum of their top two scores.
        `bias` affects which experts are chosen, but not their weights. Ties go to the lower id. The weights
        are renormalized if `routing.normalize`, and then multiplied by `routing.scale`.
        """
        weights = logits.sigmoid() if routing.sigmoid else logits.softmax(-1)
        scores = (weights if routing.sigmoid else logits) + (0 if bias is None else bias)
        if routing.groups > 1:
            groups = scores.unflatten(1, (routing.groups, -1))
            order = groups.topk(2).values.sum(-1).sort(descending=True, stable=True).indices
            excluded = torch.zeros_like(order, dtype=torch.bool).scatter_(
                1, order[:, routing.active_groups :], True
            )
            scores = groups.masked_fill(excluded[..., None], -torch.inf).flatten(1)
        topk_ids = scores.sort(descending=True, stable=True).indices[:, : routing.active]
        topk_weights = weights.gather(1, topk_ids)
        if routing.normalize:
            topk_weights = topk_weights / (topk_weights.sum(-1, keepdim=True) + 1e-20)
        return topk_weights * routing.scale, topk_ids.int()

    def count_experts(self, topk_ids: Sequence[Tensor], is_token: Tensor, counts: Tensor) -> None:
        """Add the tokens that each layer routed to each expert to the int64 [layers, experts] `counts`.

        `topk_ids` has one [rows, active] tensor for each layer. The int32 `is_token` is 0 for padding rows.
        """
        layers, experts = counts.shape
        # Non-finite activations can give an id that is out of range, which must not fail the step.
        ids = torch.stack(list(topk_ids)).clamp_(0, experts - 1)
        ids += torch.arange(0, layers * experts, experts, dtype=torch.int32, device=ids.device)[:, None, None]
        # An NPU scatters int32 on its vector cores, but not int64.
        added = torch.zeros(layers * experts, dtype=torch.int32, device=ids.device)
        added.index_add_(0, ids.flatten(), is_token[:, None].expand_as(ids).flatten())
        counts += added.view_as(counts)

    def fused_experts(
        self, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, gate_up: Any, down: Any, gating: Gating
    ) -> Tensor:
        """Run each token through its top-k experts' gated MLPs, and sum the outputs with `topk_weights`.

        `gate_up` and `down` come from `bind`, and hold one matrix for each of this rank's experts. `topk_ids`
        indexes those matrices. An id of -1 in `topk_ids`, which marks an expert on another rank, is skipped.
        """
        out = x.new_zeros(len(x), down.outputs)
        for expert in sorted(set(topk_ids.flatten().tolist()) - {-1}):
            rows, columns = torch.where(topk_ids == expert)
            gate, up = _multiply(x[rows], gate_up, expert).chunk(2, dim=-1)
            out[rows] += _multiply(_glu(gate, up, gating), down, expert) * topk_weights[rows, columns, None]
        return out

    def rotary_cos_sin(self, positions: Tensor, frequencies: Tensor, magnitude: float) -> Tensor:
        """Return the rotary cosines and sines for `positions`, multiplied by `magnitude`.

        The result is [tokens, 2 * frequency count], with the cosines first. For M-RoPE, `positions` is
        [tokens, axes] and `frequencies` has one row per axis, and each angle is summed over the axes.
        """
        angles = positions[..., None].float() * frequencies
        angles = angles if positions.ndim == 1 else angles.sum(1)
        return torch.cat([angles.cos(), angles.sin()], dim=-1) * magnitude

    def apply_rotary_emb(self, x: Tensor, cos_sin: Tensor, interleaved: bool = False) -> None:
        """Apply rotary position embeddings in place to each head of `x`, which is [tokens, heads, width].

        `cos_sin` holds the cosines and sines from `rotary_cos_sin`, as [tokens, 2 * n]. Only the first 2 * n
        channels of a head are rotated. Channel i is paired with channel i + n (NeoX style), or if
        `interleaved` with the adjacent channel (GPT-J style).
        """
        rotated = x[..., : cos_sin.shape[1]]
        first, second = (rotated[..., 0::2], rotated[..., 1::2]) if interleaved else rotated.chunk(2, dim=-1)
        cos, sin = cos_sin[:, None].chunk(2, dim=-1)
        first[:], second[:] = first * cos - second * sin, second * cos + first * sin

    def hadamard(self, x: Tensor, block: int) -> Tensor:
        """Return the unnormalized Walsh-Hadamard transform of `x`, applied to each group of `block` channels.

        `block` is 32, 64 or 128.
        """
        return (x.reshape(-1, block) @ attention.hadamard_signs(block, x.device)).view(x.shape)

    def reshape_and_cache(self, x: Tensor, pages: Pages, batch: ForwardBatch) -> None:
        """Write each token's keys, values or latents `x` to the paged KV cache, at the token's position.

        A float cache gets the values clamped to its dtype's range and rounded. An int8 cache gets them
        quantized, with one scale for each token and head.
        """
        for sequence, rows in sequences(batch):
            scatter(pages, batch.page_table[sequence], batch.positions[rows], x[rows])

    def pool_and_cache(
        self,
        keys: Tensor,
        gates: Tensor,
        gate_bias: Tensor,
        open_pools: Tensor,
        pages: Tensor,
        batch: ForwardBatch,
    ) -> None:
        """Compress each group of consecutive tokens' indexer keys into one key, and write it to `pages`.

        The indexer selects the tokens that sparse attention reads. A group, called a pool, has
        `len(gate_bias)` tokens and starts at a multiple of that size. The pooled key is the mean of the
        tokens' keys, weighted per channel by a softmax of `gates + gate_bias`.

        A pooled key is cached only when all its tokens have arrived. Until then, the tokens' keys and gates
        are kept between steps in `open_pools`, which is [state slots, 2, pool size, width].
        """
        pool = len(gate_bias)
        for sequence, rows in sequences(batch):
            kept = open_pools[int(batch.slots[sequence])]
            (first, waiting) = divmod(int(batch.positions[rows][0]), pool)
            tokens = torch.cat([kept[:, :waiting], torch.stack([keys[rows], gates[rows]])], dim=1)
            finished, waiting = divmod(tokens.shape[1], pool)
            k, g = tokens[:, : finished * pool].unflatten(1, (finished, pool))
            entries = torch.arange(first, first + finished, device=self.device)
            scatter(pages, batch.page_table[sequence], entries, ((g + gate_bias).softmax(1) * k).sum(1))
            kept[:, :waiting] = tokens[:, finished * pool :]

    def paged_attention(
        self, queries: Tensor, keys: Pages, values: Pages, batch: ForwardBatch, scale: float
    ) -> Tensor:
        """Return causal attention over the paged KV cache, which must already hold this step's tokens.

        `queries` and the result are [tokens, heads * head size]. Several consecutive query heads may share a
        KV head. `scale` multiplies the scores before the softmax.
        """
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
        """Return bidirectional attention among all the tokens, with no KV cache, as in a vision encoder."""
        q, k, v = (_by_head(x, head_size) for x in (queries, keys, values))
        return _attend(q, k, v, None, scale)

    def indexer_topk(
        self, queries: Tensor, head_weights: Tensor, keys: Tensor, batch: ForwardBatch, count: int
    ) -> Tensor:
        """Select the positions that each token attends to in sparse attention (DeepSeek's lightning indexer).

        Each query token scores its sequence's cached indexer `keys`, and keeps the best `count`. A key's
        score is the sum over heads of `head_weight * relu(query . key)`. Ties go to the lower position. A key
        normally stands for one token. A key from `pool_and_cache` stands for a group of consecutive tokens,
        and selecting the key selects the whole group.

        The result is int32 [tokens, (count + 1) * group size - 1]. Each row lists the selected positions in
        ascending order, then the latest positions that do not yet fill a group, then -1 as padding. A backend
        may list the positions in another order.
        """
        return attention.indexer_topk(queries, head_weights, keys, batch, count, self.page_tokens)[0]

    def latent_attention(
        self,
        queries: Tensor,
        q_pe: Tensor | None,
        latents: Pages,
        k_pe: Tensor | None,
        batch: ForwardBatch,
        topk_indices: Tensor | None,
        scale: float,
    ) -> Tensor:
        """Return causal MLA attention, in which every head uses the cached latents as both keys and values.

        `queries` is [tokens, heads, latent size]. The product of the rotary parts `q_pe` and `k_pe` is added
        to the scores, unless they are None. If `topk_indices` is given, each token attends only to the
        positions in its row of `topk_indices`, in which -1 is padding.
        """
        return attention.latent(queries, q_pe, latents, k_pe, batch, topk_indices, scale)[0]

    def causal_conv1d(
        self, x: Tensor, conv_weight: Tensor, conv_state: Tensor, batch: ForwardBatch
    ) -> Tensor:
        """Return the SiLU of a causal depthwise convolution along each sequence, and update `conv_state`.

        `conv_weight` is [kernel size, width]. `conv_state` is [slots, kernel size - 1, width], and holds each
        sequence's latest inputs.
        """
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
        batch: ForwardBatch,
    ) -> Tensor:
        """Return linear attention by the gated delta rule, and update each sequence's recurrent `state`.

        `state` is [state slots, heads, key size, value size]. Queries and keys are L2-normalized here, and
        several consecutive value heads may share one query and key head. For each value head, `decay_logits`
        has either one value per key channel (KDA) or a single value (Gated DeltaNet). `decay_bound` is the
        lower bound of the log decay, or None for the unbounded softplus form.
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
        """Mix the [tokens, width] tensors in `parts` with per-token weights, to combine residual streams.

        `weights` is [tokens, sums * len(parts)], so one call can compute several weighted sums. The sums are
        concatenated, as [tokens, sums * width].
        """
        return (torch.unflatten(weights, 1, (-1, len(parts))) @ torch.stack(list(parts), dim=1)).flatten(1)

    def attention_residual_weights(
        self, parts: Sequence[Tensor], norm: Tensor, query: Tensor, eps: float
    ) -> Tensor:
        """Return the [tokens, len(parts)] weights with which a layer mixes earlier layers' outputs, `parts`.

        This implements attention residuals, which replace the plain residual sum. The weights are the softmax
        over the parts of `query . rms_norm(part)`, and `norm` is the weight of that RMSNorm.
        """
        return (F.rms_norm(torch.stack(list(parts), dim=1), norm.shape, norm, eps) @ query).softmax(-1)

    def hyper_connection_weights(
        self, logits: Tensor, scales: Tensor, bias: Tensor, streams: int, iterations: int, eps: float
    ) -> Tensor:
        """Compute the per-token weights that mix the parallel residual streams of hyper-connections (mHC).

        The result has the layout that `weighted_sum` takes. The first `streams` columns combine the streams
        into the sublayer's input. Then each new stream has `streams + 1` columns, which weight the old
        streams and the sublayer's output. The stream-to-stream weights go through `iterations` rounds of
        Sinkhorn normalization.
        """
        sizes = [streams, streams, streams**2]
        parts = zip(logits.split_with_sizes(sizes, 1), scales, bias.split_with_sizes(sizes), strict=True)
        before, after, mixing = (logit * scale + offset for logit, scale, offset in parts)
        mixing = mixing.unflatten(1, (streams, streams)).softmax(-1) + eps
        for dimension in [1, 2] * (iterations - 1) + [1]:
            mixing = mixing / (mixing.sum(dimension, keepdim=True) + eps)
        outgoing = torch.cat([mixing.mT, 2 * after.sigmoid()[..., None]], dim=2)
        return torch.cat([before.sigmoid() + eps, outgoing.flatten(1)], dim=1)

    # Operators for decode context parallelism. For these, `batch.positions` holds, for each query, the index
    # of the last token on this rank that the query may attend to, or -1 if there is none.

    def partial_attention(
        self, queries: Tensor, keys: Pages, values: Pages, batch: ForwardBatch, scale: float
    ) -> tuple[Tensor, Tensor]:
        """Compute `paged_attention` over this rank's shard of the KV cache, for decode context parallelism.

        Return the output, and the [tokens, heads] log-sum-exp of the scores for merging the ranks' outputs.
        """
        self._context_parallel_falls_back("paged_attention")
        return attention.partial(queries, keys, values, batch, scale)

    def partial_latent_attention(
        self,
        queries: Tensor,
        q_pe: Tensor | None,
        latents: Pages,
        k_pe: Tensor | None,
        batch: ForwardBatch,
        topk_indices: Tensor | None,
        scale: float,
    ) -> tuple[Tensor, Tensor]:
        """Compute MLA attention over this rank's shard of the KV cache, for decode context parallelism.

        Return the output, and the [tokens, heads] log-sum-exp of the scores for merging the ranks' outputs.
        """
        self._context_parallel_falls_back("latent_attention")
        return attention.latent(queries, q_pe, latents, k_pe, batch, topk_indices, scale)

    def indexer_topk_with_scores(self, index: IndexerInputs, batch: ForwardBatch) -> tuple[Tensor, Tensor]:
        """Select sparse attention's top-k positions as `indexer_topk` does, and also return their scores.

        The result is (positions, scores). The scores are [tokens, index.count]: one for each selected key, in
        order of position, padded with -inf. Decode context parallelism needs them to merge the ranks'
        selections.
        """
        self._context_parallel_falls_back("indexer_topk")
        return attention.indexer_topk(
            index.queries, index.head_weights, index.keys, batch, index.count, self.page_tokens
        )

    def _context_parallel_falls_back(self, operator: str) -> None:
        if type(self) is not Backend:
            self.fall_back(operator, "decode context parallelism")

    # Fused operators. Each is composed of the operators above, so a backend that lacks one loses only speed.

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
        """Return (the new residual `x + y * y_factor`, that residual normalized). `x` is not modified.

        Without `bias` the norm is RMSNorm, as in vLLM's `fused_add_rms_norm`. With `bias` it is LayerNorm.
        `consumer_weight` is the weight of the matmul that will read the normalized output. Given that weight,
        a backend may quantize the matmul's input in the same kernel.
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
        batch: ForwardBatch,
        scale: float,
    ) -> tuple[Tensor, Tensor]:
        """Run sparse MLA: select positions with `indexer_topk`, and attend to them with `latent_attention`.

        Return the attention output and the selected positions.
        """
        topk_indices = self.indexer_topk(index.queries, index.head_weights, index.keys, batch, index.count)
        attended = self.latent_attention(queries, q_pe, latents, k_pe, batch, topk_indices, scale)
        return attended, topk_indices

    def sample(
        self, logits: Tensor, batch: SamplingBatch, state: SamplingState, shard: VocabShard, out: Tensor
    ) -> None:
        """Sample a token from each position's logits into the int32 `out`, and add it to `state`'s counts.

        `logits` is [positions, this rank's shard of the vocabulary], and is left unchanged. Every rank of the
        shard's group must call this, and all get the same ids. `sampling.py` defines the draw.

        A position gets NO_TOKEN if its logits have a NaN or +inf, if no token is allowed, or if an earlier
        position of its request did not sample its draft token.
        """
        out.copy_(sampling.sample(logits, batch, state, shard))

    def logprobs(self, logits: Tensor, token_ids: Tensor, shard: VocabShard, out: Tensor) -> None:
        """Write the log-softmax of each position's logits, at `token_ids` and at the likeliest tokens.

        `logits` is sharded as for `sample`, and `out` is [positions, LOGPROBS_WIDTH]. Ties go to the lower
        id. Where fewer tokens than MAX_TOP_LOGPROBS are possible, the remaining ids are NO_TOKEN.
        """
        out.copy_(sampling.logprobs(logits, token_ids, shard))

    def lm_head_sample(
        self,
        hidden: Tensor,
        weight: Any,
        scale: float,
        batch: SamplingBatch,
        state: SamplingState,
        shard: VocabShard,
        token_ids: Tensor,
        logprobs: Tensor,
    ) -> None:
        """Run `sample` and then `logprobs` on the logits `linear(hidden, weight) * scale`.

        A backend may fuse these so that it need not store the logits. It may leave a position's `logprobs`
        unwritten unless its row's options have LOGPROBS.
        """
        logits = self.linear(hidden, weight)
        logits = logits if scale == 1 else self.scale(logits, scale)
        self.sample(logits, batch, state, shard, token_ids)
        if batch.options & SamplingOptions.LOGPROBS:
            self.logprobs(logits, token_ids, shard, logprobs)


FUSIONS = ("fused_add_norm", "indexed_attention", "lm_head_sample")

_SETUP = ("fall_back", "prepare", "pools", "pack", "bind", "capture_graph", "in_torch")
_METRICS = ("count_experts",)
_CONTEXT_PARALLEL = ("partial_attention", "partial_latent_attention", "indexer_topk_with_scores")

OPERATORS = [
    name
    for name, member in vars(Backend).items()
    if callable(member)
    and not name.startswith("_")
    and name not in (*_SETUP, *_METRICS, *_CONTEXT_PARALLEL, *FUSIONS)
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
    """Multiply `x` by the matrix of expert or head `index` in `weight`.

    If the weight's format has quantized activations, `x` is first quantized and dequantized.
    """
    if weight.format is None:
        return x @ weight.tensors["values"][index].float().T
    matrix = QuantizedMatrix(weight.format, **{name: stack[index] for name, stack in weight.tensors.items()})
    return fake_quantize_activations(x, weight.format) @ dequantize(matrix).T


def _by_head(x: Tensor, head_size: int) -> Tensor:
    return torch.unflatten(x, 1, (-1, head_size)).transpose(0, 1)


def _attend(q: Tensor, k: Tensor, v: Tensor, seen: Tensor | None, scale: float) -> Tensor:
    attended = F.scaled_dot_product_attention(q[None], k[None], v[None], seen, scale=scale, enable_gqa=True)
    return attended[0].transpose(0, 1).flatten(1)
