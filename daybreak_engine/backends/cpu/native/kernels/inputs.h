// A matmul's input rows, in the form that its weights ask for: float, or rotated and quantized.
#pragma once

#include "kernels/common.h"

namespace daybreak::DAYBREAK_ISA {

// How much more a stored code is than the weight that it stands for.
constexpr int code_offset(Storage storage) {
  return storage == Storage::kInt8 ? 128 : storage == Storage::kFp4 ? kFp4Offset : 8;
}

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

// Whether a row is one plane of whole 16-bit activations. See word_tiles.h.
INLINE bool takes_words(const Weight& weight) { return kTakesWords && weight.planes == 2; }

inline Plane quantize_to_words(const float* x, const Weight& weight, float factor, float scale,
                               int8_t* memory) {
  const int64_t width = weight.inputs;
  auto* const starts = reinterpret_cast<int32_t*>(memory + 2 * width);
  for (int64_t group = 0; group < width / kGroup; ++group) {
    IntVec sums = {};
    UNROLL for (int64_t i = group * kGroup; i < (group + 1) * kGroup; i += kLanes) {
      const IntVec codes = round_to_int(load(x + i) * factor);
      store_words(memory, i, codes);
      sums += codes;
    }
    starts[group] = -code_offset(weight.storage) * sum_lanes(sums);
  }
  return {scale, memory, 0, 0, nullptr, starts};
}

struct Inputs {
  Heads floats;
  Plane* planes;  // [rows, heads, weight.planes], lowest byte first, or the words alone. Null for float.
};

// `all` begins the weight's `quantized_bytes` for `rows` rows. `spare` is one row of floats.
inline void quantize_row(const float* x, const Weight& weight, Plane* all, int64_t row, int64_t rows,
                         float* spare) {
  const int64_t width = weight.inputs, plane_bytes = weight.plane_bytes();
  Plane* const planes = all + row * weight.planes;
  int8_t* memory =
      reinterpret_cast<int8_t*>(all) + weight.plane_record_bytes(rows) + row * weight.planes * plane_bytes;
  const int count = weight.planes;  // A local, since the codes' stores could alias it.
  if (weight.rotation) {
    hadamard(x, spare, width, weight.rotation);
    x = spare;
  } else if (weight.order) {
    for (int64_t i = 0; i < width; ++i) spare[i] = x[weight.order[i]];
    x = spare;
  }
  const float gain = weight.rotation ? std::sqrt(static_cast<float>(weight.rotation)) : 1;
  float factor = 1, scale = weight.static_step;
  if (weight.static_step) {
    const Vec low = splat(-128 - weight.static_zero), high = splat(127 - weight.static_zero);
    for (int64_t i = 0; i < width; i += kLanes)
      store(spare + i, min(max(load(x + i) / (scale * gain), low), high));
    x = spare;
  } else {
    Vec magnitudes = {};
    for (int64_t i = 0; i < width; i += kLanes) magnitudes = max(magnitudes, abs(load(x + i)));
    const float peak = std::max(max_lanes(magnitudes), 1e-30f);
    const float limit = std::min(127 << 8 * (weight.planes - 1), 63 << 16);  // As far as round_to_int goes.
    factor = limit / peak;
    scale = peak / limit / gain;
  }

  if (takes_words(weight)) {
    planes[0] = quantize_to_words(x, weight, factor, scale, memory);
    return;
  }
  for (int p = 0; p < count; ++p, scale *= 256, memory += plane_bytes) {
    // The bytes below are signed, so each borrows from this one when it is negative.
    const int32_t borrow = 0x808080 & ((1 << 8 * p) - 1);
    IntVec sums = {};
    for (int64_t i = 0; i < width; i += kLanes) {
      IntVec codes = round_to_int(load(x + i) * factor);
      if (count > 1) codes = (codes + borrow) << (24 - 8 * p) >> 24;
      store_bytes(memory + i, codes);
      sums += codes;
    }
    void* const extra = memory + width;
    planes[p] = {scale, memory, sum_lanes(sums), 0, static_cast<Spill*>(extra), static_cast<int32_t*>(extra)};
    weight.storage == Storage::kInt8 ? prepare_for_int8(planes[p], width)
                                     : prepare_for_groups(planes[p], width, code_offset(weight.storage));
  }
}

// `quantized` is what an earlier operator made of x for this weight, if any did.
inline Inputs prepare_inputs(const Heads& x, const Weight& weight, Machine& machine,
                             Plane* quantized = nullptr) {
  if (!weight.planes || quantized) return {x, quantized};
  const int64_t rows = x.rows * x.heads;
  auto* const planes = reinterpret_cast<Plane*>(machine.scratch<char>(weight.quantized_bytes(rows)));
  float* const spare = machine.scratch<float>(machine.pool.threads() * x.width);
  for_rows(machine, rows, x.width, [&](int64_t row, int thread) {
    quantize_row(x[row], weight, planes, row, rows, spare + thread * x.width);
  });
  return {x, planes};
}

}  // namespace daybreak::DAYBREAK_ISA
