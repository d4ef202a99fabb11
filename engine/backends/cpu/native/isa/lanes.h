// Vectors of eight lanes, in the compiler's own vector types, and all that needs no intrinsics.
// The including file defines DAYBREAK_ISA, the namespace that keeps its machine code apart.
#pragma once

#include <cstdint>
#include <cstring>

#define UNROLL _Pragma("GCC unroll 16")
#define INLINE inline __attribute__((always_inline))

namespace daybreak::DAYBREAK_ISA {

constexpr int kLanes = 8;
using F8 = float __attribute__((vector_size(32)));
using I8 = int32_t __attribute__((vector_size(32)));

struct BFloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};

template <class T>
INLINE T read(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
INLINE void write(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

INLINE F8 splat(float x) { return F8{x, x, x, x, x, x, x, x}; }
INLINE F8 to_float(I8 x) { return __builtin_convertvector(x, F8); }
INLINE F8 load(const float* from) { return read<F8>(from); }
INLINE void store(float* to, F8 x) { write(to, x); }

// Adding 1.5 * 2^23 leaves the nearest integer in the low bits of the sum.
constexpr float kRounder = 12582912.0f;
INLINE I8 round_to_int(F8 x) { return (I8)(x + kRounder) - (I8)splat(kRounder); }

INLINE float sum_lanes(F8 x) { return ((x[0] + x[4]) + (x[2] + x[6])) + ((x[1] + x[5]) + (x[3] + x[7])); }

}  // namespace daybreak::DAYBREAK_ISA
