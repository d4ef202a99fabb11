// The heart of every matmul: some rows times one panel of weights.
//
// Each lane is one output, so nothing is summed across lanes. A panel comes from memory once and
// stays in the first-level cache while tiles of rows pass over it.
#pragma once

#include "kernels/inputs.h"

namespace daybreak::DAYBREAK_ISA {

constexpr int kRowBlock = 160;  // Rows whose planes stay in the second-level cache together.
constexpr int kMostPlanes = 3;
using PanelRow = Vec[kPanelVectors];

// Fetches the weights that come next, spread evenly over the work on this panel.
struct Lookahead {
  const uint8_t* next;
  int64_t step;  // Bytes to advance for each cache line that a tile uses.

  Lookahead(const uint8_t* panel, int64_t panel_bytes, int64_t tiles)
      : next(panel + (tiles == 1 ? 2048 : panel_bytes)), step(ceil_div(64, tiles)) {}

  INLINE void fetch() {
    __builtin_prefetch(next);
    next += step;
  }
};

template <int R, class T>
void float_tile(const T* panel, int64_t inputs, const float* const* rows, Lookahead& lookahead,
                PanelRow* out) {
  constexpr int kInputsPerLine = 64 / (kPanel * sizeof(T));
  Lookahead ahead = lookahead;
  Vec sums[R][kPanelVectors] = {};
  int64_t k = 0;
  for (; k + kInputsPerLine <= inputs; k += kInputsPerLine) {
    ahead.fetch();
    accumulate(sums, rows, k, panel + k * kPanel, kPanel, kInputsPerLine);
  }
  accumulate(sums, rows, k, panel + k * kPanel, kPanel, inputs - k);
  lookahead = ahead;
  UNROLL for (int r = 0; r < R; ++r) {
    UNROLL for (int h = 0; h < kPanelVectors; ++h) out[r][h] = sums[r][h];
  }
}

template <int R>
void int8_tile(const uint8_t* panel, const float* scales, int64_t inputs, const Plane* const* planes,
               Lookahead& lookahead, PanelRow* out) {
  Lookahead ahead = lookahead;
  const int8_t* codes[R];
  IntVec sums[R][kPanelVectors];
  UNROLL for (int r = 0; r < R; ++r) {
    codes[r] = planes[r]->codes;
    UNROLL for (int h = 0; h < kPanelVectors; ++h) sums[r][h] = IntVec{} - kInt8Offset * planes[r]->sum;
  }
  _Pragma("GCC unroll 2") for (int64_t k = 0; k < inputs; k += 4) {
    ahead.fetch();
    WeightQuads weights[kPanelVectors];
    UNROLL for (int h = 0; h < kPanelVectors; ++h) weights[h] =
        load_int8(panel + k * kPanel + h * sizeof(Vec));
    UNROLL for (int r = 0; r < R; ++r) {
      const ActivationQuad quad = load_quad(codes[r] + k);
      UNROLL for (int h = 0; h < kPanelVectors; ++h) sums[r][h] = dot(sums[r][h], weights[h], quad);
    }
  }
  lookahead = ahead;
  UNROLL for (int r = 0; r < R; ++r) {
    const Plane& plane = *planes[r];
    for (const Spill* spill = plane.spills; spill < plane.spills + plane.spill_count; ++spill) {
      UNROLL for (int h = 0; h < kPanelVectors; ++h) {
        const auto weights = load_int8(panel + spill->input * kPanel + h * sizeof(Vec));
        sums[r][h] = dot(sums[r][h], weights, load_quad(spill->quad));
      }
    }
    UNROLL for (int h = 0; h < kPanelVectors; ++h) {
      out[r][h] = to_float(sums[r][h]) * load(scales + h * kLanes) * plane.scale;
    }
  }
}

template <int R, bool kIsFp4>
void nibble_tile(const uint8_t* panel, int64_t inputs, const Plane* const* planes, Lookahead& lookahead,
                 PanelRow* out) {
  Lookahead ahead = lookahead;
  const int8_t* codes[R];
  const int32_t* starts[R];
  Vec totals[R][kPanelVectors] = {};
  UNROLL for (int r = 0; r < R; ++r) {
    codes[r] = planes[r]->codes;
    starts[r] = planes[r]->group_starts;
  }
  for (int64_t group = 0; group < inputs / kGroup; ++group) {
    IntVec sums[R][kPanelVectors];
    UNROLL for (int r = 0; r < R; ++r) {
      UNROLL for (int h = 0; h < kPanelVectors; ++h) sums[r][h] = group_begin(starts[r] + group);
    }
    UNROLL for (int k = 0; k < kGroup; k += 4) {
      // A line holds inputs k to k + 3 in its low nibbles, and the next four in its high ones.
      if (k % 8 == 0) ahead.fetch();
      WeightQuads weights[kPanelVectors];
      UNROLL for (int h = 0; h < kPanelVectors; ++h) {
        weights[h] = read<WeightQuads>(panel + k / 8 * 64 + h * sizeof(Vec)) >> k % 8 & 0x0f0f0f0f;
        if constexpr (kIsFp4) weights[h] = fp4_levels(weights[h]);
      }
      UNROLL for (int r = 0; r < R; ++r) {
        const ActivationQuad quad = load_quad(codes[r] + group * kGroup + k);
        UNROLL for (int h = 0; h < kPanelVectors; ++h) sums[r][h] = group_dot(sums[r][h], weights[h], quad);
      }
    }
    panel += kGroup * kPanel / 2;
    UNROLL for (int h = 0; h < kPanelVectors; ++h) {
      const Vec scales = load(reinterpret_cast<const BFloat16*>(panel) + h * kLanes);
      UNROLL for (int r = 0; r < R; ++r) {
        totals[r][h] = multiply_add(to_float(group_end(sums[r][h])), scales, totals[r][h]);
      }
    }
    panel += kPanel * sizeof(BFloat16);
    if (group % 2) ahead.fetch();
  }
  lookahead = ahead;
  UNROLL for (int r = 0; r < R; ++r) {
    UNROLL for (int h = 0; h < kPanelVectors; ++h) out[r][h] = totals[r][h] * planes[r]->scale;
  }
}

// Up to kRowBlock chosen rows of an input, ready to meet the panels of one matrix.
class RowBlock {
 public:
  template <class RowOf>
  RowBlock(const Weight& weight, int64_t matrix, const Inputs& inputs, int count, const RowOf& row_of)
      : weight_(weight), first_panel_(matrix * weight.panels()), count_(count) {
    for (int i = 0; i < count; ++i) {
      const int64_t row = row_of(i);
      if (!weight.planes) floats_[i] = inputs.floats[row];
      for (int p = 0; p < weight.planes; ++p)
        planes_[i * weight.planes + p] = &inputs.planes[row * weight.planes + p];
    }
  }

