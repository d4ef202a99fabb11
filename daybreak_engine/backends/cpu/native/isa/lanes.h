// Defines the SIMD vector types, using the compiler's vector extensions, and the vector helpers that need no
// intrinsics. A lane is one 32-bit element of a vector.
//
// The including file defines DAYBREAK_LANES, the lanes in a vector, and DAYBREAK_ISA, the namespace that
// keeps its machine code apart from that of the other instruction sets.
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>

#define UNROLL _Pragma("GCC unroll 16")
#define INLINE inline __attribute__((always_inline))
#define NOINLINE __attribute__((noinline))  // For a microkernel that needs all the registers.

namespace daybreak::DAYBREAK_ISA {

constexpr int kLanes = DAYBREAK_LANES;
using Vec = float __attribute__((vector_size(4 * kLanes)));
using IntVec = int32_t __attribute__((vector_size(4 * kLanes)));
using Uint16Vec = uint16_t __attribute__((vector_size(4 * kLanes)));

struct BFloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};

// kFp4Levels maps each FP4 (E2M1) code to twice its value plus kFp4Offset, which is an unsigned integer.
constexpr int kFp4Offset = 12;
constexpr uint8_t kFp4Levels[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

// `read` and `write` access memory of any alignment and type.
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

// Returns the vector whose lanes are value(0), value(1) and so on.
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

// Returns `x` with each lane i replaced by lane i ^ kGap, as in a butterfly shuffle.
template <int kGap>
INLINE Vec swap_lanes(Vec x) {
  return from_lanes<Vec>([x](int lane) { return x[lane ^ kGap]; });
}

// Adding 1.5 * 2^23 to a float of magnitude under 2^22 leaves its nearest integer in the sum's low bits.
constexpr float kRounder = 12582912.0f;
INLINE IntVec round_to_int(Vec x) { return (IntVec)(x + kRounder) - (IntVec)splat(kRounder); }

}  // namespace daybreak::DAYBREAK_ISA
