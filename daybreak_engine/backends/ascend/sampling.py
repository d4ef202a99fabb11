"""Implements the sampling that `backends/sampling.py` defines, in operations that suit an NPU.

The stages that the reference writes with shifts, `searchsorted` or int64 sums over the vocabulary are redone
here in int32 and float32. Those operations may leave the vector cores for the NPU's slow AICPU, and torch_npu
uploads the count of a shift, which a graph cannot hold. The noise is the reference's. Top-p adds up
probabilities in float32, so a token right at its boundary may fall on the other side.

torch_npu's own operators do not fit the definition. `npu_top_k_top_p` needs whole rows on one rank, stops at
a top-k of 1,024 and splits ties. `npu_top_k_top_p_sample` has the same limits on ranks and top-k.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from daybreak_engine.backends import sampling
from daybreak_engine.backends.ascend.tensors import concat, filled
from daybreak_engine.backends.sampling import HASH_MULTIPLIERS, Params
from daybreak_engine.backends.sampling_inputs import SamplingBatch, SamplingOptions, SamplingState, VocabShard
from daybreak_engine.distributed.collectives import GroupCoordinator

# The noise takes about 45 operations, so it is made for this many logits at a time, to stay in the L2 cache.
NOISE_VALUES = 1 << 22
_FAN_OUT = 64  # Of the search tree over a row's sorted scores.
_DIGITS = 256  # In each round of the radix selection among tensor ranks.
_INFINITY_BITS = 0x7F800000


def sample(logits: Tensor, batch: SamplingBatch, state: SamplingState, shard: VocabShard) -> Tensor:
    params = state.params_of(batch.rows)
    scores = sampling.compute_scores(logits, replace(batch, bitmasks=None), params, state, shard)
    if batch.bitmasks is not None and batch.bitmask_indices is not None:
        scores = scores.masked_fill(_is_masked(batch.bitmasks, batch.bitmask_indices, shard), -torch.inf)
    if batch.options & SamplingOptions.FILTERS:
        scores = scores.masked_fill(scores < _floors(scores, params, batch.options, shard.group), -torch.inf)
    if batch.options & SamplingOptions.RANDOM:
        best, columns = _draw(scores, params, batch.positions, shard)
    else:
        best, columns = scores.max(1)
    best = best.masked_fill(~(logits < torch.inf).all(1), torch.inf)  # A NaN fails the comparison too.
    return sampling.accept_tokens(sampling.pick_tokens(best, columns, shard), batch, params, state, shard)


def _is_masked(bitmasks: Tensor, indices: Tensor, shard: VocabShard) -> Tensor:
    """Return, for each position and each token of the shard, whether the position's grammar forbids it."""
    first_byte, first_bit = divmod(shard.token_ids.start, 8)
    own = bitmasks.index_select(0, indices.clamp_min(0))[:, first_byte : -(-shard.token_ids.stop // 8)]
    own = own.int().masked_fill(indices[:, None] < 0, 255)
    is_clear = own[..., None] & _bit_values(own.device) == 0
    return is_clear.flatten(1)[:, first_bit : first_bit + len(shard.token_ids)]


@cache
def _bit_values(device: torch.device) -> Tensor:
    return torch.cat([filled((1,), 1 << bit, torch.int32, device) for bit in range(8)])


def _floors(scores: Tensor, params: Params, options: SamplingOptions, group: GroupCoordinator) -> Tensor:
    """Return each position's lowest score that min-p, top-k and top-p keep. See `sampling.apply_filters`."""
    peak = scores.amax(1, keepdim=True)
    peak = group.all_gather(peak).amax(0) if group.size > 1 else peak
    floor = peak - params.min_p_gap
    if not options & (SamplingOptions.TOP_K | SamplingOptions.TOP_P):
        return floor
    descending = scores.sort(dim=1, descending=True).values
    lowest_kept = _among_ranks(descending, group) if group.size > 1 else _on_one_rank(descending)
    if options & SamplingOptions.TOP_K:
        counts = torch.arange(scores.shape[1] + 1, dtype=torch.float32, device=scores.device)
        floor = floor.maximum(lowest_kept(counts.expand(len(scores), -1), params.top_k.float()))
    if options & SamplingOptions.TOP_P:
        weights = (descending - peak).div_(params.temperature).exp_().masked_fill_(descending < floor, 0)
        masses = F.pad(weights.cumsum(1), (1, 0))
        total = group.all_reduce(masses[:, -1:]) if group.size > 1 else masses[:, -1:]
        # The likeliest token weighs 1, and is kept however small top_p is.
        nucleus = lowest_kept(masses, (total * params.top_p).clamp_min(0.5))
        floor = torch.where(params.options & int(SamplingOptions.TOP_P) != 0, floor.maximum(nucleus), floor)
    return floor


# Takes the weight of each row's n highest scores, [positions, width + 1], and a limit for each row. Returns
# the lowest score above which all ranks' tokens weigh less than the limit.
_LowestKept = Callable[[Tensor, Tensor], Tensor]


def _on_one_rank(descending: Tensor) -> _LowestKept:
    def lowest_kept(weights: Tensor, limit: Tensor) -> Tensor:
        return descending.gather(1, _count(weights[:, 1:-1] < limit).long())

    return lowest_kept


def _among_ranks(descending: Tensor, group: GroupCoordinator) -> _LowestKept:
    """Select by radix: each round weighs the tokens above 256 bounds on all ranks, and fixes eight bits."""
    count_above = _search_tree(descending)
    digits = torch.arange(1, _DIGITS + 1, device=descending.device)

    def lowest_kept(weights: Tensor, limit: Tensor) -> Tensor:
        low = torch.full_like(limit, -(2**31), dtype=torch.int64)
        for step in (_DIGITS**power for power in (3, 2, 1, 0)):
            above = group.all_reduce(weights.gather(1, count_above(_score_of(low + digits * step - 1))))
            low = low + _count(above >= limit).long() * step
        return _score_of(low)

    return lowest_kept


def _search_tree(descending: Tensor) -> Callable[[Tensor], Tensor]:
    """Return a function that counts each row's scores above each of its bounds, as `searchsorted` would.

    Each level of the tree has the last score of every `_FAN_OUT` of the level below.
    """
    levels, rows = list[Tensor](), len(descending)
    while not levels or descending.shape[1] > 1:
        # There is always some padding, so that no search runs off the end.
        padding = (0, _FAN_OUT - descending.shape[1] % _FAN_OUT)
        levels.append(F.pad(descending, padding, value=-torch.inf).view(rows, -1, _FAN_OUT))
        descending = levels[-1][:, :, -1]

    def count_above(bounds: Tensor) -> Tensor:
        row = torch.arange(rows, dtype=torch.int32, device=bounds.device)[:, None]
        count = torch.zeros_like(bounds, dtype=torch.int32)
        for level in reversed(levels):
            nodes = level.flatten(0, 1).index_select(0, (row * level.shape[1] + count).flatten())
            count = count * _FAN_OUT + _count(nodes > bounds.view(-1, 1)).view(bounds.shape)
        return count.long()

    return count_above


def _count(conditions: Tensor) -> Tensor:
    """Return the int32 number of true values in each row, as a column."""
    return conditions.sum(1, keepdim=True, dtype=torch.float32).int()


def _score_of(keys: Tensor) -> Tensor:
    """Return the float32 values whose order the integers `keys` follow. Keys out of range give infinities."""
    magnitudes = keys.abs().clamp_max(_INFINITY_BITS).int().view(torch.float32)
    return torch.where(keys < 0, -magnitudes, magnitudes)


def _draw(scores: Tensor, params: Params, positions: Tensor, shard: VocabShard) -> tuple[Tensor, Tensor]:
    """Add `sampling.gumbel_noise` times the temperature, and return each row's maximum and its column."""
    token_ids = torch.arange(
        shard.token_ids.start, shard.token_ids.stop, dtype=torch.int32, device=scores.device
    )
    counters = 2 * positions[:, None] + torch.arange(2, dtype=torch.int32, device=scores.device)
    keys, _ = _hash(counters, params.seed_low, params.seed_high)
    step, found = max(1, NOISE_VALUES // len(token_ids)), []
    for rows in (slice(first, first + step) for first in range(0, len(scores), step)):
        bits, more_bits = _hash(token_ids, keys[rows, :1], keys[rows, 1:])
        fraction = _shift_right(more_bits, 8).float().add_(0.5).mul_(2.0**-24)
        # The top 31 of the 32 bits, in two parts that float32 holds exactly.
        whole = _shift_right(bits, 16).float().mul_(2.0**15).add_((bits & 0xFFFE).float(), alpha=0.5)
        uniform = whole.add_(fraction).mul_(2.0**-31).clamp_max_(1 - 2.0**-24)
        # This is -log1p(-uniform). CANN does not promise `log1p` to be precise for the small numbers that
        # win.
        series = torch.addcmul(uniform, uniform, uniform, value=0.5)
        exponential = torch.where(uniform < 2.0**-8, series, (1 - uniform).log_().neg_())
        found.append(
            torch.addcmul(scores[rows], params.temperature[rows], exponential.log_(), value=-1).max(1)
        )
    return concat([part.values for part in found]), concat([part.indices for part in found])


def _hash(counter: Tensor, key_low: Tensor, key_high: Tensor) -> tuple[Tensor, Tensor]:
    # The multipliers are tensors, because a scalar factor may pass through float32.
    spread, first, second, third = (filled((1,), n, torch.int32, counter.device) for n in HASH_MULTIPLIERS)
    x = counter * spread + key_low
    x = _shift_right(x, 16).bitwise_xor_(x).mul_(first)
    halfway = _shift_right(x, 15).bitwise_xor_(x)
    x = (halfway + key_high).mul_(second)
    return _shift_right(x, 16).bitwise_xor_(x).mul_(third), halfway


def _shift_right(x: Tensor, bits: int) -> Tensor:
    """Shift int32 values right by 8 bits or more, as if they were unsigned.

    With the low bits cleared, at most 24 remain, so the division is exact even if it is done in float32.
    """
    return (x & -(1 << bits)).floor_divide_(1 << bits).bitwise_and_((1 << 32 - bits) - 1)
