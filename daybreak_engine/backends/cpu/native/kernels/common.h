// Vector arithmetic and loop shapes that the kernels share.
#pragma once

#include <algorithm>
#include <cmath>
#include <type_traits>

#include "machine.h"

namespace daybreak::DAYBREAK_ISA {

constexpr float kInfinity = __builtin_inff();
constexpr int kPanelVectors = kPanel / kLanes;

// A float tile's width in vectors. A low one needs more to hide the latency of its multiply-adds.
constexpr int tile_columns(int height) { return height <= 2 ? 2 * kPanelVectors : kPanelVectors; }

INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// For a row's ragged end: only `left` values exist, and the other lanes read as zero.
template <class T>
INLINE Vec load(const T* from, int64_t left) {
  if (left >= kLanes) return load(from);
  T padded[kLanes] = {};
  std::memcpy(padded, from, left * sizeof(T));
  return load(padded);
}

INLINE void store(float* to, Vec x, int64_t left) {
  if (left >= kLanes) return store(to, x);
  std::memcpy(to, &x, left * sizeof(float));
}

INLINE Vec keep_first(int64_t count, Vec x, float otherwise) {
  return from_lanes<IntVec>([](int lane) { return lane; }) < static_cast<int32_t>(count) ? x
                                                                                         : splat(otherwise);
}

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

INLINE void narrow(float x, float* to) { *to = x; }
INLINE void narrow(float x, Float16* to) {
  to->bits = float16_bits(std::max(-65504.0f, std::min(65504.0f, x)));
}
INLINE void narrow(float x, BFloat16* to) {
  const uint32_t bits = read<uint32_t>(&x);
  to->bits = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;  // To nearest, ties to even.
}

// Calls body(T{}) with the type that holds `storage`, which is one of the float kinds.
template <class Body>
INLINE void with_float_type(Storage storage, const Body& body) {
  if (storage == Storage::kFloat32) return body(float{});
  if (storage == Storage::kBFloat16) return body(BFloat16{});
  body(Float16{});
}

// Calls body(T{}) with the type that pages hold.
template <class Body>
INLINE void with_page_type(const Pages& pages, const Body& body) {
  pages.storage == Storage::kInt8 ? body(int8_t{}) : with_float_type(pages.storage, body);
}

template <class T>
constexpr bool kIsScaled = std::is_same_v<T, int8_t>;

// Calls body with `height`, from 1 to kMost, as a compile-time constant.
template <int kMax, class Body>
INLINE void with_height(int64_t height, const Body& body) {
  if (height == kMax) return body(std::integral_constant<int, kMax>{});
  if constexpr (kMax > 1) with_height<kMax - 1>(height, body);
}

// Covers `rows` with tiles of nearly equal height, since a low tile wastes loads: body(first, height).
template <int kMax, class Body>
INLINE void for_tiles(int rows, const Body& body) {
  for (int first = 0, left = ceil_div(rows, kMax); left > 0; --left) {
    const int height = ceil_div(rows - first, left);
    with_height<kMax>(height, [&](auto constant) { body(first, constant); });
    first += height;
  }
}

// Calls body(row, thread) for each row, on several threads if there is enough to share.
template <class Body>
void for_rows(Machine& machine, int64_t rows, int64_t width, const Body& body) {
  constexpr int64_t kValuesPerTask = 8192;
  const int64_t per_task = ceil_div(kValuesPerTask, width);
  machine.pool.run(ceil_div(rows, per_task), [&](int64_t task, int thread) {
    const int64_t end = std::min(rows, (task + 1) * per_task);
    for (int64_t row = task * per_task; row < end; ++row) body(row, thread);
  });
}

// Widens `count` stored values to float.
template <class T>
INLINE void widen(const T* from, float* to, int64_t count) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) store(to + i, load(from + i));
  if (i < count) store(to + i, load(from + i, count - i), count - i);
}

// sums[r][c] += a[r][offset + k] * (vector c of b[k]), for k in order.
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
