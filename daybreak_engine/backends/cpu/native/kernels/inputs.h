// Prepares a matmul's input rows for its weight. Float weights use the rows as they are. For quantized
// weights, each row is rotated or permuted if the format says so, quantized, and split into byte planes (see
// `Plane`). A row's scale is static or comes from that row alone, so quantization is batch-invariant.
#pragma once

#include "kernels/common.h"

namespace daybreak::DAYBREAK_ISA {

// Returns the offset that makes this format's weight codes unsigned, and that the microkernels must cancel.
constexpr int code_offset(Storage storage) {
  return storage == Storage::kInt8 ? 128 : storage == Storage::kFp4 ? kFp4Offset : 8;
}

// Returns the Walsh-Hadamard transform across the lanes of one vector.
template <int kGap = 1>
INLINE Vec hadamard_of_lanes(Vec x) {
  const Vec signs = from_lanes<Vec>([](int lane) { return lane & kGap ? -1.0f : 1.0f; });
  x = multiply_add(x, signs, swap_lanes<kGap>(x));
  if constexpr (2 * kGap < kLanes) return hadamard_of_lanes<2 * kGap>(x);
  return x;
}

// Applies `prepare` to each of N vectors that lie `gap` floats apart, and then computes the Walsh-Hadamard
// transform across those vectors.
template <int N, class Prepare>
INLINE void butterflies(const float* from, float* to, int gap, const Prepare& prepare) {
  Vec x[N];
  UNROLL for (int i = 0; i < N; ++i) x[i] = prepare(load(from + i * gap));
  UNROLL for (int bit = 1; bit < N; bit <<= 1) {
    UNROLL for (int i = 0; i < N; ++i) {
      if (i & bit) continue;
      const Vec a = x[i], b = x[i + bit];
      x[i] = a + b;
      x[i + bit] = a - b;
    }
  }
  UNROLL for (int i = 0; i < N; ++i) store(to + i * gap, x[i]);
}

// Computes the unnormalized Walsh-Hadamard transform of each `block` (32, 64 or 128) values of a row.
inline void hadamard(const float* from, float* to, int64_t width, int block) {
  const auto as_is = [](Vec x) { return x; };
  for (int64_t start = 0; start < width; start += block) {
    for (int64_t i = start; i < start + block; i += 32) {
      butterflies<32 / kLanes>(from + i, to + i, kLanes, [](Vec x) { return hadamard_of_lanes(x); });
    }
    UNROLL for (int i = 0; i < 32; i += kLanes) {
      if (block == 64) butterflies<2>(to + start + i, to + start + i, 32, as_is);
      if (block == 128) butterflies<4>(to + start + i, to + start + i, 32, as_is);
    }
  }
}

// Prepares a plane for 8-bit weights, by moving the codes on which `dot` could saturate to `plane.deferred`.
inline void prepare_for_int8(Plane& plane, int64_t width) {
  int8_t* const codes = plane.codes;
  int32_t count = 0;
  for (int64_t start = 0; start < width; start += 32) {
    for (uint32_t unsafe = unsafe_pairs(codes + start); unsafe;) {
      const int quad = __builtin_ctz(unsafe) / 4 * 4;
      DeferredQuad& deferred = plane.deferred[count++] = {static_cast<int32_t>(start + quad), {}};
      // Move the second code of each pair. A pair with one zero cannot saturate, in either place.
      for (int k : {1, 3}) std::swap(deferred.quad[k], codes[start + quad + k]);
      unsafe &= ~(0xfu << quad);
    }
  }
  plane.deferred_count = count;
}

// Prepares a plane for 4-bit weights, by computing each group's initial accumulator value.
inline void prepare_for_groups(Plane& plane, int64_t width, int offset) {
  for (int64_t group = 0; group < width / kGroup; ++group) {
    plane.group_starts[group] = group_start(plane.codes + group * kGroup, offset);
  }
}

// Returns whether an input row for `weight` is one plane of whole int16 codes. See int16_tiles.h.
INLINE bool uses_int16(const Weight& weight) { return kUsesInt16 && weight.planes == 2; }

// Writes round(x * factor) to `memory` as int16 codes, followed by each group's initial accumulator value.
inline Plane quantize_to_int16(const float* x, const Weight& weight, float factor, float scale,
                               int8_t* memory) {
  const int64_t width = weight.inputs;
  auto* const starts = reinterpret_cast<int32_t*>(memory + 2 * width);
  for (int64_t group = 0; group < width / kGroup; ++group) {
    IntVec sums = {};
    UNROLL for (int64_t i = group * kGroup; i < (group + 1) * kGroup; i += kLanes) {
      const IntVec codes = round_to_int(load(x + i) * factor);
      store_int16(memory, i, codes);
      sums += codes;
    }
    starts[group] = -code_offset(weight.storage) * sum_lanes(sums);
  }
  return {scale, memory, 0, 0, nullptr, starts};
}

// Holds a matmul's input rows, as floats and, for a quantized weight, as planes.
struct Inputs {
  Heads floats;
  // [rows, heads, weight.planes], lowest byte first. With int16 codes, only each row's first plane is set.
  // Null for a float weight.
  Plane* planes;
};

// Quantizes `x` for `weight`, as row number `row` of `rows`. `buffer` is the destination for all the rows,
// and has `weight.quantized_bytes(rows)` bytes. `scratch` has room for one row of floats.
inline void quantize_row(const float* x, const Weight& weight, Plane* buffer, int64_t row, int64_t rows,
                         float* scratch) {
  const int64_t width = weight.inputs, plane_bytes = weight.plane_bytes();
  Plane* const planes = buffer + row * weight.planes;
  int8_t* memory =
      reinterpret_cast<int8_t*>(buffer) + weight.plane_record_bytes(rows) + row * weight.planes * plane_bytes;
  const int count = weight.planes;  // Copied, because the stores of codes could alias it.
  if (weight.rotation) {
    hadamard(x, scratch, width, weight.rotation);
    x = scratch;
  } else if (weight.order) {
    for (int64_t i = 0; i < width; ++i) scratch[i] = x[weight.order[i]];
    x = scratch;
  }
  const float gain = weight.rotation ? std::sqrt(static_cast<float>(weight.rotation)) : 1;
  float factor = 1, scale = weight.static_step;
  if (weight.static_step) {
    const Vec low = splat(-128 - weight.static_zero), high = splat(127 - weight.static_zero);
    for (int64_t i = 0; i < width; i += kLanes)
      store(scratch + i, min(max(load(x + i) / (scale * gain), low), high));
    x = scratch;
  } else {
    Vec magnitudes = {};
    for (int64_t i = 0; i < width; i += kLanes) magnitudes = max(magnitudes, abs(load(x + i)));
    const float peak = std::max(max_lanes(magnitudes), 1e-30f);
    // The largest code must fit the planes, and stay within the range of `round_to_int`.
    const float limit = std::min(127 << 8 * (weight.planes - 1), 63 << 16);
    factor = limit / peak;
    scale = peak / limit / gain;
  }

  if (uses_int16(weight)) {
    planes[0] = quantize_to_int16(x, weight, factor, scale, memory);
    return;
  }
  for (int p = 0; p < count; ++p, scale *= 256, memory += plane_bytes) {
    // The lower planes' bytes are signed, so each that is negative carries one into the byte above it.
    const int32_t borrow = 0x808080 & ((1 << 8 * p) - 1);
    IntVec sums = {};
    for (int64_t i = 0; i < width; i += kLanes) {
      IntVec codes = round_to_int(load(x + i) * factor);
      if (count > 1) codes = (codes + borrow) << (24 - 8 * p) >> 24;
      store_bytes(memory + i, codes);
      sums += codes;
    }
    void* const extra = memory + width;
    planes[p] = {scale,
                 memory,
                 -kInt8Offset * sum_lanes(sums),
                 0,
                 static_cast<DeferredQuad*>(extra),
                 static_cast<int32_t*>(extra)};
    weight.storage == Storage::kInt8 ? prepare_for_int8(planes[p], width)
                                     : prepare_for_groups(planes[p], width, code_offset(weight.storage));
  }
}

// Returns the rows of `x` in the form that `weight` needs, quantizing them in parallel if necessary.
// `quantized`, if not null, is `x` as an earlier operator already quantized it for this weight.
inline Inputs prepare_inputs(const Heads& x, const Weight& weight, Machine& machine,
                             Plane* quantized = nullptr) {
  if (!weight.planes || quantized) return {x, quantized};
  const int64_t rows = x.rows * x.heads;
  auto* const planes = reinterpret_cast<Plane*>(machine.scratch<char>(weight.quantized_bytes(rows)));
  float* const scratch = machine.scratch<float>(machine.pool.threads() * x.width);
  for_rows(machine, rows, x.width, [&](int64_t row, int thread) {
    quantize_row(x[row], weight, planes, row, rows, scratch + thread * x.width);
  });
  return {x, planes};
}

}  // namespace daybreak::DAYBREAK_ISA