  // Writes one PanelRow for each row.
  void multiply(int64_t panel, PanelRow* out) const {
    panel += first_panel_;
    if (!weight_.planes) return multiply_floats(panel, out);
    if (weight_.planes == 1) return multiply_planes(panel, out);
    PanelRow parts[kRowBlock * kMostPlanes];
    multiply_planes(panel, parts);
    for (int i = 0; i < count_; ++i) {
      const PanelRow* const row = parts + i * weight_.planes;
      for (int h = 0; h < kPanelVectors; ++h) {
        out[i][h] = weight_.planes == 2 ? row[0][h] + row[1][h] : row[0][h] + row[1][h] + row[2][h];
      }
    }
  }

 private:
  void multiply_floats(int64_t panel, PanelRow* out) const {
    const uint8_t* const bytes = weight_.data + panel * weight_.panel_bytes;
    Lookahead ahead(bytes, weight_.panel_bytes, ceil_div(count_, kFloatRows));
    with_float_type(weight_.storage, [&](auto type) {
      const auto* values = reinterpret_cast<const decltype(type)*>(bytes);
      for_tiles<kFloatRows>(count_, [&](int first, auto height) {
        float_tile<height>(values, weight_.inputs, floats_ + first, ahead, out + first);
      });
    });
  }

  void multiply_planes(int64_t panel, PanelRow* out) const {
    const uint8_t* const bytes = weight_.data + panel * weight_.panel_bytes;
    const int rows = count_ * weight_.planes;
    if (weight_.storage == Storage::kInt8) {
      Lookahead ahead(bytes, weight_.panel_bytes, ceil_div(rows, kInt8Rows));
      for_tiles<kInt8Rows>(rows, [&](int first, auto height) {
        int8_tile<height>(bytes, weight_.scales + panel * kPanel, weight_.inputs, planes_ + first, ahead,
                          out + first);
      });
    } else {
      Lookahead ahead(bytes, weight_.panel_bytes, ceil_div(rows, kInt4Rows));
      for_tiles<kInt4Rows>(rows, [&](int first, auto height) {
        const auto tile =
            weight_.storage == Storage::kFp4 ? nibble_tile<height, true> : nibble_tile<height, false>;
        tile(bytes, weight_.inputs, planes_ + first, ahead, out + first);
      });
    }
  }

  const Weight& weight_;
  const int64_t first_panel_;
  const int count_;
  const float* floats_[kRowBlock];
  const Plane* planes_[kRowBlock * kMostPlanes];
};

// Cuts `rows` into blocks of nearly equal size: body(first, count).
template <class Body>
INLINE void for_row_blocks(int64_t rows, const Body& body) {
  const int64_t blocks = ceil_div(rows, kRowBlock);
  for (int64_t block = 0; block < blocks; ++block) {
    const int64_t first = rows * block / blocks;
    body(first, static_cast<int>(rows * (block + 1) / blocks - first));
  }
}

// Enough panels that claiming a task and fetching its rows cost little, and few enough that every
// thread gets several tasks.
inline int64_t panels_per_task(int64_t panels, const Machine& machine) {
  return std::clamp<int64_t>(panels / (8 * machine.pool.threads()), 1, 8);
}

}  // namespace daybreak::DAYBREAK_ISA
