"""Defines sampling and log-probabilities in plain torch, over a batch and one shard of the vocabulary.

A token is sampled in four stages:

1. `compute_scores` applies the logit bias, the penalties, the `min_tokens` ban and the grammar bitmask.
2. `apply_filters` applies min-p, top-k and top-p, in that order.
3. `gumbel_noise` is added, times the temperature, and `pick_tokens` takes the highest result. This Gumbel-max
   draw follows softmax(scores / temperature), and needs neither a sum nor a generator's state.
4. `accept_tokens` compares the tokens with any draft tokens, and counts them for later penalties.

No shape depends on a value and no value is read on the host, so a device graph can capture everything. Tensor
parallel ranks exchange at most 256 numbers for each position at a time, and all get the same result.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from daybreak_core.sampling_params import MAX_TOP_LOGPROBS
from daybreak_engine.backends.sampling_inputs import (
    IS_STOP_TOKEN,
    NO_TOKEN,
    ONE_OUTPUT,
    RowParams,
    SamplingBatch,
    SamplingOptions,
    SamplingState,
    VocabShard,
)
from daybreak_engine.distributed.collectives import GroupCoordinator

Params = RowParams[Tensor, Tensor]

# top-p adds up probabilities as integers, in which the likeliest token has this mass. Integer sums do not
# depend on their order, so neither threads nor shards can move the threshold.
PEAK_MASS = 2**30
# The odd multipliers of `_hash`, as int32: 2^32 over the golden ratio, and three with good avalanche.
HASH_MULTIPLIERS = (0x9E3779B1 - 2**32, 0x7FEB352D, 0x846CA68B - 2**32, 0x735A2D97)
_RADIX_BITS = 8


def sample(logits: Tensor, batch: SamplingBatch, state: SamplingState, shard: VocabShard) -> Tensor:
    """Return each position's int32 token id, and update the token counts. See `Backend.sample`."""
    params = state.params_of(batch.rows)
    scores = compute_scores(logits, batch, params, state, shard)
    if batch.options & SamplingOptions.FILTERS:
        scores = apply_filters(scores, params, batch.options, shard.group)
    if batch.options & SamplingOptions.RANDOM:
        noise = gumbel_noise(params, batch.positions, _token_ids(shard, logits.device))
        scores = scores + params.temperature * noise
    best, columns = scores.max(1)
    best = torch.where(logits.amax(1) < torch.inf, best, torch.inf)  # A NaN fails the comparison too.
    return accept_tokens(pick_tokens(best, columns, shard), batch, params, state, shard)


def compute_scores(
    logits: Tensor, batch: SamplingBatch, params: Params, state: SamplingState, shard: VocabShard
) -> Tensor:
    """Return the logits after the bias and the penalties, with -inf for the tokens that are not allowed."""
    scores = logits
    if batch.options & SamplingOptions.BIAS:
        scores = torch.where(_uses(params, SamplingOptions.BIAS), scores + state.bias[batch.rows], scores)
    if batch.options & SamplingOptions.PENALTIES:
        entries = state.token_counts[batch.rows] * _uses(params, SamplingOptions.PENALTIES)
        if batch.draft_token_ids is not None:
            columns, is_local = _columns(batch.draft_token_ids, shard)
            follows = _earlier_positions(batch) & is_local
            entries.scatter_add_(1, columns.expand_as(follows), follows.int() * ONE_OUTPUT)
        penalty, counts = params.repetition_penalty, entries // ONE_OUTPUT
        repeated = torch.where(scores > 0, scores / penalty, scores * penalty)
        scores = torch.where(entries & ~IS_STOP_TOKEN != 0, repeated, scores)
        scores = scores - (params.presence_penalty * (counts > 0) + params.frequency_penalty * counts)
        is_banned = (entries & IS_STOP_TOKEN != 0) & (batch.positions[:, None] < params.min_length)
        scores = scores.masked_fill(is_banned, -torch.inf)
    if batch.bitmasks is not None and batch.bitmask_indices is not None:
        token_ids, indices = _token_ids(shard, logits.device), batch.bitmask_indices
        bits = batch.bitmasks[indices.clamp_min(0)][:, token_ids >> 3] >> (token_ids & 7) & 1
        scores = scores.masked_fill((bits == 0) & (indices[:, None] >= 0), -torch.inf)
    return scores


