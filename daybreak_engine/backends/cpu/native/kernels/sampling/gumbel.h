// Implements the Gumbel-max draw: it finds the token with the highest score + temperature * noise.
//
// The result is that of computing every token's noise, as backends/sampling.py does. But logarithms are taken
// only for the few tokens whose hash is small enough to beat the best token so far.
#pragma once

#include "kernels/sampling/scores.h"

namespace daybreak::DAYBREAK_ISA {

// Holds the best token among those seen so far. The order in which tokens are seen does not matter.
struct Winner {
  float noisy_score = -kInfinity, score = -kInfinity;
  int32_t token = kNoToken;
  float peak = -kInfinity;  // The highest score seen, or +inf once the logits have proved not to be finite.

  void offer(float other_noisy_score, float other_score, int32_t other_token) {
    if (other_noisy_score > noisy_score || (other_noisy_score == noisy_score && other_token < token))
      *this = {other_noisy_score, other_score, other_token, peak};
  }
  void merge(const Winner& other) {
    offer(other.noisy_score, other.score, other.token);
    peak = std::max(peak, other.peak);
  }
  bool is_valid() const { return token != kNoToken && peak < kInfinity; }
};

// Holds the results of `_hash` in backends/sampling.py, for one counter or a vector of them.
template <class T>
struct Hash {
  T bits, more_bits;

  INLINE Hash(T counter, uint32_t key_low, uint32_t key_high) {
    T x = counter * 0x9E3779B1u + key_low;
    x = (x ^ x >> 16) * 0x7FEB352Du;
    more_bits = x ^ x >> 15;
    x = (more_bits + key_high) * 0x846CA68Bu;
    bits = (x ^ x >> 16) * 0x735A2D97u;
  }
};

// Draws one position's token. A temperature of 0 gives the highest score.
class GumbelDraw {
 public:
  GumbelDraw(const SamplingParams& params, uint32_t position)
      : temperature_(params.temperature),
        key_low_(Hash(2 * position, params.seed_low, params.seed_high).bits),
        key_high_(Hash(2 * position + 1, params.seed_low, params.seed_high).bits) {}

  // Offers `winner` the tokens of a chunk whose scores are at least `floor`. `peaks` is `scores.peaks()`.
  INLINE void offer(Chunk scores, Vec peaks, int32_t first_token, float floor, Winner& winner) const {
    const float peak = max_lanes(peaks);
    winner.peak = std::max(winner.peak, peak);
    if (peak + temperature_ * kMaxNoise < winner.noisy_score || std::isinf(peak)) return;
    if (!temperature_) return offer_peak(scores, peak, first_token, winner);
    UintVec lowest = ~UintVec{};
    const UintVec tokens = first_token + lane_indices();
    UNROLL for (uint32_t i = 0; i < kChunk; i += kLanes) {
      const UintVec bits = Hash(tokens + i, key_low_, key_high_).bits;
      lowest = bits < lowest ? bits : lowest;
    }
    if (true_lanes(may_win(peaks, lowest, winner))) offer_each(scores, first_token, floor, winner);
  }

 private:
  static constexpr float kMaxNoise = 39;  // The uniform number is at least 2^-56.

  NOINLINE static void offer_peak(Chunk scores, float peak, int32_t first_token, Winner& winner) {
    for (int v = 0; v < kChunkVectors; ++v) {
      if (const uint32_t lanes = true_lanes(scores[v] == peak))
        return winner.offer(peak, peak, first_token + v * kLanes + __builtin_ctz(lanes));
    }
  }

  NOINLINE void offer_each(Chunk scores, int32_t first_token, float floor, Winner& winner) const {
    for (int v = 0; v < kChunkVectors; ++v, first_token += kLanes) {
      const Vec x = scores[v];
      const Hash hash(first_token + lane_indices(), key_low_, key_high_);
      for_true_lanes(may_win(x, hash.bits, winner), [&](int lane) {
        if (x[lane] < floor || x[lane] == -kInfinity) return;
        const float noisy = x[lane] + temperature_ * noise(hash.bits[lane], hash.more_bits[lane]);
        winner.offer(noisy, x[lane], first_token + lane);
      });
    }
  }

  // Returns false for tokens that certainly lose to `winner`. The noise of a uniform number u is below
  // -log(u), and the bits of a float, read as an integer, give a lower bound on its logarithm.
  INLINE IntVec may_win(Vec scores, UintVec bits, const Winner& winner) const {
    constexpr float kLn2 = 0.693147181f, kMargin = 0.001f;
    const Vec log2_bits = to_float((IntVec)to_float((IntVec)(bits >> 1)));
    const Vec most_noise =
        multiply_add(log2_bits, splat(-kLn2 * 0x1p-23f), splat((127 + 31) * kLn2 + kMargin));
    return scores + temperature_ * most_noise >= winner.noisy_score;
  }

  // The logarithms are in double precision, so that the float result does not depend on the C library.
  static float noise(uint32_t bits, uint32_t more_bits) {
    const float fraction = (static_cast<float>(more_bits >> 8) + 0.5f) * 0x1p-24f;
    const double uniform = std::min((static_cast<float>(bits >> 1) + fraction) * 0x1p-31f, 1 - 0x1p-24f);
    return -std::log(-std::log1p(-uniform));
  }

  const float temperature_;
  const uint32_t key_low_, key_high_;
};

}  // namespace daybreak::DAYBREAK_ISA
