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

// The unnormalized Walsh-Hadamard transform of each block, which is a power of two from 32 up.
inline void hadamard(const float* from, float* to, int64_t width, int block) {
  for (int64_t i = 0; i < width; i += kLanes) store(to + i, hadamard_of_lanes(load(from + i)));
  for (int gap = kLanes; gap < block; gap *= 2) {
    for (float* run = to; run < to + width; run += 2 * gap) {
      for (int i = 0; i < gap; i += kLanes) {
        const Vec a = load(run + i), b = load(run + gap + i);
        store(run + i, a + b);
        store(run + gap + i, a - b);
      }
    }
  }
}

inline void prepare_for_int8(Plane& plane, int64_t width) {
  int8_t* const codes = plane.codes;
  int32_t sum = 0, count = 0;
  for (int64_t k = 0; k < width; ++k) sum += codes[k];
  plane.sum = sum;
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

  for (int p = 0; p < weight.planes; ++p, scale *= 256, memory += plane_bytes) {
    // The bytes below are signed, so each borrows from this one when it is negative.
    const int32_t borrow = 0x808080 & ((1 << 8 * p) - 1);
    for (int64_t i = 0; i < width; i += kLanes) {
      store_bytes(memory + i, (round_to_int(load(x + i) * factor) + borrow) >> 8 * p);
    }
    void* const extra = memory + width;
    planes[p] = {scale, memory, 0, 0, static_cast<Spill*>(extra), static_cast<int32_t*>(extra)};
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
