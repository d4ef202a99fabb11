"""Works out how much one operator call computes, reads and sends.

`RULES` has a function for each operator that multiplies by a weight or attends to keys. A rule takes the
default `Work`, the `CacheTensors` and the operator's own arguments, and returns the completed `Work`.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from daybreak_engine.backends.forward_batch import Int8Pages
from daybreak_engine.backends.reference import IndexerInputs
from daybreak_engine.shape_trace.packing import TracedWeight

# The delta rule decays each value of its recurrent state, reads it twice and updates it.
PRODUCTS_PER_STATE_VALUE = 4


class Work(NamedTuple):
    """Describes the cost of one operator call, in units that scale to any batch and context length.

    Products are multiply-adds. Each amount is for one row (token), unless its comment says otherwise.
    """

    operator: str
    activation_bytes: int = 0
    arithmetic: str = "attention"  # The key of the rate in a hardware profile's `tera_operations`.
    products: int = 0
    weight_bytes: int = 0  # Read once per step.
    # For routed experts, the layer's expert count and the experts per token. `products` and `weight_bytes`
    # are then for one expert.
    experts: int = 0
    top_k: int = 0
    exchanged_bytes: int = 0  # Sent to another data-parallel replica's experts, and received back.
    # The cost of each token that a row attends to. Sparse attention reads at most `max_keys` tokens.
    key_products: float = 0
    key_bytes: float = 0
    max_keys: int | None = None  # None means the whole context.
    slot_bytes: int = 0  # Recurrent state read and written, per sequence.
    link_bytes: float = 0  # Sent to the other tensor-parallel ranks.


@dataclass(frozen=True)
class CacheTensors:
    """Identifies a batch's KV cache and recurrent state tensors by `id`, to tell them from activations."""

    pages: Collection[int]
    slots: Collection[int]
    # The context tokens that one page covers, counting those on the other decode context parallel ranks.
    page_tokens: int


def work_of(operator: str, arguments: Sequence[Any], result: Any, states: CacheTensors) -> Work:
    """Return the cost of a call of `operator` with these arguments and this result.

    `states` identifies the arguments that are KV cache or recurrent state. Matmuls and attention have their
    own formulas, in `RULES`. Any other operator costs only the activations that it reads and writes, and the
    update of any recurrent state among its arguments.
    """
    tensors = list(tensors_in([*arguments, result]))
    pages = [x[0] for x in tensors if id(x) in states.pages]
    slots = [x[0] for x in tensors if id(x) in states.slots]
    rows = {len(x) for x in tensors_in([result])} or {len(tensors[0])}
    work = Work(
        operator,
        activation_bytes=sum(
            x.nbytes for x in tensors if len(x) in rows and id(x) not in (*states.pages, *states.slots)
        ),
        products=PRODUCTS_PER_STATE_VALUE * sum(slot.numel() for slot in slots),
        slot_bytes=2 * sum(slot.nbytes for slot in slots),
    )
    if rule := RULES.get(operator):
        work = rule(work, states, *arguments)
    key_bytes = sum(page.nbytes for page in pages) / states.page_tokens
    return work._replace(key_bytes=key_bytes) if work.key_products else work


def tensors_in(values: Iterable[Any]) -> Iterator[Tensor]:
    """Yield every tensor in `values`, including those in lists, tuples, `IndexerInputs` and `Int8Pages`."""
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)
        elif isinstance(value, IndexerInputs | Int8Pages):
            yield from tensors_in(vars(value).values())


def _products(weight: TracedWeight) -> int:
    return weight.passes * weight.count * weight.outputs * weight.inputs


def _linear(work: Work, _: CacheTensors, x: Tensor, weight: TracedWeight, *__: Any) -> Work:
    products = len(x) * _products(weight)
    return work._replace(arithmetic=weight.arithmetic, products=products, weight_bytes=weight.bytes)


def _fused_experts(work: Work, _: CacheTensors, x: Tensor, topk_weights: Tensor, *rest: Any) -> Work:
    _topk_ids, gate_up, down, _gating = rest
    return work._replace(
        arithmetic=gate_up.arithmetic,
        products=_products(gate_up) + _products(down),
        weight_bytes=gate_up.bytes + down.bytes,
        experts=gate_up.experts,
        top_k=topk_weights.shape[1],
        exchanged_bytes=2 * (x.nbytes + topk_weights.nbytes),
    )


def _paged_attention(work: Work, states: CacheTensors, queries: Tensor, keys: Tensor, *_: Any) -> Work:
    return work._replace(key_products=2 * queries.numel() * keys.shape[2] / states.page_tokens)


def _full_attention(work: Work, _: CacheTensors, queries: Tensor, keys: Tensor, *__: Any) -> Work:
    return work._replace(key_products=2 * queries.numel() * len(keys))


def _latent_attention(
    work: Work, states: CacheTensors, queries: Tensor, q_pe: Tensor | None, *rest: Any
) -> Work:
    latents, _k_pe, _batch, topk_indices, _scale = rest
    products = 2 * queries.numel() + (0 if q_pe is None else q_pe.numel())
    return work._replace(
        key_products=products * latents.shape[2] / states.page_tokens,
        max_keys=None if topk_indices is None else topk_indices.shape[1],
    )


def _indexer_topk(
    work: Work, states: CacheTensors, queries: Tensor, _: Tensor, keys: Tensor, *__: Any
) -> Work:
    return work._replace(key_products=queries.numel() * keys.shape[2] / states.page_tokens)


def _indexer_topk_with_scores(work: Work, states: CacheTensors, index: IndexerInputs, *_: Any) -> Work:
    return _indexer_topk(work, states, index.queries, index.head_weights, index.keys)


RULES: dict[str, Callable[..., Work]] = {
    "linear": _linear,
    "fused_experts": _fused_experts,
    "paged_attention": _paged_attention,
    "partial_attention": _paged_attention,
    "full_attention": _full_attention,
    "latent_attention": _latent_attention,
    "partial_latent_attention": _latent_attention,
    "indexer_topk": _indexer_topk,
    "indexer_topk_with_scores": _indexer_topk_with_scores,
}
