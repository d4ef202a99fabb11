// Provides the helpers that the kernels share: partial vector loads and stores, reductions, type dispatch,
// tiling and parallel loops, and the inner loop of every float microkernel. operators.h defines the terms.
#pragma once

#include <algorithm>
#include <cmath>
#include <type_traits>

#include "machine.h"

namespace daybreak::DAYBREAK_ISA {

constexpr float kInfinity = __builtin_inff();
constexpr int kPanelVectors = kPanel / kLanes;  // Vectors across one panel's outputs.

// Returns a float tile's width in vectors. A tile with few rows is wider, so that it still has enough
// independent accumulators to hide the latency of its multiply-adds.
constexpr int tile_columns(int height) { return height <= 2 ? 2 * kPanelVectors : kPanelVectors; }

INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Loads at most `left` values, for the tail of a row. The remaining lanes are zero.
template <class T>
INLINE Vec load(const T* from, int64_t left) {
  if (left >= kLanes) return load(from);
  T padded[kLanes] = {};
  std::memcpy(padded, from, left * sizeof(T));
  return load(padded);
}

// Stores at most `left` values, for the tail of a row.
INLINE void store(float* to, Vec x, int64_t left) {
  if (left >= kLanes) return store(to, x);
  std::memcpy(to, &x, left * sizeof(float));
}

// Returns `x` with every lane from index `count` on replaced by `otherwise`.
INLINE Vec keep_first(int64_t count, Vec x, float otherwise) {
  return from_lanes<IntVec>([](int lane) { return lane; }) < static_cast<int32_t>(count) ? x
                                                                                         : splat(otherwise);
}

// Returns the sum of the lanes, added in a fixed tree order.
template <int kGap = kLanes / 2>
INLINE float sum_lanes(Vec x) {
  x += swap_lanes<kGap>(x);
  if constexpr (kGap > 1) return sum_lanes<kGap / 2>(x);
  return x[0];
}

INLINE int32_t sum_lanes(IntVec x) {
  int32_t sum = 0;
  for (int lane = 0; lane < kLanes; ++lane) sum += x[lane];
  return sum;
}

template <int kGap = kLanes / 2>
INLINE float max_lanes(Vec x) {
  x = max(x, swap_lanes<kGap>(x));
  if constexpr (kGap > 1) return max_lanes<kGap / 2>(x);
  return x[0];
}

INLINE Vec abs(Vec x) { return (Vec)((IntVec)x & 0x7fffffff); }

INLINE float sum_of_squares(const float* x, int64_t width) {
  Vec sums = {};
  for (int64_t i = 0; i < width; i += kLanes) {
    sums = multiply_add(load(x + i, width - i), load(x + i, width - i), sums);
  }
  return sum_lanes(sums);
}

// Rounds `x` to the type of `to` and stores it. Float16 values are clamped to the finite range.
INLINE void narrow(float x, float* to) { *to = x; }
INLINE void narrow(float x, Float16* to) {
  to->bits = float16_bits(std::max(-65504.0f, std::min(65504.0f, x)));
}
INLINE void narrow(float x, BFloat16* to) {
  const uint32_t bits = read<uint32_t>(&x);
  to->bits = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;  // To nearest, ties to even.
}

// Calls body(T{}), where T is the C++ type for `storage`, which must be a float format.
template <class Body>
INLINE void with_float_type(Storage storage, const Body& body) {
  if (storage == Storage::kFloat32) return body(float{});
  if (storage == Storage::kBFloat16) return body(BFloat16{});
  body(Float16{});
}

// Calls body(T{}), where T is the element type of `pages`.
template <class Body>
INLINE void with_page_type(const Pages& pages, const Body& body) {
  pages.storage == Storage::kInt8 ? body(int8_t{}) : with_float_type(pages.storage, body);
}

// Whether a cache with elements of type T is quantized, with a scale for each head of each token.
template <class T>
constexpr bool kIsScaled = std::is_same_v<T, int8_t>;

// Calls body(height) with `height`, from 1 to kMax, as a compile-time constant.
template <int kMax, class Body>
INLINE void with_height(int64_t height, const Body& body) {
  if (height == kMax) return body(std::integral_constant<int, kMax>{});
  if constexpr (kMax > 1) with_height<kMax - 1>(height, body);
}

// Splits `rows` into tiles of at most kMax rows, and calls body(first row, height) for each, with the height
// as a compile-time constant. The heights are nearly equal, because a short tile reuses each load less.
template <int kMax, class Body>
INLINE void for_tiles(int rows, const Body& body) {
  for (int first = 0, left = ceil_div(rows, kMax); left > 0; --left) {
    const int height = ceil_div(rows - first, left);
    with_height<kMax>(height, [&](auto constant) { body(first, constant); });
    first += height;
  }
}

// Calls body(row, thread) for each row, in parallel if there is enough work. `width` estimates a row's cost
// as a number of values, and only decides how many rows make one task.
template <class Body>
void for_rows(Machine& machine, int64_t rows, int64_t width, const Body& body) {
  constexpr int64_t kValuesPerTask = 8192;
  const int64_t per_task = ceil_div(kValuesPerTask, width);
  machine.pool.run(ceil_div(rows, per_task), [&](int64_t task, int thread) {
    const int64_t end = std::min(rows, (task + 1) * per_task);
    for (int64_t row = task * per_task; row < end; ++row) body(row, thread);
  });
}

// Converts `count` values to float32. For float32 input this is a copy.
template <class T>
INLINE void widen(const T* from, float* to, int64_t count) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) store(to + i, load(from + i));
  if (i < count) store(to + i, load(from + i, count - i), count - i);
}

// Accumulates an outer-product GEMM tile of R rows by C vectors. For k from 0 to depth - 1, in that order:
//   sums[r][c] += a[r][offset + k] * (vector c of row k of b)
// Each result has a lane to itself, so its value does not depend on R, C or the tile's other rows.
template <int R, int C, class T>
INLINE void accumulate(Vec (&sums)[R][C], const float* const* a, int64_t offset, const T* b, int64_t b_stride,
                       int64_t depth) {
  _Pragma("GCC unroll 2") for (int64_t k = offset; k < offset + depth; ++k, b += b_stride) {
    Vec columns[C];
    UNROLL for (int c = 0; c < C; ++c) columns[c] = load(b + c * kLanes);
    UNROLL for (int r = 0; r < R; ++r) {
      const Vec factor = splat(a[r][k]);
      UNROLL for (int c = 0; c < C; ++c) sums[r][c] = multiply_add(factor, columns[c], sums[r][c]);
    }
  }
}

}  // namespace daybreak::DAYBREAK_ISA
