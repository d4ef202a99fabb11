// Implements the online softmax and the weighted sum of values, as in FlashAttention, for every attention
// kernel. Keys are processed in segments of a fixed length, counted from the first key.
//
// The running sums are rescaled once for each segment, and a masked key gets a weight of exactly zero, which
// changes no sum. So a query's result does not depend on which other queries share its tile.
#pragma once

#include "kernels/functions.h"

namespace daybreak::DAYBREAK_ISA {

constexpr int kSegment = 8 * kPageTokens;  // Keys in a segment. Latent attention uses fewer.
constexpr int kQueryBlock = 48;            // Maximum queries that share a segment while it is in cache.

// Tracks one query's running maximum score and softmax denominator. The query's weighted sum of values
// accumulates in its output row.
struct OnlineSoftmax {
  float max_score = -kInfinity, total = 0;

  // Replaces a segment's `span` scores with their unnormalized softmax weights, masking all but the first
  // `visible`. Returns the factor that rescales earlier sums to the new maximum. `scale` must be positive.
  INLINE float update(float* scores, int64_t visible, int64_t span, float scale) {
    for (int64_t i = std::max<int64_t>(visible, 0) / kLanes * kLanes; i < span; i += kLanes) {
      store(scores + i, keep_first(visible - i, load(scores + i), -kInfinity));
    }
    Vec maxima = splat(max_score), totals = {};
    for (int64_t i = 0; i < span; i += kLanes) maxima = max(maxima, load(scores + i));
    const float new_max = max_lanes(maxima), factor = scale * kLog2E,
                decay = exp2_nonpositive(splat(max_score - new_max) * factor)[0];
    for (int64_t i = 0; i < span; i += kLanes) {
      const Vec weights = exp2_nonpositive((load(scores + i) - new_max) * factor);
      store(scores + i, weights);
      totals += weights;
    }
    max_score = new_max;
    total = total * decay + sum_lanes(totals);
    return decay;
  }
};

// Views one head's keys or values in a segment, through a pointer for each page.
template <class T>
struct Segment {
  const T* pages[kSegment / kPageTokens];
  int64_t width, stride;
  const float* scales[kSegment / kPageTokens] = {};

  // For an int8 cache, multiplies `x` by the scales of the tokens from `token` on. Scaling the scores and
  // softmax weights in this way lets the inner loops use the codes as they are.
  INLINE Vec scaled(Vec x, int64_t token) const {
    if constexpr (kIsScaled<T>) return x * load(scales[token / kPageTokens] + token % kPageTokens);
    return x;
  }
};

// Does what `value_tile` does for one query's last columns, which are fewer than a vector.
template <class T>
void value_tail(const float* weights, float decay, const Segment<T>& values, int64_t span, float* out,
                int64_t column) {
  const int64_t left = values.width - column;
  Vec sum = load(out + column, left) * decay;
  for (int64_t token = 0; token < span; ++token) {
    const T* const row = values.pages[token / kPageTokens] + token % kPageTokens * values.stride;
    sum = multiply_add(splat(weights[token]), load(row + column, left), sum);
  }
  store(out + column, sum, left);
}

// Computes out = out * decay + weights @ values for R queries, over the columns from `column` on, C vectors
// at a time. `weights` is [R][span], and `values` is [span][width].
template <int R, int C, class T>
void value_tile(const float* const* weights, const float* decays, const Segment<T>& values, int64_t span,
                float* const* out, int64_t column = 0) {
  for (; column + C * kLanes <= values.width; column += C * kLanes) {
    Vec sums[R][C];
    UNROLL for (int r = 0; r < R; ++r) {
      UNROLL for (int c = 0; c < C; ++c) sums[r][c] = load(out[r] + column + c * kLanes) * decays[r];
    }
    for (int64_t token = 0; token < span; token += kPageTokens) {
      accumulate(sums, weights, token, values.pages[token / kPageTokens] + column, values.stride,
                 std::min<int64_t>(kPageTokens, span - token));
    }
    UNROLL for (int r = 0; r < R; ++r) {
      UNROLL for (int c = 0; c < C; ++c) store(out[r] + column + c * kLanes, sums[r][c]);
    }
  }
  if constexpr (C > 1) {
    value_tile<R, C / 2>(weights, decays, values, span, out, column);
  } else if (column < values.width) {
    for (int r = 0; r < R; ++r) value_tail(weights[r], decays[r], values, span, out[r], column);
  }
}

// Accumulates attention for up to kQueryBlock queries that read the same keys.
struct QueryBlock {
  int count = 0;
  int64_t longest = 0;  // The most keys that any of the queries attends to.
  float* out[kQueryBlock];
  int64_t visible[kQueryBlock];
  OnlineSoftmax softmax[kQueryBlock];

  // Adds a query that attends to the first `visible_keys` keys, and zeroes its output row, `result`. Queries
  // must be added in non-decreasing order of `visible_keys`.
  void add(int64_t visible_keys, float* result, int64_t width) {
    std::fill_n(result, width, 0.0f);
    longest = visible[count] = visible_keys;
    out[count++] = result;
  }

  // Accumulates the segment of `length` keys that begins at key `start`. For each tile of queries,
  // score(first query, height, span) must return [height][span] scores.
  template <class T, class Score>
  void attend(int64_t start, int64_t length, const Segment<T>& values, float scale, const Score& score) {
    for_tiles<kFloatRows>(count, [&](int first, auto height) {
      const int64_t span = std::min(length, visible[first + height - 1] - start);
      if (span <= 0) return;
      float* const* const scores = score(first, height, span);
      float decays[height];
      for (int r = 0; r < height; ++r) {
        decays[r] = softmax[first + r].update(scores[r], visible[first + r] - start, span, scale);
        for (int64_t i = 0; kIsScaled<T> && i < span; i += kLanes)
          store(scores[r] + i, values.scaled(load(scores[r] + i), i));
      }
      value_tile<height, tile_columns(height)>(scores, decays, values, span, out + first);
    });
  }

  // Returns the log-sum-exp of query q's scaled scores, or -inf if it attends to no key.
  float log_sum_exp(int q, float scale) const {
    return visible[q] ? softmax[q].max_score * scale + std::log(softmax[q].total) : -kInfinity;
  }

  // Divides each output row by its softmax denominator. A query that attends to no key gets zeros.
  void finish(int64_t width) {
    for (int q = 0; q < count; ++q) {
      if (!visible[q]) {
        std::fill_n(out[q], width, 0.0f);
        continue;
      }
      for (int64_t i = 0; i < width; i += kLanes)
        store(out[q] + i, load(out[q] + i, width - i) / softmax[q].total, width - i);
    }
  }
};

}  // namespace daybreak::DAYBREAK_ISA
