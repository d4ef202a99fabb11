"""Implements the sampling that `backends/sampling.py` defines, without sorting.

Each program takes one tile of the vocabulary, so even a single position spreads over the GPU. A batch with no
min-p, top-k or top-p needs one pass over the logits. Otherwise the scores are stored, and each filter raises
a floor for every position, under which tokens are dropped. Top-k and top-p find their floors by radix
selection, from histograms of token counts or of probability mass.

Programs add to the histograms with integer atomics, whose order cannot matter. So a token depends neither on
the rest of the batch nor on the number of ranks.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from daybreak_engine.backends import sampling, sampling_inputs
from daybreak_engine.backends.sampling_inputs import (
    RowParams,
    SamplingBatch,
    SamplingOptions,
    SamplingState,
    VocabShard,
)
from daybreak_engine.backends.triton.kernels.common import as_rows, cdiv, empty, kernel, vocabulary_tile

# Kernels can read only those globals that are constexpr.
NUM_PARAMS = tl.constexpr(len(RowParams._fields))
BIAS, PENALTIES = (tl.constexpr(int(option)) for option in (SamplingOptions.BIAS, SamplingOptions.PENALTIES))
TOP_K, TOP_P = (tl.constexpr(int(option)) for option in (SamplingOptions.TOP_K, SamplingOptions.TOP_P))
IS_STOP_TOKEN, ONE_OUTPUT = map(tl.constexpr, (sampling_inputs.IS_STOP_TOKEN, sampling_inputs.ONE_OUTPUT))
SPREAD, FIRST, SECOND, THIRD = map(tl.constexpr, sampling.HASH_MULTIPLIERS)
PEAK_MASS, INF = tl.constexpr(float(sampling.PEAK_MASS)), tl.constexpr(float("inf"))
# Triton has no weighted histogram, so each bin costs a sum over the tile. That favours few bins.
DIGIT_BITS, DIGITS = tl.constexpr(4), tl.constexpr(16)


class SamplingTensors(NamedTuple):
    """Passes a `SamplingBatch` and its `SamplingState` to a kernel, with the bounds of the rank's shard."""

    rows: Tensor
    positions: Tensor
    draft_token_ids: Tensor
    bitmask_indices: Tensor
    bitmasks: Tensor
    params: sampling.Params  # Views of the columns of one [positions, NUM_PARAMS] tensor.
    bias: Tensor
    token_counts: Tensor
    first_token: int
    width: int


class Floors(NamedTuple):
    """Passes what the filters know of each position's scores to a kernel. All are float32."""

    tile_peaks: Tensor  # [positions, tiles], the highest score in each tile.
    peaks: Tensor  # [positions], the highest score on any rank.
    floors: Tensor  # [positions], the lowest score that is kept.


@triton.jit
def _locate(rows, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Return this program's [ROWS, 1] positions, which of them exist, and its [1, COLUMNS] columns."""
    index = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    return index, index < rows, tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]


@triton.jit
def _param(column, index, exists):
    """Return a column of `SamplingTensors.params` at the positions `index`."""
    return tl.load(column + tl.where(exists, index, 0) * NUM_PARAMS)


@triton.jit
def _any(condition):
    return tl.max(condition.to(tl.int32)) > 0


