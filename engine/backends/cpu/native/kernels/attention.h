// Paged attention with an online softmax.
//
// Keys lie with their tokens across the lanes, so a score is the same chain of multiply-adds for
// one query as for many. The softmax is rescaled only at fixed positions, the ends of segments.
// A key that a query may not see gets a weight of exactly zero, which changes no sum.
#pragma once

#include "kernels/common.h"

namespace daybreak::DAYBREAK_ISA {

constexpr int kSegment = 8 * kPageTokens;
constexpr int kQueryBlock = 8 * kFloatRows;  // Queries that share a segment while it is in cache.

inline void run(const Store& op, Machine& machine) {
  const Pages& pages = op.pages;
  const int64_t token_step = pages.token_minor ? 1 : pages.width, step = pages.token_minor ? kPageTokens : 1;
  // Tasks own heads, not rows: neighbouring keys share cache lines.
  for_rows(machine, pages.heads, op.x.rows * pages.width, [&](int64_t head, int) {
    with_float_type(pages.storage, [&](auto type) {
      for (int64_t sequence = 0; sequence < op.batch.sequences(); ++sequence) {
        for (int64_t row = op.batch.row_starts[sequence]; row < op.batch.row_starts[sequence + 1]; ++row) {
          const int64_t position = op.batch.positions[row],
                        page = op.batch.page_table[sequence][position / kPageTokens];
          auto* const to = pages.head<decltype(type)>(page, head) + position % kPageTokens * token_step;
          const float* const from = op.x[row] + head * pages.width;
          for (int64_t i = 0, width = pages.width; i < width; ++i) narrow(from[i], to + i * step);
        }
      }
    });
  });
}

// One query's softmax so far. Its weighted sum of values is kept in its output row.
struct Softmax {
  float peak = -kInfinity, total = 0;

