// A matmul's input rows, in the form that its weights ask for: float, or rotated and quantized.
#pragma once

#include "kernels/common.h"

namespace daybreak::DAYBREAK_ISA {

// Four activations that were taken out of a plane, because `dot` could saturate on them.
struct Spill {
  int32_t input;
  int8_t quad[4];
};

// One signed byte of each activation of a row. A 16-bit activation is 256 * high + low, so its
// row is two planes, and the 8-bit inner steps serve for every width.
struct Plane {
  float scale;
  int8_t* codes;
  // For 8-bit weights:
  int32_t sum;
  int32_t spill_count;
  Spill* spills;
  // For 4-bit weights:
  int32_t* group_starts;
};

template <int kGap = 1>
INLINE Vec hadamard_of_lanes(Vec x) {
  const Vec signs = from_lanes<Vec>([](int lane) { return lane & kGap ? -1.0f : 1.0f; });
  x = multiply_add(x, signs, swap_lanes<kGap>(x));
  if constexpr (2 * kGap < kLanes) return hadamard_of_lanes<2 * kGap>(x);
  return x;
}

// The transform across N vectors that lie `gap` floats apart, after `prepare` of each.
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

// The unnormalized Walsh-Hadamard transform of each block of 32, 64 or 128.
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

inline void prepare_for_int8(Plane& plane, int64_t width) {
  int8_t* const codes = plane.codes;
  int32_t count = 0;
  for (int64_t start = 0; start < width; start += 32) {
    for (uint32_t unsafe = unsafe_pairs(codes + start); unsafe;) {
      const int quad = __builtin_ctz(unsafe) / 4 * 4;
      Spill& spill = plane.spills[count++] = {static_cast<int32_t>(start + quad), {}};
      // A pair is safe once either of its halves is zero, here and in the spill alike.
      for (int k : {1, 3}) std::swap(spill.quad[k], codes[start + quad + k]);
      unsafe &= ~(0xfu << quad);
    }
  }
  plane.spill_count = count;
}

inline void prepare_for_groups(Plane& plane, int64_t width, int offset) {
  for (int64_t group = 0; group < width / kGroup; ++group) {
    plane.group_starts[group] = group_start(plane.codes + group * kGroup, offset);
  }
}

struct Inputs {
  Heads floats;
  Plane* planes;  // [rows, heads, weight.planes], lowest byte first. Null for float weights.
};

// `memory` takes the planes' bytes, `plane_bytes` for each. `spare` is one row of floats.
inline void quantize_row(const float* x, const Weight& weight, Plane* planes, int8_t* memory,
                         int64_t plane_bytes, float* spare) {
  const int64_t width = weight.inputs;
  const int planes_wanted = weight.planes;
  if (weight.rotation) {
    hadamard(x, spare, width, weight.rotation);
    x = spare;
  }
  Vec magnitudes = {};
  for (int64_t i = 0; i < width; i += kLanes) magnitudes = max(magnitudes, abs(load(x + i)));
  const float peak = std::max(max_lanes(magnitudes), 1e-30f);
  const float limit = std::min(127 << 8 * (weight.planes - 1), 63 << 16);  // As far as round_to_int goes.
  const float factor = limit / peak;
  float scale = peak / limit / (weight.rotation ? std::sqrt(static_cast<float>(weight.rotation)) : 1);

  for (int p = 0; p < planes_wanted; ++p, scale *= 256, memory += plane_bytes) {
    // The bytes below are signed, so each borrows from this one when it is negative.
    const int32_t borrow = 0x808080 & ((1 << 8 * p) - 1);
    IntVec sums = {};
    for (int64_t i = 0; i < width; i += kLanes) {
      IntVec codes = round_to_int(load(x + i) * factor);
      if (planes_wanted > 1) codes = (codes + borrow) << (24 - 8 * p) >> 24;
      store_bytes(memory + i, codes);
      sums += codes;
    }
    int32_t sum = 0;
    for (int lane = 0; lane < kLanes; ++lane) sum += sums[lane];
    void* const extra = memory + width;
    planes[p] = {scale, memory, sum, 0, static_cast<Spill*>(extra), static_cast<int32_t*>(extra)};
    weight.storage == Storage::kInt8
        ? prepare_for_int8(planes[p], width)
        : prepare_for_groups(planes[p], width, weight.storage == Storage::kFp4 ? kFp4Offset : 8);
  }
}

inline Inputs prepare_inputs(const Heads& x, const Weight& weight, Machine& machine) {
  if (!weight.planes) return {x, nullptr};
  const int64_t extra = weight.storage == Storage::kInt8 ? x.width / 4 * sizeof(Spill) : x.width / kGroup * 4;
  // An odd number of cache lines, so that the rows of a tile fall in different cache sets.
  const int64_t plane_bytes = (ceil_div(x.width + extra, 64) | 1) * 64,
                row_bytes = weight.planes * plane_bytes;
  const int64_t rows = x.rows * x.heads;
  Plane* const planes = machine.scratch<Plane>(rows * weight.planes);
  int8_t* const memory = machine.scratch<int8_t>(rows * row_bytes);
  float* const spare = machine.scratch<float>(machine.pool.threads() * x.width);
  for_rows(machine, rows, x.width, [&](int64_t row, int thread) {
    quantize_row(x[row], weight, planes + row * weight.planes, memory + row * row_bytes, plane_bytes,
                 spare + thread * x.width);
  });
  return {x, planes};
}

}  // namespace daybreak::DAYBREAK_ISA
