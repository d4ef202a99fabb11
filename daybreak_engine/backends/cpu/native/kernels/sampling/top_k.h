// Finds the kth highest score of each position that uses top-k, by radix select. Each round adds up a
// histogram over the ranks, and fixes one digit of the score's bits.
#pragma once

#include "kernels/sampling/positions.h"

namespace daybreak::DAYBREAK_ISA {

// Searches for one position's kth highest score.
class TopKSearch {
 public:
  static constexpr int kRadixBits = 8, kBins = 1 << kRadixBits;
  struct Histogram {
    int32_t counts[kBins];
  };

  // `scratch` has room for `chunks` floats.
  TopKSearch(const Position& position, int64_t chunks, float* scratch)
      : position_(position), chunks_(chunks), k_(position.scorer.params.top_k), lower_bound_(position.floor) {
    if (k_ > chunks) return;
    // At least k tokens reach the kth highest of the chunks' peaks, so only about k chunks need be read.
    std::copy_n(position.chunk_peaks, chunks, scratch);
    std::nth_element(scratch, scratch + k_ - 1, scratch + chunks, [](float a, float b) { return a > b; });
    lower_bound_ = std::max(lower_bound_, scratch[k_ - 1]);
  }

  // Counts this rank's tokens whose keys have the digits found so far, by their digit at bit `shift`.
  void count(int shift, Histogram& histogram) const {
    histogram = {};
    const float low = score();
    position_.for_chunks_above(low, 0, chunks_, [&](int64_t, Chunk scores) {
      for (int v = 0; v < kChunkVectors; ++v) {
        const Vec x = scores[v];
        const UintVec digits = ((UintVec)sort_keys(x) - static_cast<uint32_t>(key_)) >> shift;
        for_true_lanes((x >= low) & (digits < kBins), [&](int lane) { ++histogram.counts[digits[lane]]; });
      }
    });
  }

  // Fixes the digit at bit `shift`, given the histograms of `ranks` ranks, which lie `stride` apart.
  void fix_digit(int shift, const Histogram* histograms, int64_t ranks, int64_t stride) {
    int64_t digit = kBins - 1;
    for (; digit > 0; --digit) {
      int64_t count = 0;
      for (int64_t rank = 0; rank < ranks; ++rank) count += histograms[rank * stride].counts[digit];
      if (count >= k_) break;
      k_ -= count;
    }
    key_ += digit << shift;
  }

  // Returns the lowest score that the result can still be. After the last digit, it is the same on all ranks.
  float score() const {
    constexpr int64_t kInfinityKey = 0x7f800000;
    const uint32_t bits = std::min(std::abs(key_), kInfinityKey);
    return std::max(lower_bound_, key_ < 0 ? -read<float>(&bits) : read<float>(&bits));
  }

 private:
  // Returns integers that compare as the scores do.
  INLINE static IntVec sort_keys(Vec scores) {
    const IntVec bits = (IntVec)scores;
    return bits < 0 ? -(bits & INT32_MAX) : bits;
  }

  const Position& position_;
  const int64_t chunks_;
  int64_t k_;  // The result's rank among the tokens whose keys have the digits found so far.
  float lower_bound_;
  int64_t key_ = INT32_MIN;  // The result's sort key, with 0 for the digits that are still unknown.
};

// Raises each position's floor to its kth highest score.
inline void apply_top_k(const Positions& positions, int64_t chunks, const VocabShard& shard,
                        Machine& machine) {
  const int64_t count = positions.size();
  if (!count) return;
  float* const scratch = machine.scratch<float>(chunks);
  std::vector<TopKSearch> searches;
  for (const Position* position : positions) searches.emplace_back(*position, chunks, scratch);
  auto* const own = machine.scratch<TopKSearch::Histogram>(count);
  for (int shift = 32 - TopKSearch::kRadixBits; shift >= 0; shift -= TopKSearch::kRadixBits) {
    for_rows(machine, count, chunks * kChunk, [&](int64_t i, int) { searches[i].count(shift, own[i]); });
    const auto* const all = all_gather(shard, own, count, machine);
    for (int64_t i = 0; i < count; ++i) searches[i].fix_digit(shift, all + i, shard.ranks, count);
  }
  for (int64_t i = 0; i < count; ++i) positions[i]->floor = searches[i].score();
}

}  // namespace daybreak::DAYBREAK_ISA