  // Turns a segment's `span` scores into weights, of which the query sees the first `visible`.
  // Returns the factor that brings earlier sums to the new peak.
  INLINE float absorb(float* scores, int64_t visible, int64_t span, float scale) {
    F8 peaks = splat(peak), totals = {};
    for (int64_t i = 0; i < span; i += kLanes) {
      F8 scaled = load(scores + i) * scale;
      if (i + kLanes > visible) scaled = keep_first(visible - i, scaled, -kInfinity);
      store(scores + i, scaled);
      peaks = max(peaks, scaled);
    }
    const float new_peak = max_lanes(peaks), decay = exp(splat(peak - new_peak))[0];
    for (int64_t i = 0; i < span; i += kLanes) {
      const F8 weights = exp(load(scores + i) - new_peak);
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
  int64_t width;
};

template <int R, class T>
void score_tile(const float* const* queries, const Segment<T>& keys, int64_t span, float* const* scores) {
  // A low tile needs more columns to hide the latency of its multiply-adds.
  constexpr int C = R <= 2 ? 4 : 2;
  for (int64_t token = 0; token < span; token += C * kLanes) {
    F8 sums[R][C] = {};
    accumulate(sums, queries, 0, keys.pages[token / kPageTokens] + token % kPageTokens, kPageTokens,
               keys.width);
    UNROLL for (int r = 0; r < R; ++r) {
      UNROLL for (int c = 0; c < C; ++c) store(scores[r] + token + c * kLanes, sums[r][c]);
    }
  }
}

// out = out * decay + weights . values, for the columns from `column` on.
template <int R, int C, class T>
void mix_tile(const float* const* weights, const float* decays, const Segment<T>& values, int64_t span,
              float* const* out, int64_t column = 0) {
  for (; column + C * kLanes <= values.width; column += C * kLanes) {
    F8 sums[R][C];
    UNROLL for (int r = 0; r < R; ++r) {
      UNROLL for (int c = 0; c < C; ++c) sums[r][c] = load(out[r] + column + c * kLanes) * decays[r];
    }
    for (int64_t token = 0; token < span; token += kPageTokens) {
      accumulate(sums, weights, token, values.pages[token / kPageTokens] + column, values.width,
                 std::min<int64_t>(kPageTokens, span - token));
    }
    UNROLL for (int r = 0; r < R; ++r) {
      UNROLL for (int c = 0; c < C; ++c) store(out[r] + column + c * kLanes, sums[r][c]);
    }
  }
  if constexpr (C > 1) mix_tile<R, C / 2>(weights, decays, values, span, out, column);
}

// Queries that read the same keys, in order of how many they see.
struct QueryBlock {
  int count = 0;
  int64_t longest = 0;
  const float* queries[kQueryBlock];
  float* out[kQueryBlock];
  int64_t visible[kQueryBlock];
  Softmax softmax[kQueryBlock];

  void add(const float* query, int64_t visible_keys, float* result, int64_t width) {
    std::fill_n(result, width, 0.0f);
    queries[count] = query;
    longest = visible[count] = visible_keys;
    out[count++] = result;
  }

  // Takes in the segment that begins at key number `start`.
  template <class K, class V>
  void attend(int64_t start, const Segment<K>& keys, const Segment<V>& values, float scale) {
    alignas(64) float buffer[kFloatRows][kSegment];
    float *scores[kFloatRows], decays[kFloatRows];
    for (int r = 0; r < kFloatRows; ++r) scores[r] = buffer[r];
    for_tiles<kFloatRows>(count, [&](int first, auto height) {
      const int64_t span = std::min<int64_t>(kSegment, visible[first + height - 1] - start);
      if (span <= 0) return;
      score_tile<height>(queries + first, keys, span, scores);
      for (int r = 0; r < height; ++r) {
        decays[r] = softmax[first + r].absorb(scores[r], visible[first + r] - start, span, scale);
      }
      mix_tile<height, (height <= 2 ? 4 : 2)>(scores, decays, values, span, out + first);
    });
  }

  void finish(int64_t width) {
    for (int q = 0; q < count; ++q) {
      for (int64_t i = 0; i < width; i += kLanes) store(out[q] + i, load(out[q] + i) / softmax[q].total);
    }
  }
};

// A sequence's queries for one KV head are numbered by row, then by query head.
struct AttentionTask {
  int32_t sequence, kv_head, first_query, end_query;
};

template <class T>
void attend(const Attention& op, const AttentionTask& task) {
  const int64_t group = op.queries.width / op.keys.width / op.keys.heads;
  const int64_t first_row = op.batch.row_starts[task.sequence],
                last_row = op.batch.row_starts[task.sequence + 1] - 1;
  QueryBlock block;
  for (int64_t query = task.first_query; query < task.end_query; ++query) {
    const int64_t row = first_row + query / group, head = task.kv_head * group + query % group;
    block.add(op.queries[row] + head * op.keys.width, op.batch.positions[op.causal ? row : last_row] + 1,
              op.out[row] + head * op.values.width, op.values.width);
  }
  for (int64_t start = 0; start < block.longest; start += kSegment) {
    Segment<T> keys{{}, op.keys.width}, values{{}, op.values.width};
    const int32_t* const pages = op.batch.page_table[task.sequence] + start / kPageTokens;
    for (int64_t p = 0; p * kPageTokens < std::min<int64_t>(kSegment, block.longest - start); ++p) {
      keys.pages[p] = op.keys.head<T>(pages[p], task.kv_head);
      values.pages[p] = op.values.head<T>(pages[p], task.kv_head);
    }
    block.attend(start, keys, values, op.scale);
  }
  block.finish(op.values.width);
}

inline void run(const Attention& op, Machine& machine) {
  const int32_t kv_heads = op.keys.heads, group = op.queries.width / op.keys.width / kv_heads;
  auto* const tasks = machine.scratch<AttentionTask>(
      kv_heads * (op.queries.rows * group / kQueryBlock + op.batch.sequences()));
  int64_t count = 0;
  for (int32_t kv_head = 0; kv_head < kv_heads; ++kv_head) {
    for (int32_t sequence = 0; sequence < op.batch.sequences(); ++sequence) {
      const int32_t queries = (op.batch.row_starts[sequence + 1] - op.batch.row_starts[sequence]) * group;
      for (int32_t first = 0; first < queries; first += kQueryBlock) {
        tasks[count++] = {sequence, kv_head, first, std::min(queries, first + kQueryBlock)};
      }
    }
  }
  with_float_type(op.keys.storage, [&](auto type) {
    machine.pool.run(count, [&](int64_t task, int) { attend<decltype(type)>(op, tasks[task]); });
  });
}

}  // namespace daybreak::DAYBREAK_ISA
