// The online softmax and the weighted sum of values, which every kind of attention shares.
//
// The softmax is rescaled only at fixed places, the ends of segments. A key that a query may not
// see gets a weight of exactly zero, which changes no sum.
#pragma once

#include "kernels/functions.h"

namespace daybreak::DAYBREAK_ISA {

constexpr int kSegment = 8 * kPageTokens;  // The longest.
constexpr int kQueryBlock = 48;            // Queries that share a segment while it is in cache.

// One query's softmax so far. Its weighted sum of values is kept in its output row.
struct Softmax {
  float peak = -kInfinity, total = 0;

  // Turns a segment's `span` scores into weights, of which the query sees the first `visible`.
  // Returns the factor that brings earlier sums to the new peak. The scale is positive.
  INLINE float absorb(float* scores, int64_t visible, int64_t span, float scale) {
    for (int64_t i = std::max<int64_t>(visible, 0) / kLanes * kLanes; i < span; i += kLanes) {
      store(scores + i, keep_first(visible - i, load(scores + i), -kInfinity));
    }
    Vec peaks = splat(peak), totals = {};
    for (int64_t i = 0; i < span; i += kLanes) peaks = max(peaks, load(scores + i));
    const float new_peak = max_lanes(peaks), factor = scale * kLog2E,
                decay = falling_exp2(splat(peak - new_peak) * factor)[0];
    for (int64_t i = 0; i < span; i += kLanes) {
      const Vec weights = falling_exp2((load(scores + i) - new_peak) * factor);
      store(scores + i, weights);
      totals += weights;
    }
    peak = new_peak;
    total = total * decay + sum_lanes(totals);
    return decay;
  }
};

// One head's keys or values in a segment, as a pointer for each page.
template <class T>
struct Segment {
  const T* pages[kSegment / kPageTokens];
  int64_t width, stride;
  const float* scales[kSegment / kPageTokens] = {};

  // A token's scale goes into its score or its weight, so that the sums run over bare codes.
  INLINE Vec scaled(Vec x, int64_t token) const {
    if constexpr (kIsScaled<T>) return x * load(scales[token / kPageTokens] + token % kPageTokens);
    return x;
  }
};

// out = out * decay + weights . values, for the last columns, which fill no vector.
template <class T>
void mix_ragged_end(const float* weights, float decay, const Segment<T>& values, int64_t span, float* out,
                    int64_t column) {
  const int64_t left = values.width - column;
  Vec sum = load(out + column, left) * decay;
  for (int64_t token = 0; token < span; ++token) {
    const T* const row = values.pages[token / kPageTokens] + token % kPageTokens * values.stride;
    sum = multiply_add(splat(weights[token]), load(row + column, left), sum);
  }
  store(out + column, sum, left);
}

// out = out * decay + weights . values, for the columns from `column` on.
template <int R, int C, class T>
void mix_tile(const float* const* weights, const float* decays, const Segment<T>& values, int64_t span,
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
    mix_tile<R, C / 2>(weights, decays, values, span, out, column);
  } else if (column < values.width) {
    for (int r = 0; r < R; ++r) mix_ragged_end(weights[r], decays[r], values, span, out[r], column);
  }
}

// Queries that read the same keys, in order of how many they see.
struct QueryBlock {
  int count = 0;
  int64_t longest = 0;
  float* out[kQueryBlock];
  int64_t visible[kQueryBlock];
  Softmax softmax[kQueryBlock];

  void add(int64_t visible_keys, float* result, int64_t width) {
    std::fill_n(result, width, 0.0f);
    longest = visible[count] = visible_keys;
    out[count++] = result;
  }

  // Takes in `length` keys from number `start` on. score(first, height, span) gives a row of
  // scores for each query of a tile.
  template <class T, class Score>
  void attend(int64_t start, int64_t length, const Segment<T>& values, float scale, const Score& score) {
    for_tiles<kFloatRows>(count, [&](int first, auto height) {
      const int64_t span = std::min(length, visible[first + height - 1] - start);
      if (span <= 0) return;
      float* const* const scores = score(first, height, span);
      float decays[height];
      for (int r = 0; r < height; ++r) {
        decays[r] = softmax[first + r].absorb(scores[r], visible[first + r] - start, span, scale);
        for (int64_t i = 0; kIsScaled<T> && i < span; i += kLanes)
          store(scores[r] + i, values.scaled(load(scores[r] + i), i));
      }
      mix_tile<height, tile_columns(height)>(scores, decays, values, span, out + first);
    });
  }

  float tile_lse(int q, float scale) const {
    return visible[q] ? softmax[q].peak * scale + std::log(softmax[q].total) : -kInfinity;
  }

  // A query that saw no key is left at zero.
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
