// Attention in which all heads read one latent for each token, as both key and value.
//
// Latents lie token by token, so a selection reads only its own rows. It is therefore the queries
// that lie across the lanes of the score.
#pragma once

#include "kernels/softmax.h"

namespace daybreak::DAYBREAK_ISA {

constexpr int kLatentSegment = 2 * kPageTokens;  // As floats, these stay in the second-level cache.

// Queries are numbered by row, then by head. A task's are of one sequence, and if there is a
// selection, of one row.
struct LatentTask {
  int32_t sequence, first_query, end_query;
};

// One thread's working memory.
struct LatentSpace {
  int64_t width;   // Of a latent with its extra key.
  float* queries;  // [width][kQueryBlock]
  float* latents;  // [kLatentSegment][width]
};

class LatentSpaces {
 public:
  LatentSpaces(const LatentAttention& op, Machine& machine)
      : width_(op.queries.width + op.extra_queries.width),
        memory_(machine.scratch<float>(machine.pool.threads() * width_ * (kQueryBlock + kLatentSegment))) {}

  LatentSpace operator[](int thread) const {
    float* const own = memory_ + thread * width_ * (kQueryBlock + kLatentSegment);
    return {width_, own, own + width_ * kQueryBlock};
  }

 private:
  int64_t width_;
  float* memory_;
};

// scores[query][token] for C vectors of queries from `first_query` on.
template <int C>
void score_latents(const LatentSpace& space, int first_query, int span, float* const* scores) {
  constexpr int kTokens = C < kPanelVectors && kFloatRows > 2 ? 8 : kFloatRows;
  for_tiles<kTokens>(span, [&](int first, auto height) {
    constexpr int R = height;
    const float* tokens[R];
    for (int r = 0; r < R; ++r) tokens[r] = space.latents + (first + r) * space.width;
    Vec sums[R][C] = {};
    accumulate(sums, tokens, 0, space.queries + first_query, kQueryBlock, space.width);
    alignas(64) float results[R][C * kLanes];
    UNROLL for (int r = 0; r < R; ++r) {
      UNROLL for (int c = 0; c < C; ++c) store(results[r] + c * kLanes, sums[r][c]);
    }
    for (int q = 0; q < C * kLanes; ++q) {
      for (int r = 0; r < R; ++r) scores[first_query + q][first + r] = results[r][q];
    }
  });
}

// Widens the latents of `span` keys from number `start` on. `selected` may be null.
template <class T>
void gather_latents(const LatentAttention& op, const int32_t* pages, const int32_t* selected, int64_t start,
                    int span, const LatentSpace& space) {
  const auto row_of = [&](const Pages& state, int key) {
    const int64_t position = selected ? selected[start + key] : start + key;
    return state.head<T>(pages[position / kPageTokens], 0) + position % kPageTokens * state.width;
  };
  const int64_t rank = op.latents.width;
  for (int key = 0; key < span; ++key) {
    float* const to = space.latents + key * space.width;
    if (key + 1 < span) {
      for (int64_t i = 0; i < rank; i += 64 / sizeof(T)) __builtin_prefetch(row_of(op.latents, key + 1) + i);
    }
    widen(row_of(op.latents, key), to, rank);
    if (space.width > rank) widen(row_of(op.extra_keys, key), to + rank, space.width - rank);
  }
}

inline void attend(const LatentAttention& op, const LatentTask& task, const LatentSpace& space) {
  const int64_t heads = op.queries.heads, rank = op.latents.width;
  const int32_t* const selected = op.selection.data ? op.selection[task.first_query / heads] : nullptr;
  const auto is_position = [](int32_t entry) { return entry >= 0; };
  const int64_t chosen =
      selected ? std::partition_point(selected, selected + op.selection.width, is_position) - selected : 0;

  QueryBlock block;
  for (int64_t query = task.first_query; query < task.end_query; ++query) {
    const int64_t row = query / heads, head = query % heads;
    float* column = space.queries + block.count;
    for (const Heads& part : {op.queries, op.extra_queries}) {
      for (int64_t i = 0; i < part.width; ++i, column += kQueryBlock) *column = part.at(row, head)[i];
    }
    block.add(selected ? chosen : op.batch.positions[row] + 1, op.out[row] + head * rank, rank);
  }
  // Spare lanes are never read back, but leftovers in them could be subnormal, which is slow.
  for (int q = block.count; q % kLanes; ++q) {
    for (int64_t i = 0; i < space.width; ++i) space.queries[i * kQueryBlock + q] = 0;
  }

  alignas(64) float buffer[kQueryBlock][kLatentSegment];
  float* scores[kQueryBlock];
  for (int q = 0; q < kQueryBlock; ++q) scores[q] = buffer[q];
  const Segment<float> values{{space.latents, space.latents + kPageTokens * space.width}, rank, space.width};
  for (int64_t start = 0; start < block.longest; start += kLatentSegment) {
    const int span = std::min<int64_t>(kLatentSegment, block.longest - start);
    with_float_type(op.latents.storage, [&](auto type) {
      gather_latents<decltype(type)>(op, op.batch.page_table[task.sequence], selected, start, span, space);
    });
    for (int first = 0; first < block.count; first += kPanel) {
      with_height<kPanelVectors>(ceil_div(std::min(kPanel, block.count - first), kLanes),
                                 [&](auto vectors) { score_latents<vectors>(space, first, span, scores); });
    }
    block.attend(start, kLatentSegment, values, op.scale,
                 [&](int first, auto, int64_t) { return scores + first; });
  }
  block.finish(rank);
  for (int q = 0; op.log_totals && q < block.count; ++q)
    op.log_totals[task.first_query + q] = block.log_total(q, op.scale);
}

// Smaller blocks when that is the only way to feed every thread.
inline int32_t queries_per_task(const LatentAttention& op, const Machine& machine) {
  const int64_t queries = op.queries.rows * op.queries.heads;
  return std::min<int64_t>(kQueryBlock, ceil_div(queries, machine.pool.threads() * kLanes) * kLanes);
}

inline void run(const LatentAttention& op, Machine& machine) {
  const int32_t heads = op.queries.heads, rows = op.queries.rows, per_task = queries_per_task(op, machine);
  auto* const tasks = machine.scratch<LatentTask>(rows * ceil_div(heads, per_task));
  int64_t count = 0;
  for (int32_t row = 0, end; row < rows; row = end) {
    const int32_t sequence = op.batch.sequence_of(row);
    end = op.selection.data ? row + 1 : op.batch.row_starts[sequence + 1];
    for (int32_t first = row * heads; first < end * heads; first += per_task) {
      tasks[count++] = {sequence, first, std::min(end * heads, first + per_task)};
    }
  }
  const LatentSpaces spaces(op, machine);
  machine.pool.run(count, [&](int64_t task, int thread) { attend(op, tasks[task], spaces[thread]); });
}

}  // namespace daybreak::DAYBREAK_ISA
