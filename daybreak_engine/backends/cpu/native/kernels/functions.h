// Implements elementwise math and activation functions on vectors. Each lane's result depends only on that
// lane's input.
#pragma once

#include "kernels/common.h"

namespace daybreak::DAYBREAK_ISA {

constexpr float kLog2E = 1.44269504f;

// Returns 2^x for x <= 0. The result is exactly 1 at 0, and exactly 0 for x <= -127.
INLINE Vec exp2_nonpositive(Vec x) {
  x = max(splat(-127.0f), x);
  const Vec shifted = x + (kRounder + 127), rest = x - (shifted - (kRounder + 127));
  // This polynomial is a least-squares fit of 2^rest on [-0.5, 0.5], with an error under 2e-7.
  Vec series = splat(0.00132186773f);
  for (float term : {0.00967170723f, 0.0555089306f, 0.240222379f, 0.693146856f, 1.0f})
    series = multiply_add(series, rest, splat(term));
  return series * (Vec)((IntVec)shifted << 23);
}

// Returns e^x, within two units in the last place. The result is exactly 1 at 0, and exactly 0 for x <= -88.
INLINE Vec exp(Vec x) {
  x = min(splat(88.0f), max(splat(-88.0f), x));
  const Vec shifted = multiply_add(x, splat(kLog2E), splat(kRounder + 127)), n = shifted - (kRounder + 127);
  // Subtract n * ln 2 in two parts. The first has few enough bits that its product with n is exact.
  const Vec rest = multiply_add(n, splat(-1.42860682e-6f), multiply_add(n, splat(-0.693145752f), x));
  Vec series = splat(1.0f / 720);
  for (float term : {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
    series = multiply_add(series, rest, splat(term));
  }
  return series * (Vec)((IntVec)shifted << 23);
}

INLINE Vec sigmoid(Vec x) { return 1.0f / (1.0f + exp(-x)); }

// Returns log(1 + e^x), computed as max(x, 0) + 2 atanh(t / (2 + t)) with t = e^-|x|.
INLINE Vec softplus(Vec x) {
  const Vec t = exp(-abs(x)), s = t / (2.0f + t);
  Vec series = {};
  UNROLL for (int power = 15; power > 0; power -= 2) series =
      multiply_add(series, s * s, splat(2.0f / power));
  return multiply_add(series, s, max(x, Vec{}));
}

// Returns limit * tanh(x / limit).
INLINE Vec soft_cap(Vec x, float limit) { return limit - 2 * limit / (1.0f + exp(x * (2 / limit))); }

// Returns the exact GELU, computed one lane at a time.
inline Vec gelu(Vec x) {
  return from_lanes<Vec>([x](int lane) { return 0.5f * x[lane] * std::erfc(-0.707106781f * x[lane]); });
}

INLINE Vec activate(Activation activation, Vec x) {
  if (activation == Activation::kSilu) return x / (1.0f + exp(-x));
  if (activation == Activation::kSigmoid) return sigmoid(x);
  if (activation == Activation::kGelu) return gelu(x);
  // This is GELU's tanh approximation, using (1 + tanh y) / 2 = sigmoid(2y).
  return x / (1.0f + exp(-1.59576912f * (x + 0.044715f * x * x * x)));
}

// Returns activation(gate) * up, with the limits of `gating` applied.
INLINE Vec glu(const Gating& gating, Vec gate, Vec up) {
  if (gating.activation == Activation::kSitu) {
    return soft_cap(gate, gating.gate_limit) * sigmoid(gate) * soft_cap(up, gating.up_limit);
  }
  return activate(gating.activation, min(splat(gating.gate_limit), gate)) *
         max(splat(-gating.up_limit), min(splat(gating.up_limit), up));
}

}  // namespace daybreak::DAYBREAK_ISA