def apply_filters(
    scores: Tensor, params: Params, options: SamplingOptions, group: GroupCoordinator
) -> Tensor:
    """Return `scores` with -inf for the tokens that min-p, top-k or top-p removes.

    Top-k keeps a token if fewer than k tokens score higher. Top-p keeps it if those that score higher hold
    less than `top_p` of the probability that min-p and top-k left. So tokens that tie are kept together.
    """
    peak = _gather(scores.amax(1, keepdim=True), group).amax(0)
    scores = scores.masked_fill(scores < peak - params.min_p_gap, -torch.inf)
    if not options & (SamplingOptions.TOP_K | SamplingOptions.TOP_P):
        return scores
    ascending = scores.sort(1).values
    keys, width = _sort_keys(ascending), scores.shape[1]
    floor = torch.full_like(params.top_k, -(2**31))  # The lowest sort key that is kept.
    if options & SamplingOptions.TOP_K:
        floor = _lowest_kept_key(keys, lambda num_below: width - num_below, params.top_k, group)
    if options & SamplingOptions.TOP_P:
        weights = ((ascending - peak) / params.temperature).exp().nan_to_num(0.0)
        masses = (weights * PEAK_MASS).round().long() * (keys >= floor)
        below = F.pad(masses.cumsum(1), (1, 0))
        above = below[:, -1:] - below
        limit = (_sum(above[:, :1], group).float() * params.top_p).long().clamp_min(1)
        nucleus = _lowest_kept_key(keys, lambda num_below: above.gather(1, num_below), limit, group)
        floor = torch.where(_uses(params, SamplingOptions.TOP_P), floor.maximum(nucleus), floor)
    return scores.masked_fill(_sort_keys(scores) < floor, -torch.inf)


def gumbel_noise(params: Params, positions: Tensor, token_ids: Tensor) -> Tensor:
    """Return [positions, tokens] standard Gumbel noise, a pure function of the seed, position and token id.

    A token of probability p wins only with a uniform number of about p or less. So large noise comes from
    numbers near 0, where float32 is finest, and the number has 55 bits: with 32, each of the many tokens
    below 2^-32 would be drawn at the wrong rate.
    """
    counter = 2 * positions[:, None]
    low, high = (_hash(counter + word, params.seed_low, params.seed_high)[0] for word in (0, 1))
    bits, more_bits = _hash(token_ids, low, high)
    fraction = (_shift_right(more_bits, 8).float() + 0.5) * 2.0**-24
    uniform = ((_shift_right(bits, 1).float() + fraction) * 2.0**-31).clamp_max(1 - 2.0**-24)
    return -(-(-uniform).log1p()).log()


def pick_tokens(best: Tensor, columns: Tensor, shard: VocabShard) -> Tensor:
    """Return the int32 id of each position's best token over all ranks. Ties go to the lower id.

    `best` has the highest value in this rank's shard, and `columns` has its column. The result is NO_TOKEN
    where the highest value of all is not finite, so a rank reports bad logits as +inf.
    """
    token_ids = columns + shard.token_ids.start
    if shard.group.size > 1:
        values, candidates = shard.group.all_gather(torch.stack([best, token_ids.float()])).unbind(1)
        best, ranks = values.max(0)
        token_ids = candidates.gather(0, ranks[None])[0]
    return torch.where(best.isfinite(), token_ids.int(), NO_TOKEN)


def accept_tokens(
    token_ids: Tensor, batch: SamplingBatch, params: Params, state: SamplingState, shard: VocabShard
) -> Tensor:
    """Return `token_ids` with NO_TOKEN after each rejected draft token, and count the tokens that remain."""
    if batch.draft_token_ids is not None:
        is_rejected = (token_ids != batch.draft_token_ids) | (token_ids == NO_TOKEN)
        token_ids = token_ids.masked_fill((_earlier_positions(batch) & is_rejected).any(1), NO_TOKEN)
    if batch.options & SamplingOptions.PENALTIES:
        columns, is_local = _columns(token_ids, shard)
        is_counted = is_local & _uses(params, SamplingOptions.PENALTIES)[:, 0]
        entries = batch.rows.long() * len(shard.token_ids) + columns
        state.token_counts.view(-1).scatter_add_(0, entries, is_counted.int() * ONE_OUTPUT)
    return token_ids


def logprobs(logits: Tensor, token_ids: Tensor, shard: VocabShard) -> Tensor:
    """Return the logprobs of `token_ids` and of the likeliest tokens. See `Backend.logprobs`."""
    columns, is_local = _columns(token_ids, shard)
    own = logits.gather(1, columns[:, None]).masked_fill(~is_local[:, None], -torch.inf)
    top_columns = _top_columns(logits, min(MAX_TOP_LOGPROBS, logits.shape[1]))
    padding = (0, MAX_TOP_LOGPROBS - top_columns.shape[1])
    top = F.pad(logits.gather(1, top_columns), padding, value=-torch.inf)
    top_ids = F.pad((top_columns + shard.token_ids.start).float(), padding, value=NO_TOKEN)
    return merge_logprobs(logits.logsumexp(1, keepdim=True), own, top, top_ids, shard.group)


