// Implements the GEMM microkernels. Each multiplies a few input rows by a packed panel of weights, with the
// accumulators in registers.
//
// Each lane accumulates one output, so nothing is summed across lanes. Integer sums are exact, and float sums
// run in order of the input's index. A result therefore does not depend on the tile's shape.
//
// A tile is R rows by S panels, and its panels lie `step` panels apart. For the integer microkernels, a row
// is one plane. The result for row r and panel s goes to out[s * step * R + r].
#pragma once

#include "kernels/inputs.h"

namespace daybreak::DAYBREAK_ISA {

// Holds one row's results for the 16 outputs of a panel.
using PanelRow = Vec[kPanelVectors];

// Prefetches the weights that start `distance` bytes after a panel, spreading the prefetches evenly over the
// `tiles` tiles that work on that panel.
struct Prefetcher {
  const uint8_t* next;
  int64_t step;  // Bytes to advance for each cache line that a tile reads.

  Prefetcher(const uint8_t* panel, int64_t distance, int64_t tiles)
      : next(panel + distance), step(ceil_div(64, tiles)) {}

  // Prefetches the next address in each of S streams that lie `stream_bytes` apart.
  template <int S = 1>
  INLINE void fetch(int64_t stream_bytes = 0) {
    UNROLL for (int s = 0; s < S; ++s) __builtin_prefetch(next + s * stream_bytes);
    next += step;
  }

