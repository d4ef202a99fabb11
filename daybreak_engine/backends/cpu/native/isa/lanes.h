// Vectors, in the compiler's own vector types, and all that needs no intrinsics. The including file
// defines DAYBREAK_LANES, and DAYBREAK_ISA, the namespace that keeps its machine code apart.
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>

#define UNROLL _Pragma("GCC unroll 16")
#define INLINE inline __attribute__((always_inline))
#define NOINLINE __attribute__((noinline))  // For a loop that needs all the registers.

namespace daybreak::DAYBREAK_ISA {

constexpr int kLanes = DAYBREAK_LANES;
using Vec = float __attribute__((vector_size(4 * kLanes)));
using IntVec = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint16_t __attribute__((vector_size(4 * kLanes)));

struct BFloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};

// Twice the value of each FP4 (E2M1) code, plus kFp4Offset.
constexpr int kFp4Offset = 12;
constexpr uint8_t kFp4Levels[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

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

// The vector whose lanes are value(0), value(1) and so on.
template <class V, class Value, int... kLane>
INLINE V from_lanes(const Value& value, std::integer_sequence<int, kLane...>) {
  return V{value(kLane)...};
}
template <class V, class Value>
INLINE V from_lanes(const Value& value) {
  return from_lanes<V>(value, std::make_integer_sequence<int, kLanes>{});
}

INLINE Vec splat(float x) { return x - Vec{}; }
INLINE Vec to_float(IntVec x) { return __builtin_convertvector(x, Vec); }
INLINE Vec load(const float* from) { return read<Vec>(from); }
INLINE void store(float* to, Vec x) { write(to, x); }

// Swaps the lanes whose numbers differ in the bit kGap.
template <int kGap>
INLINE Vec swap_lanes(Vec x) {
  return from_lanes<Vec>([x](int lane) { return x[lane ^ kGap]; });
}

// Adding 1.5 * 2^23 leaves the nearest integer in the low bits of the sum, for magnitudes under 2^22.
constexpr float kRounder = 12582912.0f;
INLINE IntVec round_to_int(Vec x) { return (IntVec)(x + kRounder) - (IntVec)splat(kRounder); }

}  // namespace daybreak::DAYBREAK_ISA
