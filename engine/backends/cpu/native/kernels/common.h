// Vector arithmetic and loop shapes that the kernels share.
#pragma once

#include <algorithm>
#include <cmath>
#include <type_traits>

#include "machine.h"

namespace daybreak::DAYBREAK_ISA {

constexpr float kInfinity = __builtin_inff();

INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// For a row's ragged end: only `left` values exist, and the other lanes read as zero.
template <class T>
INLINE F8 load(const T* from, int64_t left) {
  if (left >= kLanes) return load(from);
  T padded[kLanes] = {};
  std::memcpy(padded, from, left * sizeof(T));
  return load(padded);
}

INLINE void store(float* to, F8 x, int64_t left) {
  if (left >= kLanes) return store(to, x);
  std::memcpy(to, &x, left * sizeof(float));
}

INLINE F8 keep_first(int64_t count, F8 x, float otherwise) {
  return I8{0, 1, 2, 3, 4, 5, 6, 7} < static_cast<int32_t>(count) ? x : splat(otherwise);
}

INLINE float max_lanes(F8 x) {
  x = max(x, F8{x[4], x[5], x[6], x[7], x[0], x[1], x[2], x[3]});
  x = max(x, F8{x[2], x[3], x[0], x[1], x[6], x[7], x[4], x[5]});
  return x[0] > x[1] ? x[0] : x[1];
}

INLINE void narrow(float x, float* to) { *to = x; }
INLINE void narrow(float x, Float16* to) {
  to->bits = float16_bits(std::max(-65504.0f, std::min(65504.0f, x)));
}
INLINE void narrow(float x, BFloat16* to) {
  const uint32_t bits = read<uint32_t>(&x);
  to->bits = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;  // To nearest, ties to even.
}

// Within two units in the last place. Exactly 1 at 0, and exactly 0 from -88 down.
INLINE F8 exp(F8 x) {
  x = min(splat(88.0f), max(splat(-88.0f), x));
  const F8 shifted = multiply_add(x, splat(1.44269504f), splat(kRounder + 127)),
           n = shifted - (kRounder + 127);
  // ln 2 in two parts, the first short enough that its product with n is exact.
  const F8 rest = multiply_add(n, splat(-1.42860682e-6f), multiply_add(n, splat(-0.693145752f), x));
  F8 series = splat(1.0f / 720);
  for (float term : {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
    series = multiply_add(series, rest, splat(term));
  }
  return series * (F8)((I8)shifted << 23);
}

INLINE F8 activate(Activation activation, F8 x) {
  if (activation == Activation::kSilu) return x / (1.0f + exp(-x));
  // (1 + tanh y) / 2 is the logistic function of 2y.
  return x / (1.0f + exp(-1.59576912f * (x + 0.044715f * x * x * x)));
}

// Calls body(T{}) with the type that holds `storage`, which is one of the float kinds.
template <class Body>
INLINE void with_float_type(Storage storage, const Body& body) {
  if (storage == Storage::kFloat32) return body(float{});
  if (storage == Storage::kBFloat16) return body(BFloat16{});
  body(Float16{});
}

// Calls body with `height`, from 1 to kMost, as a compile-time constant.
template <int kMost, class Body>
INLINE void with_height(int64_t height, const Body& body) {
  if (height == kMost) return body(std::integral_constant<int, kMost>{});
  if constexpr (kMost > 1) with_height<kMost - 1>(height, body);
}

// Covers `rows` with tiles of nearly equal height, since a low tile wastes loads: body(first, height).
template <int kMost, class Body>
INLINE void for_tiles(int rows, const Body& body) {
  for (int first = 0, left = ceil_div(rows, kMost); left > 0; --left) {
    const int height = ceil_div(rows - first, left);
    with_height<kMost>(height, [&](auto constant) { body(first, constant); });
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

// sums[r][c] += a[r][offset + k] * b[k][8c .. 8c + 7], for k in order.
template <int R, int C, class T>
INLINE void accumulate(F8 (&sums)[R][C], const float* const* a, int64_t offset, const T* b, int64_t b_stride,
                       int64_t depth) {
  _Pragma("GCC unroll 2") for (int64_t k = offset; k < offset + depth; ++k, b += b_stride) {
    F8 columns[C];
    UNROLL for (int c = 0; c < C; ++c) columns[c] = load(b + c * kLanes);
    UNROLL for (int r = 0; r < R; ++r) {
      const F8 factor = splat(a[r][k]);
      UNROLL for (int c = 0; c < C; ++c) sums[r][c] = multiply_add(factor, columns[c], sums[r][c]);
    }
  }
}

}  // namespace daybreak::DAYBREAK_ISA