@triton.jit
def _compute_scores(logits, inputs, index, exists, column, has_drafts, bitmask_bytes):
    """Return a tile of `sampling.compute_scores`, with +inf for a logit that is NaN or +inf."""
    is_inside, token = exists & (column < inputs.width), inputs.first_token + column
    row = tl.load(inputs.rows + index, exists, 0).to(tl.int64)
    raw = tl.load(logits.data + index * logits.row + column, is_inside, -INF)
    options, in_state = _param(inputs.params.options, index, exists), row * inputs.width + column
    scores = raw + tl.load(inputs.bias + in_state, is_inside & (options & BIAS != 0), 0.0)

    is_penalized = exists & (options & PENALTIES != 0)
    if _any(is_penalized):
        entries = tl.load(inputs.token_counts + in_state, is_inside & is_penalized, 0)
        # The draft tokens of the request's earlier positions count as output.
        earlier, follows = index - 1, is_penalized & (has_drafts != 0)
        while _any(follows):
            follows &= tl.load(inputs.rows + earlier, follows & (earlier >= 0), -1) == row
            entries += tl.where(
                tl.load(inputs.draft_token_ids + earlier, follows, -1) == token, ONE_OUTPUT, 0
            )
            earlier -= 1
        penalty, counts = _param(inputs.params.repetition_penalty, index, exists), entries // ONE_OUTPUT
        repeated = tl.where(scores > 0, tl.div_rn(scores, penalty), scores * penalty)
        scores = tl.where(entries | IS_STOP_TOKEN != IS_STOP_TOKEN, repeated, scores)
        presence = tl.where(counts > 0, _param(inputs.params.presence_penalty, index, exists), 0.0)
        scores -= presence + _param(inputs.params.frequency_penalty, index, exists) * counts
        is_early = tl.load(inputs.positions + index, exists, 0) < _param(
            inputs.params.min_length, index, exists
        )
        scores = tl.where(is_early & (entries & IS_STOP_TOKEN != 0), -INF, scores)

    if bitmask_bytes > 0:
        bitmask = tl.load(inputs.bitmask_indices + index, exists, -1).to(tl.int64)
        bits = tl.load(
            inputs.bitmasks + bitmask * bitmask_bytes + token // 8, is_inside & (bitmask >= 0), 255
        )
        scores = tl.where(bits.to(tl.int32) >> token % 8 & 1 == 0, -INF, scores)
    return tl.where(raw < INF, scores, INF)


@triton.jit
def _shift_right(x, BITS: tl.constexpr):
    return (x.to(tl.uint32, bitcast=True) >> BITS).to(tl.int32, bitcast=True)


@triton.jit
def _hash(counter, key_low, key_high):
    x = counter * SPREAD + key_low
    x = (x ^ _shift_right(x, 16)) * FIRST
    halfway = x ^ _shift_right(x, 15)
    x = (halfway + key_high) * SECOND
    return (x ^ _shift_right(x, 16)) * THIRD, halfway


@triton.jit
def _gumbel_noise(seed_low, seed_high, position, token):
    """Return a tile of `sampling.gumbel_noise`."""
    low, _ = _hash(2 * position, seed_low, seed_high)
    high, _ = _hash(2 * position + 1, seed_low, seed_high)
    bits, more_bits = _hash(token, low, high)
    fraction = (_shift_right(more_bits, 8).to(tl.float32) + 0.5) * 2.0**-24
    uniform = tl.minimum((_shift_right(bits, 1).to(tl.float32) + fraction) * 2.0**-31, 1 - 2.0**-24)
    # This is -log1p(-uniform), which Triton lacks. `1 - uniform` would lose the small numbers that win.
    series = uniform * (1 + uniform * (0.5 + uniform * (1 / 3)))
    return -tl.log(tl.where(uniform < 2.0**-6, series, -tl.log(1 - uniform)))


@kernel
def _store_scores(
    logits, inputs, scores, tile_peaks, rows, has_drafts, bitmask_bytes,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Write a tile's scores and their maximum, for the filters."""
    index, exists, column = _locate(rows, ROWS, COLUMNS)
    tile = _compute_scores(logits, inputs, index, exists, column, has_drafts, bitmask_bytes)
    tl.store(scores + index * inputs.width + column, tile, exists & (column < inputs.width))
    tl.store(tile_peaks + index * tl.num_programs(1) + tl.program_id(1), tl.max(tile, 1)[:, None], exists)


@triton.jit
def _sort_key(x):
    """Return int64 values from 0 to 2^32 that compare as the float32 values of `x` do."""
    bits = x.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits).to(tl.int64) + 2**31


@triton.jit
def _from_sort_key(key):
    signed = (key - 2**31).to(tl.int32)
    return tl.where(signed < 0, -signed | -0x80000000, signed).to(tl.float32, bitcast=True)


