// Implements MLA attention, dense or sparse, in which all heads read one latent for each token as both key
// and value. It uses the online softmax in softmax.h.
//
// A page stores its latents as [tokens][width], so sparse attention reads only the rows that it selects.
// Unlike in attention.h, the lanes of a score vector therefore hold different queries. Each parallel task
// takes a block of queries through all their keys, and gathers one segment of latents at a time as floats. No
// sum crosses lanes or threads while scoring, so the result is batch-invariant.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <chrono>

#include "kernels/softmax.h"

namespace daybreak::DAYBREAK_ISA {

constexpr int kLatentSegment = 2 * kPageTokens;  // Keys in a segment. As floats, they fit the L2 cache.

// Names a range of queries, which are numbered by the batch's row and then by head. A task's queries all
// belong to one sequence, and in sparse attention to one row.
struct LatentTask {
  int32_t sequence, first_query, end_query;
};

// Points to one thread's scratch memory for transposed queries and gathered latents.
struct LatentWorkspace {
  int64_t width;   // The width of a latent plus that of its `k_pe`.
  float* queries;  // [width][kQueryBlock]
  float* latents;  // [kLatentSegment][width]
};

// Allocates a LatentWorkspace for each thread.
class LatentWorkspaces {
 public:
  LatentWorkspaces(const LatentAttention& op, Machine& machine)
      : width_(op.queries.width + op.q_pe.width),
        memory_(machine.scratch<float>(machine.pool.threads() * width_ * (kQueryBlock + kLatentSegment))) {}

  LatentWorkspace operator[](int thread) const {
    float* const own = memory_ + thread * width_ * (kQueryBlock + kLatentSegment);
    return {width_, own, own + width_ * kQueryBlock};
  }

 private:
  int64_t width_;
  float* memory_;
};

// Computes scores[query][token] for C * kLanes queries from `first_query` on, and `span` gathered latents.
template <int C>
void score_latents(const LatentWorkspace& workspace, int first_query, int span, float* const* scores) {
  constexpr int kTokens = C < kPanelVectors && kFloatRows > 2 ? 8 : kFloatRows;
  for_tiles<kTokens>(span, [&](int first, auto height) {
    constexpr int R = height;
    const float* tokens[R];
    for (int r = 0; r < R; ++r) tokens[r] = workspace.latents + (first + r) * workspace.width;
    Vec sums[R][C] = {};
    accumulate(sums, tokens, 0, workspace.queries + first_query, kQueryBlock, workspace.width);
    alignas(64) float results[R][C * kLanes];
    UNROLL for (int r = 0; r < R; ++r) {
      UNROLL for (int c = 0; c < C; ++c) store(results[r] + c * kLanes, sums[r][c]);
    }
    for (int q = 0; q < C * kLanes; ++q) {
      for (int r = 0; r < R; ++r) scores[first_query + q][first + r] = results[r][q];
    }
  });
}

// Locates in the paged cache the `count` keys that a task attends to. They are at the positions in
// `selected`, or at positions 0 to count - 1 if it is null.
struct LatentKeys {
  const int32_t *pages, *selected;
  int64_t count;