  // Prefetches for one group of weights, whose size is kHalfLines half cache lines. The default is that of
  // 4-bit weights with bfloat16 scales.
  template <int S, int kHalfLines = 9>
  INLINE void fetch_group(int64_t group, int64_t stream_bytes) {
    UNROLL for (int line = 0; line < kHalfLines / 2; ++line) fetch<S>(stream_bytes);
    if (kHalfLines % 2 && group % 2) fetch<S>(stream_bytes);
  }
};

// Multiplies R float rows by one [inputs][kPanel] panel of float32, bfloat16 or float16 weights.
template <int R, class T>
NOINLINE void float_tile(const T* panel, int64_t inputs, const float* const* rows, Prefetcher& prefetcher,
                         PanelRow* out) {
  constexpr int kInputsPerLine = 64 / (kPanel * sizeof(T));
  Prefetcher ahead = prefetcher;
  Vec sums[R][kPanelVectors] = {};
  int64_t k = 0;
  for (; k + kInputsPerLine <= inputs; k += kInputsPerLine) {
    ahead.fetch();
    accumulate(sums, rows, k, panel + k * kPanel, kPanel, kInputsPerLine);
  }
  accumulate(sums, rows, k, panel + k * kPanel, kPanel, inputs - k);
  prefetcher = ahead;
  UNROLL for (int r = 0; r < R; ++r) {
    UNROLL for (int h = 0; h < kPanelVectors; ++h) out[r][h] = sums[r][h];
  }
}

// Multiplies R planes by S panels of 8-bit weights. It accumulates in int32 over all inputs, adds the
// deferred quads, cancels the weights' offset, and then applies the output's scale and the plane's scale.
template <int R, int S>
NOINLINE void int8_tile(const Weight& weight, int64_t first_panel, int64_t step, const Plane* const* planes,
                        Prefetcher& prefetcher, PanelRow* out) {
  const uint8_t* const panel = weight.data + first_panel * weight.panel_bytes;
  const int64_t apart = step * weight.panel_bytes, inputs = weight.inputs;
  Prefetcher ahead = prefetcher;
  const int8_t* codes[R];
  IntVec sums[S][R][kPanelVectors] = {};
  UNROLL for (int r = 0; r < R; ++r) codes[r] = planes[r]->codes;
  for (int64_t start = 0; start < inputs; start += 16) {
    UNROLL for (int quad = 0; quad < 4; ++quad) {
      const int64_t k = start + 4 * quad;
      ahead.fetch<S>(apart);
      UNROLL for (int s = 0; s < S; ++s) {
        WeightQuads weights[kPanelVectors];
        UNROLL for (int h = 0; h < kPanelVectors; ++h) weights[h] =
            load_int8(panel + s * apart + k * kPanel + h * sizeof(Vec));
        UNROLL for (int r = 0; r < R; ++r) {
          const ActivationQuad activations = load_quad(codes[r] + k);
          UNROLL for (int h = 0; h < kPanelVectors; ++h) sums[s][r][h] =
              dot(sums[s][r][h], weights[h], activations);
        }
      }
    }
  }
  prefetcher = ahead;
  const float* const first_scales = weight.scales + first_panel * kPanel;
  UNROLL for (int r = 0; r < R; ++r) {
    const Plane plane = *planes[r];  // Copied, because the stores of results could alias it.
    IntVec rest[S][kPanelVectors] = {};
    for (const DeferredQuad* deferred = plane.deferred;
         kDotSaturates && deferred < plane.deferred + plane.deferred_count; ++deferred) {
      UNROLL for (int s = 0; s < S; ++s) {
        UNROLL for (int h = 0; h < kPanelVectors; ++h) {
          const auto weights = load_int8(panel + s * apart + deferred->input * kPanel + h * sizeof(Vec));
          rest[s][h] = dot(rest[s][h], weights, load_quad(deferred->quad));
        }
      }
    }
    UNROLL for (int s = 0; s < S; ++s) {
      const float* const scales = first_scales + s * step * kPanel;
      UNROLL for (int h = 0; h < kPanelVectors; ++h) {
        const IntVec sum = sums[s][r][h] + (rest[s][h] + plane.correction);
        out[s * step * R + r][h] = to_float(sum) * load(scales + h * kLanes) * plane.scale;
      }
    }
  }
}

// These return the size of one group's codes in a 4-bit panel, and of the whole group, which is its codes
// followed by a scale for each output.
constexpr int code_bytes(Storage storage) {
  return kGroup * kPanel / (storage == Storage::kUnpacked ? 1 : 2);
}
constexpr int group_bytes(Storage storage) {
  return code_bytes(storage) + kPanel * (storage == Storage::kAffine4 ? sizeof(float) : sizeof(BFloat16));
}

// Loads vector h of a group's scales. kAffine4 scales are float32, and their lowest four bits hold the zero
// point, which `load_zeros` returns.
template <Storage kStorage>
INLINE Vec load_scales(const uint8_t* group, int h) {
  const uint8_t* const scales = group + code_bytes(kStorage);
  if (kStorage == Storage::kAffine4) return (Vec)(read<IntVec>(scales + h * sizeof(Vec)) & ~15);
  return load(reinterpret_cast<const BFloat16*>(scales) + h * kLanes);
}
INLINE IntVec load_zeros(const uint8_t* group, int h) {
  return read<IntVec>(group + code_bytes(Storage::kAffine4) + h * sizeof(Vec)) & 15;
}

// Loads vector h of a group's weight codes for inputs k to k + 3, as a byte for each code.
template <Storage kStorage>
INLINE WeightQuads load_codes(const uint8_t* group, int k, int h) {
  if (kStorage == Storage::kUnpacked) return read<WeightQuads>(group + k * kPanel + h * sizeof(Vec));
  // Each 64-byte line holds four inputs in its low nibbles, and the next four in its high nibbles.
  const WeightQuads codes = read<WeightQuads>(group + k / 8 * 64 + h * sizeof(Vec)) >> k % 8 & 0x0f0f0f0f;
  return kStorage == Storage::kFp4 ? fp4_levels(codes) : codes;
}

// Converts `groups` groups of 4-bit weights to the kUnpacked format.
template <Storage kStorage>
void unpack(const uint8_t* from, uint8_t* to, int64_t groups) {
  for (; groups > 0; --groups, from += group_bytes(kStorage), to += group_bytes(Storage::kUnpacked)) {
    UNROLL for (int k = 0; k < kGroup; k += 4) {
      UNROLL for (int h = 0; h < kPanelVectors; ++h)
          write(to + k * kPanel + h * sizeof(Vec), load_codes<kStorage>(from, k, h));
    }
    std::memcpy(to + code_bytes(Storage::kUnpacked), from + code_bytes(kStorage), kPanel * sizeof(BFloat16));
  }
}

// Multiplies R planes by the group of 4-bit weights at `bytes`, and adds the scaled int32 sums to `totals`.
template <int R, Storage kStorage>
INLINE void add_group(const uint8_t* bytes, int64_t group, const int8_t* const* codes,
                      const int32_t* const* starts, PanelRow* totals) {
  IntVec sums[R][kPanelVectors];
  UNROLL for (int r = 0; r < R; ++r) {
    UNROLL for (int h = 0; h < kPanelVectors; ++h) sums[r][h] = group_begin(starts[r] + group);
  }
  UNROLL for (int k = 0; k < kGroup; k += 4) {
    WeightQuads weights[kPanelVectors];
    UNROLL for (int h = 0; h < kPanelVectors; ++h) weights[h] = load_codes<kStorage>(bytes, k, h);
    UNROLL for (int r = 0; r < R; ++r) {
      const ActivationQuad quad = load_quad(codes[r] + group * kGroup + k);
      UNROLL for (int h = 0; h < kPanelVectors; ++h) sums[r][h] = group_dot(sums[r][h], weights[h], quad);
    }
  }
  UNROLL for (int h = 0; h < kPanelVectors; ++h) {
    const Vec scales = load_scales<kStorage>(bytes, h);
    UNROLL for (int r = 0; r < R; ++r) {
      IntVec sum = group_end(sums[r][h]);
      // The initial value, -8 * sum(activations), assumed a zero point of 8. Correct for the real one.
      if (kStorage == Storage::kAffine4)
        sum += (load_zeros(bytes, h) - 8) * (group_end(group_begin(starts[r] + group)) >> 3);
      totals[r][h] = multiply_add(to_float(sum), scales, totals[r][h]);
    }
  }
}

// Multiplies R planes by S panels of 4-bit weights. It sums each group in integers, and the groups in float.
template <int R, int S, Storage kStorage>
NOINLINE void int4_tile(const Weight& weight, int64_t first_panel, int64_t step, const Plane* const* planes,
                        Prefetcher& prefetcher, PanelRow* out) {
  const uint8_t* panel = weight.data + first_panel * weight.panel_bytes;
  const int64_t apart = step * weight.panel_bytes, groups = weight.inputs / kGroup;
  Prefetcher ahead = prefetcher;
  const int8_t* codes[R];
  const int32_t* starts[R];
  PanelRow totals[S][R] = {};
  UNROLL for (int r = 0; r < R; ++r) {
    codes[r] = planes[r]->codes;
    starts[r] = planes[r]->group_starts;
  }
  for (int64_t group = 0; group < groups; ++group, panel += group_bytes(kStorage)) {
    ahead.fetch_group<S, kStorage == Storage::kAffine4 ? 10 : 9>(group, apart);
    for (int s = 0; s < S; ++s) add_group<R, kStorage>(panel + s * apart, group, codes, starts, totals[s]);
  }
  prefetcher = ahead;
  for (int s = 0; s < S; ++s) {
    UNROLL for (int r = 0; r < R; ++r) {
      UNROLL for (int h = 0; h < kPanelVectors; ++h) out[s * step * R + r][h] =
          totals[s][r][h] * planes[r]->scale;
    }
  }
}

// Calls the microkernel for the format of a quantized weight.
template <int R, int S>
INLINE void integer_tile(const Weight& weight, int64_t first_panel, int64_t step, const Plane* const* planes,
                         Prefetcher& ahead, PanelRow* out) {
  if (weight.storage == Storage::kInt4)
    return int4_tile<R, S, Storage::kInt4>(weight, first_panel, step, planes, ahead, out);
  if (weight.storage == Storage::kFp4)
    return int4_tile<R, S, Storage::kFp4>(weight, first_panel, step, planes, ahead, out);
  if (weight.storage == Storage::kAffine4)
    return int4_tile<R, S, Storage::kAffine4>(weight, first_panel, step, planes, ahead, out);
  if constexpr (S == 1) {
    if (weight.storage == Storage::kUnpacked)
      return int4_tile<R, 1, Storage::kUnpacked>(weight, first_panel, step, planes, ahead, out);
  }
  int8_tile<R, S>(weight, first_panel, step, planes, ahead, out);
}

}  // namespace daybreak::DAYBREAK_ISA
