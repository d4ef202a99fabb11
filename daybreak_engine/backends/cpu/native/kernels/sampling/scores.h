// Turns a position's logits into scores, one chunk of the vocabulary at a time: it applies the logit bias,
// the penalties, the min_tokens ban and the grammar bitmask. Also holds the helpers that the sampling kernels
// share.
//
// Scores are never stored. A pass that needs them again computes them again from the logits.
#pragma once

#include "kernels/functions.h"

namespace daybreak::DAYBREAK_ISA {

// A chunk is this many consecutive tokens. Most passes skip a chunk after looking at its highest score.
constexpr int kChunk = 256, kChunkVectors = kChunk / kLanes;
constexpr int kTaskChunks = 32;  // The chunks of one position that make a parallel task.

using UintVec = uint32_t __attribute__((vector_size(4 * kLanes)));

INLINE UintVec lane_indices() {
  return from_lanes<UintVec>([](uint32_t lane) { return lane; });
}

// Calls body(lane) for each lane in which a comparison was true, in ascending order.
template <class Body>
INLINE void for_true_lanes(IntVec comparison, const Body& body) {
  for (uint32_t lanes = true_lanes(comparison); lanes; lanes &= lanes - 1) body(__builtin_ctz(lanes));
}

// Views a whole chunk of logits or scores, in which each run of kPanel values starts `panel_stride` floats
// after the one before. So it can view a row of a matrix, or a matmul's results where they were written.
struct Chunk {
  const float* data;
  int64_t panel_stride = kPanel;

  INLINE Vec operator[](int v) const {
    return load(data + v / kPanelVectors * panel_stride + v % kPanelVectors * kLanes);
  }

  // Returns the highest value in each lane, or +inf for a lane with a NaN.
  INLINE Vec peaks() const {
    const auto checked = [](Vec x) { return x < kInfinity ? x : splat(kInfinity); };
    Vec even = checked((*this)[0]), odd = checked((*this)[1]);
    UNROLL for (int v = 2; v < kChunkVectors; v += 2) {
      even = max(even, checked((*this)[v]));
      odd = max(odd, checked((*this)[v + 1]));
    }
    return max(even, odd);
  }
};

struct alignas(64) ChunkBuffer {
  float values[kChunk];
};

// Returns chunk `index` of a row of `width` values. A partial last chunk is copied to `buffer`, and padded.
template <class T>
INLINE const T* whole_chunk(const T* row, int64_t width, int64_t index, T padding, T* buffer) {
  const int64_t first = index * kChunk;
  if (first + kChunk <= width) return row + first;
  std::fill(std::copy(row + first, row + width, buffer), buffer + kChunk, padding);
  return buffer;
}

// Returns `count` values from each rank, in rank order, given this rank's. With one rank, that is `own`.
template <class T>
const T* all_gather(const VocabShard& shard, const T* own, int64_t count, Machine& machine) {
  if (shard.ranks == 1) return own;
  T* const all = machine.scratch<T>(shard.ranks * count);
  shard.all_gather(shard.group, own, count * sizeof(T), all, shard.ranks);
  return all;
}

// Computes the scores of one of a batch's positions.
class Scorer {
 public:
  Scorer(const Sample& op, int64_t index)
      : params(op.state.params[op.batch.rows[index]]),
        position(op.batch.positions[index]),
        first_token_(op.shard.first_token),
        width_(op.logits.width),
        logits_(op.logits[index]) {
    const SamplingBatch& batch = op.batch;
    const int32_t row = batch.rows[index];
    if (params.options & kUsesBias) bias_ = op.state.bias[row];
    if (params.options & kUsesPenalties) counts_ = op.state.token_counts[row];
    if (batch.bitmask_indices && batch.bitmask_indices[index] >= 0)
      bitmask_ = batch.bitmasks[batch.bitmask_indices[index]];
    changes_logits_ = bias_ || counts_ || bitmask_;
    if (!batch.draft_token_ids) return;
    while (num_drafts < index && batch.rows[index - num_drafts - 1] == row &&
           batch.positions[index - num_drafts - 1] < position)
      ++num_drafts;
    drafts_ = batch.draft_token_ids + index - num_drafts;
  }

