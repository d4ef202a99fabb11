// The inner steps in plain C++. They run anywhere, and say what the other instruction sets compute.
#pragma once

#define DAYBREAK_LANES 4
#include <cmath>

#include "isa/lanes.h"

namespace daybreak::DAYBREAK_ISA {

// Tile heights, in rows.
constexpr int kFloatRows = 2, kIntegerRows = 2, kWordRows = 2;
// Whether `word_dot` is a better way to take 16-bit activations than `dot` on each of their bytes.
constexpr bool kTakesWords = true;

INLINE Vec multiply_add(Vec a, Vec b, Vec c) { return a * b + c; }
INLINE Vec max(Vec a, Vec b) { return a > b ? a : b; }
INLINE Vec min(Vec a, Vec b) { return a < b ? a : b; }

using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
INLINE IntVec load_halves(const void* from) { return __builtin_convertvector(read<Halves>(from), IntVec); }
INLINE Vec load(const BFloat16* from) { return (Vec)(load_halves(from) << 16); }

// Finite values only. Multiplying moves the exponent to float32's bias, subnormals included.
INLINE Vec load(const Float16* from) {
  const IntVec bits = load_halves(from);
  return (Vec)((bits & 0x8000) << 16 | (bits & 0x7fff) << 13) * 0x1p112f;
}

INLINE Vec load(const int8_t* from) {
  return to_float(from_lanes<IntVec>([from](int lane) { return int32_t{from[lane]}; }));
}

inline uint16_t float16_bits(float x) {
  const int exponent = std::fabs(x) < 0x1p-14f ? -14 : std::ilogb(x);
  const int significand = static_cast<int>(std::nearbyint(std::ldexp(std::fabs(x), 10 - exponent)));
  return (std::signbit(x) ? 0x8000 : 0) | (((exponent + 14) << 10) + significand);
}

// Writes the low byte of each lane.
INLINE void store_bytes(int8_t* to, IntVec x) {
  for (int lane = 0; lane < kLanes; ++lane) to[lane] = static_cast<int8_t>(x[lane]);
}

// Four weights for each lane's output, and the four signed activations that they meet.
using WeightQuads = IntVec;
using ActivationQuad = int32_t;
INLINE ActivationQuad load_quad(const void* from) { return read<int32_t>(from); }

// 8-bit weights as `dot` takes them: each is kInt8Offset more than it stands for.
constexpr int kInt8Offset = 128;
INLINE WeightQuads load_int8(const uint8_t* from) { return read<WeightQuads>(from); }

// Looks each byte up in kFp4Levels.
INLINE WeightQuads fp4_levels(WeightQuads codes) {
  auto* const bytes = reinterpret_cast<uint8_t*>(&codes);
  for (unsigned i = 0; i < sizeof codes; ++i) bytes[i] = kFp4Levels[bytes[i]];
  return codes;
}

// One bit for each of 32 activations, set for the neighbouring pairs on which `dot` is not exact.
INLINE uint32_t unsafe_pairs(const int8_t*) { return 0; }

INLINE IntVec dot(IntVec sums, WeightQuads weights, ActivationQuad quad) {
  UNROLL for (int shift = 0; shift < 32; shift += 8) {
    sums += (weights >> shift & 0xff) * static_cast<int8_t>(quad >> shift);
  }
  return sums;
}

}  // namespace daybreak::DAYBREAK_ISA

#include "isa/wide_groups.h"
