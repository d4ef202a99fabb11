// Implements the SIMD primitives in plain C++, for any processor. The kernels are written against these
// functions, and the comments here and in wide_groups.h specify them for every instruction set.
#pragma once

#define DAYBREAK_LANES 4
#include <cmath>

#include "isa/lanes.h"

namespace daybreak::DAYBREAK_ISA {

// The maximum tile heights, in rows, of the float, 8-bit and int16 microkernels.
constexpr int kFloatRows = 2, kIntegerRows = 2, kInt16Rows = 2;
// Whether 16-bit activations are multiplied whole, by `int16_dot`, and not as two byte planes, by `dot`.
constexpr bool kUsesInt16 = true;

INLINE Vec multiply_add(Vec a, Vec b, Vec c) { return a * b + c; }
INLINE Vec max(Vec a, Vec b) { return a > b ? a : b; }
INLINE Vec min(Vec a, Vec b) { return a < b ? a : b; }

// Returns a bit for each lane in which a comparison was true, with lane 0 lowest.
INLINE uint32_t true_lanes(IntVec x) { return (x[0] & 1) | (x[1] & 2) | (x[2] & 4) | (x[3] & 8); }

using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
INLINE IntVec load_halves(const void* from) { return __builtin_convertvector(read<Halves>(from), IntVec); }
INLINE Vec load(const BFloat16* from) { return (Vec)(load_halves(from) << 16); }

// Converts finite float16 values to float32. The multiplication corrects the exponent's bias, for subnormals
// too.
INLINE Vec load(const Float16* from) {
  const IntVec bits = load_halves(from);
  return (Vec)((bits & 0x8000) << 16 | (bits & 0x7fff) << 13) * 0x1p112f;
}

INLINE Vec load(const int8_t* from) {
  return to_float(from_lanes<IntVec>([from](int lane) { return int32_t{from[lane]}; }));
}

// Returns the bits of the float16 nearest to `x`, which must be within float16's range.
inline uint16_t float16_bits(float x) {
  const int exponent = std::fabs(x) < 0x1p-14f ? -14 : std::ilogb(x);
  const int significand = static_cast<int>(std::nearbyint(std::ldexp(std::fabs(x), 10 - exponent)));
  return (std::signbit(x) ? 0x8000 : 0) | (((exponent + 14) << 10) + significand);
}

// Writes the low byte of each lane.
INLINE void store_bytes(int8_t* to, IntVec x) {
  for (int lane = 0; lane < kLanes; ++lane) to[lane] = static_cast<int8_t>(x[lane]);
}

// The operands of `dot`. Each lane of WeightQuads holds one output's weights for four consecutive inputs, and
// an ActivationQuad holds the four signed 8-bit activations of those inputs.
using WeightQuads = IntVec;
using ActivationQuad = int32_t;
INLINE ActivationQuad load_quad(const void* from) { return read<int32_t>(from); }

// `load_int8` loads 8-bit weights in the form that `dot` takes: each is its signed value plus kInt8Offset.
constexpr int kInt8Offset = 128;
INLINE WeightQuads load_int8(const uint8_t* from) { return read<WeightQuads>(from); }

// Replaces each byte, which holds an FP4 code, with its entry in kFp4Levels.
INLINE WeightQuads fp4_levels(WeightQuads codes) {
  auto* const bytes = reinterpret_cast<uint8_t*>(&codes);
  for (unsigned i = 0; i < sizeof codes; ++i) bytes[i] = kFp4Levels[bytes[i]];
  return codes;
}

// Whether `dot` can saturate. If so, `unsafe_pairs` returns a bit for each of 32 activations, set for both
// halves of each pair on which it could.
constexpr bool kDotSaturates = false;
INLINE uint32_t unsafe_pairs(const int8_t*) { return 0; }

// Adds to each lane of `sums` the dot product of that lane's four weights with the four activations.
INLINE IntVec dot(IntVec sums, WeightQuads weights, ActivationQuad quad) {
  UNROLL for (int shift = 0; shift < 32; shift += 8) {
    sums += (weights >> shift & 0xff) * static_cast<int8_t>(quad >> shift);
  }
  return sums;
}

}  // namespace daybreak::DAYBREAK_ISA

#include "isa/wide_groups.h"