  bool changes_logits() const { return changes_logits_; }
  int32_t first_token(int64_t chunk) const { return first_token_ + chunk * kChunk; }

  // Returns a chunk of the stored logits, which may be in `buffer`. Tokens past the shard's end get -inf.
  INLINE Chunk logits(int64_t chunk, ChunkBuffer& buffer) const {
    return {whole_chunk(logits_, width_, chunk, -kInfinity, buffer.values)};
  }

  INLINE void prefetch(int64_t chunk) const {
    UNROLL for (int i = 0; i < kChunk; i += kPanel) __builtin_prefetch(logits_ + chunk * kChunk + i);
  }

  // Returns the scores of a chunk of the stored logits, which may be in `buffer`.
  INLINE Chunk scores(int64_t chunk, ChunkBuffer& buffer) const {
    const Chunk raw = logits(chunk, buffer);
    return changes_logits_ ? scores(chunk, raw, buffer) : raw;
  }

  // Writes the scores for a chunk's `logits` to `buffer`, and returns them. `logits` may be in `buffer`.
  NOINLINE Chunk scores(int64_t chunk, Chunk logits, ChunkBuffer& buffer) const {
    ChunkBuffer padded;
    const float* const bias = bias_ ? whole_chunk(bias_, width_, chunk, 0.0f, padded.values) : nullptr;
    for (int v = 0; v < kChunkVectors; ++v)
      store(buffer.values + v * kLanes, bias ? logits[v] + load(bias + v * kLanes) : logits[v]);
    if (counts_) apply_penalties(chunk, buffer.values);
    if (bitmask_) apply_bitmask(chunk, buffer.values);
    return {buffer.values};
  }

  const SamplingParams& params;
  const int32_t position;
  int32_t num_drafts = 0;  // The request's earlier positions in this batch, whose draft tokens it follows.

 private:
  void apply_penalties(int64_t chunk, float* scores) const {
    int32_t buffer[kChunk];
    const int32_t* entries = whole_chunk(counts_, width_, chunk, 0, buffer);
    for (int i = 0; i < num_drafts; ++i) {
      const int64_t column = drafts_[i] - first_token(chunk);
      if (column < 0 || column >= kChunk) continue;
      if (entries != buffer) std::memcpy(buffer, entries, sizeof buffer);
      entries = buffer;
      buffer[column] += kOneOutput;
    }
    IntVec any = {};
    for (int i = 0; i < kChunk; i += kLanes) any |= read<IntVec>(entries + i);
    if (!true_lanes(any != 0)) return;

    const int32_t banned = position < params.min_length ? kIsStopToken : 0;
    for (int i = 0; i < kChunk; i += kLanes) {
      const IntVec entry = read<IntVec>(entries + i), count = entry / kOneOutput;
      Vec x = load(scores + i);
      const Vec repeated = x > 0 ? x / params.repetition_penalty : x * params.repetition_penalty;
      x = (entry & ~kIsStopToken) != 0 ? repeated : x;
      x -= (count > 0 ? splat(params.presence_penalty) : Vec{}) + params.frequency_penalty * to_float(count);
      store(scores + i, (entry & banned) != 0 ? splat(-kInfinity) : x);
    }
  }

  void apply_bitmask(int64_t chunk, float* scores) const {
    // A shard may start in the middle of a byte.
    const int64_t first = first_token(chunk), end = std::min(first + kChunk, first_token_ + width_);
    uint8_t bytes[kChunk / 8 + 4] = {};
    std::memcpy(bytes, bitmask_ + first / 8, ceil_div(end, 8) - first / 8);
    for (int i = 0, bit = first % 8; i < kChunk; i += kLanes, bit += kLanes) {
      const uint32_t allowed = read<uint32_t>(bytes + bit / 8) >> bit % 8;
      store(scores + i, (allowed & 1 << lane_indices()) != 0 ? load(scores + i) : splat(-kInfinity));
    }
  }

  bool changes_logits_;
  const int64_t first_token_, width_;
  const float *const logits_, *bias_ = nullptr;
  const int32_t *counts_ = nullptr, *drafts_ = nullptr;
  const uint8_t* bitmask_ = nullptr;
};

}  // namespace daybreak::DAYBREAK_ISA
