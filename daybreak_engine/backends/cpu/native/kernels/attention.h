// Implements paged attention, for prefill and decode alike, with the online softmax in softmax.h.
//
// Each parallel task takes up to kQueryBlock queries of one sequence and one KV head through all their keys,
// so a context is never split among threads. A page stores its keys as [width][tokens], which gives each
// token its own lane. A score is therefore the same chain of multiply-adds for one query as for many.
#pragma once

#include "kernels/softmax.h"

namespace daybreak::DAYBREAK_ISA {

// Computes scores[r][token] = queries[r] . key[token], for R queries and the first `span` keys of a segment.
template <int R, class T>
void score_tile(const float* const* queries, const Segment<T>& keys, int64_t span, float* const* scores) {
  constexpr int C = tile_columns(R);
  for (int64_t token = 0; token < span; token += C * kLanes) {
    Vec sums[R][C] = {};
    accumulate(sums, queries, 0, keys.pages[token / kPageTokens] + token % kPageTokens, keys.stride,
               keys.width);
    UNROLL for (int r = 0; r < R; ++r) {
      UNROLL for (int c = 0; c < C; ++c)
          store(scores[r] + token + c * kLanes, keys.scaled(sums[r][c], token + c * kLanes));
    }
  }
}

// Names a range of one sequence's queries for one KV head. The queries are numbered by row, and within a row
// by the query heads that share the KV head.
struct AttentionTask {
  int32_t sequence, kv_head, first_query, end_query;
};

// Computes attention for one task's queries, one segment of keys at a time. T is the cache's element type.
template <class T>
void attend(const Attention& op, const AttentionTask& task) {
  const int64_t group = op.queries.width / op.keys.width / op.keys.heads;
  const int64_t first_row = op.batch.row_starts[task.sequence],
                last_row = op.batch.row_starts[task.sequence + 1] - 1;
  QueryBlock block;
  const float* queries[kQueryBlock];
  alignas(64) float buffer[kFloatRows][kSegment];
  float* scores[kFloatRows];
  for (int r = 0; r < kFloatRows; ++r) scores[r] = buffer[r];
  for (int64_t query = task.first_query; query < task.end_query; ++query) {
    const int64_t row = first_row + query / group, head = task.kv_head * group + query % group;
    queries[block.count] = op.queries[row] + head * op.keys.width;
    block.add(op.batch.positions[op.causal ? row : last_row] + 1, op.out[row] + head * op.values.width,
              op.values.width);
  }
  Segment<T> keys{{}, op.keys.width, kPageTokens}, values{{}, op.values.width, op.values.entry_stride};
  for (int64_t start = 0; start < block.longest; start += kSegment) {
    const int32_t* const pages = op.batch.page_table[task.sequence] + start / kPageTokens;
    for (int64_t p = 0; p * kPageTokens < std::min<int64_t>(kSegment, block.longest - start); ++p) {
      keys.pages[p] = op.keys.head<T>(pages[p], task.kv_head);
      values.pages[p] = op.values.head<T>(pages[p], task.kv_head);
      if constexpr (kIsScaled<T>) {
        __builtin_prefetch(keys.scales[p] = op.keys.head_scales(pages[p], task.kv_head), 0, 2);
        __builtin_prefetch(values.scales[p] = op.values.head_scales(pages[p], task.kv_head), 0, 2);
      }
      // Pages are scattered in memory, so touch the start of each to set the hardware prefetcher going.
      for (int i = 0; i < 512; i += 64 / sizeof(T)) {
        __builtin_prefetch(keys.pages[p] + i, 0, 2);
        __builtin_prefetch(values.pages[p] + i, 0, 2);
      }
    }
    block.attend(start, kSegment, values, op.scale, [&](int first, auto height, int64_t span) {
      score_tile<height>(queries + first, keys, span, scores);
      return scores;
    });
  }
  block.finish(op.values.width);
  for (int q = 0; op.lse && q < block.count; ++q)
    op.lse[(block.out[q] - op.out.data) / op.values.width] = block.log_sum_exp(q, op.scale);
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
  with_page_type(op.keys, [&](auto type) {
    machine.pool.run(count, [&](int64_t task, int) { attend<decltype(type)>(op, tasks[task]); });
  });
}

}  // namespace daybreak::DAYBREAK_ISA