def merge_logprobs(lse: Tensor, own: Tensor, top: Tensor, top_ids: Tensor, group: GroupCoordinator) -> Tensor:
    """Combine what each rank found in its shard of the logits into [positions, LOGPROBS_WIDTH] logprobs.

    `lse` is the shard's log-sum-exp, and `own` is the given token's logit, or -inf if another rank has it.
    `top` and the float32 `top_ids` are the shard's highest logits, with equal ones in the order of their ids.
    """
    gathered = _gather(torch.cat([lse, own, top, top_ids], dim=1), group).transpose(0, 1)
    lse, own, top, top_ids = (part.flatten(1) for part in gathered.split([1, 1, *2 * [top.shape[1]]], dim=2))
    order = top.sort(dim=1, descending=True, stable=True).indices[:, :MAX_TOP_LOGPROBS]
    top = top.gather(1, order)
    values = torch.cat([own.amax(1, keepdim=True), top], dim=1) - lse.logsumexp(1, keepdim=True)
    return torch.cat([values, top_ids.gather(1, order).masked_fill(top == -torch.inf, NO_TOKEN)], dim=1)


def _top_columns(x: Tensor, count: int) -> Tensor:
    """Return the columns of each row's `count` highest values, in ascending order. Lower columns win ties."""
    last, width = x.topk(count).values[:, -1:], x.shape[1]
    priority = torch.arange(width, 0, -1, device=x.device).float() * (x == last)
    columns = priority.masked_fill(x > last, width + 1).topk(count).indices
    return columns.float().sort(1).values.long()  # An NPU sorts only floats on its vector cores.


def _lowest_kept_key(
    keys: Tensor, weigh_rest: Callable[[Tensor], Tensor], limit: Tensor, group: GroupCoordinator
) -> Tensor:
    """Return the lowest int32 for each position such that the tokens with higher keys weigh under `limit`.

    `keys` is this rank's ascending sort keys, and `weigh_rest(n)` is the weight of all but the first n. This
    is a radix select: each round adds up a cumulative histogram over the ranks, and fixes eight more bits.
    """
    digits = torch.arange(1, 2**_RADIX_BITS + 1, device=keys.device)
    low = torch.full_like(limit, -(2**31), dtype=torch.int64)
    for shift in range(32 - _RADIX_BITS, -1, -_RADIX_BITS):
        bin_ends = (low + digits * 2**shift - 1).int()
        weights = _sum(weigh_rest(torch.searchsorted(keys, bin_ends, right=True)), group)
        low = low + (weights >= limit).sum(1, keepdim=True) * 2**shift
    return low.int()


def _sort_keys(x: Tensor) -> Tensor:
    """Return int32 values that compare as the float32 values of `x` do."""
    bits = x.view(torch.int32)
    return torch.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


def _hash(counter: Tensor, key_low: Tensor, key_high: Tensor) -> tuple[Tensor, Tensor]:
    """Return two int32 hashes of `counter` under a 64-bit key. The arithmetic wraps around.

    The second is the state before `key_high` is added, so over random keys it is independent of the first.
    """
    spread, first, second, third = HASH_MULTIPLIERS
    x = counter * spread + key_low
    x = (x ^ _shift_right(x, 16)) * first
    halfway = x ^ _shift_right(x, 15)
    x = (halfway + key_high) * second
    return (x ^ _shift_right(x, 16)) * third, halfway


def _shift_right(x: Tensor, bits: int) -> Tensor:
    """Shift int32 values right as if they were unsigned."""
    return x >> bits & (1 << 32 - bits) - 1


def _uses(params: Params, option: SamplingOptions) -> Tensor:
    return params.options & int(option) != 0


def _token_ids(shard: VocabShard, device: torch.device) -> Tensor:
    return torch.arange(shard.token_ids.start, shard.token_ids.stop, dtype=torch.int32, device=device)


def _columns(token_ids: Tensor, shard: VocabShard) -> tuple[Tensor, Tensor]:
    """Return each token's column in the shard, and whether the shard has the token. If not, any column."""
    columns = token_ids.long() - shard.token_ids.start
    clamped = columns.clamp(0, len(shard.token_ids) - 1)
    return clamped, clamped == columns


def _earlier_positions(batch: SamplingBatch) -> Tensor:
    """Return a square matrix that is true at [i, j] if j is an earlier position of the same request as i."""
    return (batch.rows[:, None] == batch.rows) & (batch.positions[:, None] > batch.positions)


def _gather(x: Tensor, group: GroupCoordinator) -> Tensor:
    return group.all_gather(x) if group.size > 1 else x[None]


def _sum(x: Tensor, group: GroupCoordinator) -> Tensor:
    return group.all_reduce(x) if group.size > 1 else x