@kernel
def _add_to_histogram(
    scores, inputs, known, search, histogram, rows, shift,
    OPTION: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Add a tile's weights to the histogram of the sort keys' digit at bit `shift`.

    Only the tokens whose higher digits are those found so far count. A token weighs 1 if `OPTION` is TOP_K,
    and its probability mass if it is TOP_P.
    """
    index, exists, column = _locate(rows, ROWS, COLUMNS)
    prefix, floor = tl.load(search + 2 * index, exists, 0), tl.load(known.floors + index, exists, 0.0)
    tile_peak = tl.load(known.tile_peaks + index * tl.num_programs(1) + tl.program_id(1), exists, 0.0)
    # Most tiles soon lie wholly under the floor or the prefix, and are not read.
    is_searched = exists & (_param(inputs.params.options, index, exists) & OPTION != 0) & (tile_peak >= floor)
    is_searched &= _sort_key(tile_peak) >> shift >> DIGIT_BITS >= prefix
    if not _any(is_searched):
        return
    is_read = is_searched & (column < inputs.width)
    tile = tl.load(scores + index * inputs.width + column, is_read, -INF)
    head = _sort_key(tile) >> shift
    is_counted = (head >> DIGIT_BITS == prefix) & (tile >= floor) & (tl.abs(tile) < INF)
    if not _any(is_counted):
        return
    if OPTION == TOP_P:
        distance = tl.where(is_counted, tile - tl.load(known.peaks + index, exists, 0.0), -INF)
        temperature = tl.where(is_searched, _param(inputs.params.temperature, index, exists), 1.0)
        weights = (tl.exp(tl.div_rn(distance, temperature)) * PEAK_MASS + 0.5).to(tl.int64)
    else:
        weights = is_counted.to(tl.int32)
    digits = (head & DIGITS - 1).to(tl.int32)
    for digit in range(DIGITS):
        total = tl.sum(tl.where(digits == digit, weights, 0), 1)[:, None].to(tl.int64)
        tl.atomic_add(histogram + index * DIGITS + digit, total, total > 0, sem="relaxed")


@kernel
def _choose_digit(
    inputs, known, search, totals, histogram, rows, shift, OPTION: tl.constexpr, ROWS: tl.constexpr
):
    """Fix the floor's digit at bit `shift` from all ranks' `totals`, and clear this rank's `histogram`.

    The floor is the lowest score above which the tokens weigh less than a limit. `search` is int64
    [positions, 2]: the digits found so far, and the limit less the weight of the tokens with higher digits.
    """
    index, exists, _ = _locate(rows, ROWS, 1)
    digit = tl.arange(0, DIGITS)[None, :]
    weights = tl.load(totals + index * DIGITS + digit, exists, 0)
    prefix, limit = tl.load(search + 2 * index, exists, 0), tl.load(search + 2 * index + 1, exists, 0)
    floor = tl.load(known.floors + index, exists, 0.0)
    tl.debug_barrier()  # Every thread has read before any writes.
    if shift == 32 - DIGIT_BITS:
        if OPTION == TOP_P:
            total = tl.sum(weights, 1)[:, None].to(tl.float32)
            limit = tl.maximum((total * _param(inputs.params.top_p, index, exists)).to(tl.int64), 1)
        else:
            limit = _param(inputs.params.top_k, index, exists).to(tl.int64)
    above = tl.sum(weights, 1)[:, None] - tl.cumsum(weights, 1)
    found = tl.sum((above >= limit).to(tl.int32), 1)[:, None]
    prefix = prefix * DIGITS + found
    if shift == 0:
        # If all tokens weigh less than the limit, every digit is 0, and the floor must stay.
        is_raised = (_param(inputs.params.options, index, exists) & OPTION != 0) & (prefix > _sort_key(floor))
        tl.store(known.floors + index, _from_sort_key(prefix), exists & is_raised)
        prefix *= 0  # Ready for the next filter.
    tl.store(search + 2 * index, prefix, exists)
    tl.store(search + 2 * index + 1, limit - tl.sum(tl.where(digit == found, above, 0), 1)[:, None], exists)
    tl.store(histogram + index * DIGITS + digit, 0, exists)


@kernel
def _draw(
    logits, inputs, scores, known, best, best_columns, rows, has_drafts, bitmask_bytes,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Add the noise to a tile's scores, and write the highest result and its column.

    If `scores` is None there are no filters, and the scores are computed here.
    """
    index, exists, column = _locate(rows, ROWS, COLUMNS)
    in_tiles = index * tl.num_programs(1) + tl.program_id(1)
    if scores is None:
        tile = _compute_scores(logits, inputs, index, exists, column, has_drafts, bitmask_bytes)
    else:
        # A bad logit can make the floor NaN, which must drop nothing.
        floor = tl.load(known.floors + index, exists, 0.0)
        is_read = exists & ~(tl.load(known.tile_peaks + in_tiles, exists, 0.0) < floor)
        tile = tl.load(scores + index * inputs.width + column, is_read & (column < inputs.width), -INF)
        tile = tl.where(tile < floor, -INF, tile)
    temperature = _param(inputs.params.temperature, index, exists)
    if _any((temperature > 0) & (tile > -INF)):
        position = tl.load(inputs.positions + index, exists, 0)
        seed_low = _param(inputs.params.seed_low, index, exists)
        seed_high = _param(inputs.params.seed_high, index, exists)
        tile += temperature * _gumbel_noise(seed_low, seed_high, position, inputs.first_token + column)
    value, offset = tl.max(tile, 1, return_indices=True)
    tl.store(best + in_tiles, value[:, None], exists)
    tl.store(best_columns + in_tiles, tl.program_id(1) * COLUMNS + offset[:, None], exists)


def sample(logits: Tensor, batch: SamplingBatch, state: SamplingState, shard: VocabShard) -> Tensor:
    (rows, width), params = logits.shape, state.params_of(batch.rows)
    # Absent tensors are replaced and flagged, so that a request's first grammar or draft compiles nothing.
    inputs = SamplingTensors(
        batch.rows,
        batch.positions,
        batch.rows if batch.draft_token_ids is None else batch.draft_token_ids,
        batch.rows if batch.bitmask_indices is None else batch.bitmask_indices,
        batch.rows.view(torch.uint8) if batch.bitmasks is None else batch.bitmasks,
        params,
        state.bias,
        state.token_counts,
        shard.token_ids.start,
        width,
    )
    flags = int(batch.draft_token_ids is not None), 0 if batch.bitmasks is None else batch.bitmasks.stride(0)
    tile = vocabulary_tile(width)
    grid = cdiv(rows, tile[0]), cdiv(width, tile[1])
    scores = known = None
    if batch.options & SamplingOptions.FILTERS:
        scores, tile_peaks = empty(logits, rows, width), empty(logits, rows, grid[1])
        _store_scores[grid](as_rows(logits), inputs, scores, tile_peaks, rows, *flags, *tile)
        peaks = tile_peaks.amax(1)
        peaks = shard.group.all_gather(peaks).amax(0) if shard.group.size > 1 else peaks
        known = Floors(tile_peaks, peaks, peaks - params.min_p_gap[:, 0])
        _raise_floors(scores, inputs, known, batch.options, shard)

    best, columns = empty(logits, rows, grid[1]), empty(logits, rows, grid[1], dtype=torch.int32)
    _draw[grid](as_rows(logits), inputs, scores, known, best, columns, rows, *flags, *tile)
    best, tiles = best.max(1)
    token_ids = sampling.pick_tokens(best, columns.gather(1, tiles[:, None])[:, 0], shard)
    return sampling.accept_tokens(token_ids, batch, params, state, shard)


def _raise_floors(
    scores: Tensor, inputs: SamplingTensors, known: Floors, options: SamplingOptions, shard: VocabShard
) -> None:
    """Raise `known.floors` to the lowest score that top-k keeps, and then to the lowest that top-p keeps."""
    (rows, tiles), tile = known.tile_peaks.shape, vocabulary_tile(inputs.width)
    search, histogram = (scores.new_zeros(rows, size, dtype=torch.int64) for size in (2, DIGITS.value))
    for option in (TOP_K.value, TOP_P.value):
        for shift in reversed(range(0, 32 if options & option else 0, DIGIT_BITS.value)):
            _add_to_histogram[cdiv(rows, tile[0]), tiles](
                scores, inputs, known, search, histogram, rows, shift, option, *tile
            )
            totals = shard.group.all_reduce(histogram) if shard.group.size > 1 else histogram
            _choose_digit[cdiv(rows, 32), 1](
                inputs, known, search, totals, histogram, rows, shift, option, 32
            )
