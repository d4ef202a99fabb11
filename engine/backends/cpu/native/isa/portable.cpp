// The inner steps in plain C++. They run anywhere, and say what the other instruction sets compute.
#define DAYBREAK_ISA portable
#include <cmath>

#include "isa/lanes.h"

namespace daybreak::portable {

// Tile heights, in rows.
constexpr int kFloatRows = 2, kInt8Rows = 2, kInt4Rows = 2;

INLINE F8 multiply_add(F8 a, F8 b, F8 c) { return a * b + c; }
INLINE F8 max(F8 a, F8 b) { return a > b ? a : b; }
INLINE F8 min(F8 a, F8 b) { return a < b ? a : b; }

using Halves = uint16_t __attribute__((vector_size(16)));
INLINE I8 load_halves(const void* from) { return __builtin_convertvector(read<Halves>(from), I8); }
INLINE F8 load(const BFloat16* from) { return (F8)(load_halves(from) << 16); }

// Finite values only. Multiplying moves the exponent to float32's bias, subnormals included.
INLINE F8 load(const Float16* from) {
  const I8 bits = load_halves(from);
  return (F8)((bits & 0x8000) << 16 | (bits & 0x7fff) << 13) * 0x1p112f;
}

inline uint16_t float16_bits(float x) {
  const int exponent = std::fabs(x) < 0x1p-14f ? -14 : std::ilogb(x);
  const int significand = static_cast<int>(std::nearbyint(std::ldexp(std::fabs(x), 10 - exponent)));
  return (std::signbit(x) ? 0x8000 : 0) | (((exponent + 14) << 10) + significand);
}

// Writes the low byte of each lane.
INLINE void store_bytes(int8_t* to, I8 x) {
  for (int lane = 0; lane < kLanes; ++lane) to[lane] = static_cast<int8_t>(x[lane]);
}

// Four unsigned weights for each of eight outputs, and the four signed activations that they meet.
using WeightQuads = I8;
using ActivationQuad = int32_t;
INLINE ActivationQuad load_quad(const void* from) { return read<int32_t>(from); }

// One bit for each of 32 activations, set for the neighbouring pairs on which `dot` is not exact.
INLINE uint32_t unsafe_pairs(const int8_t*) { return 0; }

INLINE I8 dot(I8 sums, WeightQuads weights, ActivationQuad quad) {
  UNROLL for (int shift = 0; shift < 32; shift += 8) {
    sums += (weights >> shift & 0xff) * static_cast<int8_t>(quad >> shift);
  }
  return sums;
}

// A group of 4-bit weights is summed from a start word, which takes away the codes' offset.
INLINE int32_t group_start(const int8_t* activations, int offset) {
  int32_t sum = 0;
  for (int k = 0; k < 32; ++k) sum += activations[k];
  return -offset * sum;
}
INLINE I8 group_begin(const int32_t* start) { return I8{} + *start; }
INLINE I8 group_dot(I8 sums, WeightQuads weights, ActivationQuad quad) { return dot(sums, weights, quad); }
INLINE I8 group_end(I8 sums) { return sums; }

}  // namespace daybreak::portable

#include "kernels/execute.h"
