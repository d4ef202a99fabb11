// Holds the state of a batch's positions while they are sampled, and divides the work on them among threads
// and ranks.
#pragma once

#include <vector>

#include "kernels/sampling/gumbel.h"

namespace daybreak::DAYBREAK_ISA {

// Holds all that is known about one position while its token is being sampled.
struct Position {
  Scorer scorer;
  GumbelDraw draw;
  float* chunk_peaks;  // The highest score of each chunk. Null if the position has no filter.
  Winner winner = {};
  float floor = -kInfinity;       // The lowest score that min-p and top-k keep.
  float draw_floor = -kInfinity;  // No lower score can be the token. top-p raises this above `floor`.

  bool uses(int32_t option) const { return scorer.params.options & option; }

  // Calls body(chunk index, scores) for those of the chunks [first, end) that have a score of at least `low`.
  template <class Body>
  INLINE void for_chunks_above(float low, int64_t first, int64_t end, const Body& body) const {
    ChunkBuffer buffer;
    const auto next_from = [&](int64_t chunk) {
      while (chunk < end && chunk_peaks[chunk] < low) ++chunk;
      return chunk;
    };
    for (int64_t chunk = next_from(first), next; chunk < end; chunk = next) {
      next = next_from(chunk + 1);
      scorer.prefetch(next);
      body(chunk, scorer.scores(chunk, buffer));
    }
  }
};

using Positions = std::vector<Position*>;

// Calls body(index in `positions`, first chunk, end chunk, thread) in parallel, for all of their chunks.
template <class Body>
void for_chunk_ranges(Machine& machine, int64_t positions, int64_t chunks, const Body& body) {
  const int64_t ranges = ceil_div(chunks, kTaskChunks), per_task = ceil_div(kTaskChunks, chunks);
  machine.pool.run(ceil_div(positions, per_task) * ranges, [&](int64_t task, int thread) {
    const int64_t first = task % ranges * kTaskChunks, start = task / ranges * per_task;
    for (int64_t i = start; i < std::min(positions, start + per_task); ++i)
      body(i, first, std::min(chunks, first + kTaskChunks), thread);
  });
}

// Holds a T for each thread and position, and merges them over the threads and the ranks with `T::merge`.
template <class T>
class Reduction {
 public:
  Reduction(int64_t positions, Machine& machine)
      : positions_(positions), machine_(machine), values_(machine.scratch<T>(threads() * stride())) {
    std::fill_n(values_, threads() * stride(), T{});
  }

  T& at(int thread, int64_t position) { return values_[thread * stride() + position]; }

  // Returns each position's merged value, which is the same on every rank.
  const T* finish(const VocabShard& shard) {
    merge(values_, threads(), stride());
    if (shard.ranks > 1) merge(all_gather(shard, values_, positions_, machine_), shard.ranks, positions_);
    return values_;
  }

 private:
  int64_t threads() const { return machine_.pool.threads(); }
  int64_t stride() const { return positions_ + ceil_div(64, sizeof(T)); }  // Threads share no cache line.

  void merge(const T* parts, int64_t count, int64_t stride) {
    for (int64_t i = 0; i < positions_; ++i) {
      T merged = parts[i];
      for (int64_t part = 1; part < count; ++part) merged.merge(parts[part * stride + i]);
      values_[i] = merged;
    }
  }

  const int64_t positions_;
  Machine& machine_;
  T* const values_;
};

}  // namespace daybreak::DAYBREAK_ISA