  int64_t position(int64_t key) const { return selected ? selected[key] : key; }
  int64_t page(int64_t key) const { return pages[position(key) / kPageTokens]; }
  int64_t entry(int64_t key) const { return position(key) % kPageTokens; }
  template <class T>
  const T* row(const Pages& state, int64_t key) const {
    return state.head<T>(page(key), 0) + entry(key) * state.entry_stride;
  }
};

// Prefetches the selected latents when the cache is a mapped file.
//
// A page fault reads one OS page and blocks. So this touches the rows in turn until one is slow enough to
// have come from the disk, and then requests all the rest with madvise, so that their reads overlap. If every
// row is in memory, it makes no system call.
template <class T>
void read_ahead(const LatentAttention& op, const LatentKeys& keys) {
  using Clock = std::chrono::steady_clock;
  constexpr auto kDiskRead = std::chrono::microseconds(20);
  static const uintptr_t page_bytes = sysconf(_SC_PAGESIZE);
  int64_t key = 0;
  for (auto before = Clock::now(); key < keys.count;) {
    *reinterpret_cast<const volatile char*>(keys.row<T>(op.latents, key++));
    const auto now = Clock::now();
    if (now - std::exchange(before, now) > kDiskRead) break;
  }
  for (uintptr_t first = 0, end = 0; key < keys.count; ++key) {
    const auto row = reinterpret_cast<uintptr_t>(keys.row<T>(op.latents, key));
    const uintptr_t row_end = row + op.latents.entry_stride * sizeof(T);
    if (first <= row && row_end <= end) continue;
    first = row / page_bytes * page_bytes;
    end = ceil_div(row_end, page_bytes) * page_bytes;
    posix_madvise(reinterpret_cast<void*>(first), end - first, POSIX_MADV_WILLNEED);
  }
}

// Copies the latents or the `k_pe` of `span` keys, from key `start` on, into float rows that lie `stride`
// apart. An int8 cache is dequantized.
inline void gather(const Pages& state, const LatentKeys& keys, int64_t start, int span, float* to,
                   int64_t stride) {
  with_page_type(state, [&](auto type) {
    using T = decltype(type);
    const int64_t width = state.width;
    for (int64_t key = start; key < start + span; ++key, to += stride) {
      if (key + 1 < start + span) {
        const T* const next = keys.row<T>(state, key + 1);
        for (int64_t i = 0; i < width; i += 64 / sizeof(T)) __builtin_prefetch(next + i);
      }
      const T* const from = keys.row<T>(state, key);
      if constexpr (kIsScaled<T>) {
        const float scale = state.head_scales(keys.page(key), 0)[keys.entry(key)];
        for (int64_t i = 0; i < width; i += kLanes)
          store(to + i, load(from + i, width - i) * scale, width - i);
      } else {
        widen(from, to, width);
      }
    }
  });
}

// Computes attention for one task's queries, one segment of keys at a time.
inline void attend(const LatentAttention& op, const LatentTask& task, const LatentWorkspace& workspace) {
  const int64_t heads = op.queries.heads, rank = op.latents.width;
  const int32_t* const selected = op.topk_indices.data ? op.topk_indices[task.first_query / heads] : nullptr;
  const auto is_position = [](int32_t entry) { return entry >= 0; };
  const int64_t chosen =
      selected ? std::partition_point(selected, selected + op.topk_indices.width, is_position) - selected : 0;

  QueryBlock block;
  for (int64_t query = task.first_query; query < task.end_query; ++query) {
    const int64_t row = query / heads, head = query % heads;
    float* column = workspace.queries + block.count;
    for (const Heads& part : {op.queries, op.q_pe}) {
      for (int64_t i = 0; i < part.width; ++i, column += kQueryBlock) *column = part.at(row, head)[i];
    }
    block.add(selected ? chosen : op.batch.positions[row] + 1, op.out[row] + head * rank, rank);
  }
  // Zero the unused lanes. Their scores are never read, but stale subnormal values would be slow.
  for (int q = block.count; q % kLanes; ++q) {
    for (int64_t i = 0; i < workspace.width; ++i) workspace.queries[i * kQueryBlock + q] = 0;
  }

  const LatentKeys keys{op.batch.page_table[task.sequence], selected, block.longest};
  if (op.in_file) with_page_type(op.latents, [&](auto type) { read_ahead<decltype(type)>(op, keys); });

  alignas(64) float buffer[kQueryBlock][kLatentSegment];
  float* scores[kQueryBlock];
  for (int q = 0; q < kQueryBlock; ++q) scores[q] = buffer[q];
  const Segment<float> values{
      {workspace.latents, workspace.latents + kPageTokens * workspace.width}, rank, workspace.width};
  for (int64_t start = 0; start < block.longest; start += kLatentSegment) {
    const int span = std::min<int64_t>(kLatentSegment, block.longest - start);
    gather(op.latents, keys, start, span, workspace.latents, workspace.width);
    if (workspace.width > rank) gather(op.k_pe, keys, start, span, workspace.latents + rank, workspace.width);
    for (int first = 0; first < block.count; first += kPanel) {
      with_height<kPanelVectors>(ceil_div(std::min(kPanel, block.count - first), kLanes), [&](auto vectors) {
        score_latents<vectors>(workspace, first, span, scores);
      });
    }
    block.attend(start, kLatentSegment, values, op.scale,
                 [&](int first, auto, int64_t) { return scores + first; });
  }
  block.finish(rank);
  for (int q = 0; op.lse && q < block.count; ++q)
    op.lse[task.first_query + q] = block.log_sum_exp(q, op.scale);
}

// Returns kQueryBlock, or a smaller multiple of kLanes if that is needed to give every thread a task.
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
    end = op.topk_indices.data ? row + 1 : op.batch.row_starts[sequence + 1];
    for (int32_t first = row * heads; first < end * heads; first += per_task) {
      tasks[count++] = {sequence, first, std::min(end * heads, first + per_task)};
    }
  }
  const LatentWorkspaces workspaces(op, machine);
  machine.pool.run(count, [&](int64_t task, int thread) { attend(op, tasks[task], workspaces[thread]); });
}

}  // namespace daybreak::DAYBREAK_ISA
