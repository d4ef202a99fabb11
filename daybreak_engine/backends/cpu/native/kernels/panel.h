// Some rows times a run of panels. A panel comes from memory once, and stays in the first-level
// cache while tiles of rows pass over it.
#pragma once

#include "kernels/int16_tiles.h"

namespace daybreak::DAYBREAK_ISA {

constexpr int kRowBlock = 160;  // Rows whose planes stay in the second-level cache together.
constexpr int kMaxPlanes = 3;
constexpr int kMaxRun = 32;  // Of panels, in one task.
// One row is bound by memory, and a core reads four streams a quarter faster than one (Zen 3).
constexpr int kStreams = 4;
// For many tiles, 4-bit codes are unpacked once, if the panel has no more inputs than this.
constexpr int kMaxUnpacked = 1536;

// Up to kRowBlock chosen rows of an input, ready to meet the panels of one matrix.
class RowBlock {
 public:
  template <class RowOf>
  RowBlock(const Weight& weight, int64_t matrix, const Inputs& inputs, int count, const RowOf& row_of)
      : weight_(weight), first_panel_(matrix * weight.panels()), count_(count) {
    const int planes = takes_words(weight) ? 1 : weight.planes;
    for (int i = 0; i < count; ++i) {
      const int64_t row = row_of(i);
      if (!weight.planes) floats_[i] = inputs.floats[row];
      for (int p = 0; p < planes; ++p) planes_[i * planes + p] = &inputs.planes[row * weight.planes + p];
    }
  }

  // Calls body(panel, results) for every kTogether-th panel of a run. `results` has a PanelRow for
  // each row, for that panel and then for those that follow it.
  template <int kTogether, class Body>
  INLINE void multiply(int64_t first, int64_t end, const Body& body) const {
    PanelRow results[kTogether * kRowBlock];
    const bool streamed = count_ == 1 && weight_.planes && (end - first) % kStreams == 0;
    if (streamed) multiply_streams(first_panel_ + first, end - first, results);
    for (int64_t panel = first; panel < end; panel += kTogether) {
      for (int i = 0; i < kTogether && !streamed; ++i)
        multiply_panel(first_panel_ + panel + i, results + i * count_);
      body(panel, streamed ? results + (panel - first) : results);
    }
  }

 private:
  void multiply_panel(int64_t panel, PanelRow* out) const {
    const uint8_t* const bytes = weight_.data + panel * weight_.panel_bytes;
    const auto lookahead = [&](int64_t tiles) {
      return Lookahead(bytes, tiles == 1 ? 2048 : weight_.panel_bytes, tiles);
    };
    if (!weight_.planes) {
      Lookahead ahead = lookahead(ceil_div(count_, kFloatRows));
      return with_float_type(weight_.storage, [&](auto type) {
        const auto* values = reinterpret_cast<const decltype(type)*>(bytes);
        for_tiles<kFloatRows>(count_, [&](int first, auto height) {
          float_tile<height>(values, weight_.inputs, floats_ + first, ahead, out + first);
        });
      });
    }
    if (takes_words(weight_)) {
      return with_word_panels(weight_, [&](auto words) { words.multiply(panel, planes_, count_, out); });
    }
    PanelRow parts[kRowBlock * kMaxPlanes];
    PanelRow* const to = weight_.planes == 1 ? out : parts;
    const int rows = count_ * weight_.planes;
    Lookahead ahead = lookahead(ceil_div(rows, kIntegerRows));
    Weight weight = weight_;
    alignas(64) uint8_t unpacked[kMaxUnpacked / kGroup * group_bytes(Storage::kUnpacked)];
    const bool can_unpack = weight.storage == Storage::kInt4 || weight.storage == Storage::kFp4;
    if (can_unpack && rows > 4 * kIntegerRows && weight.inputs <= kMaxUnpacked) {
      (weight.storage == Storage::kFp4 ? unpack<Storage::kFp4>
                                       : unpack<Storage::kInt4>)(bytes, unpacked, weight.inputs / kGroup);
      weight.data = unpacked;
      weight.storage = Storage::kUnpacked;
      panel = 0;
    }
    for_tiles<kIntegerRows>(rows, [&](int first, auto height) {
      integer_tile<height, 1>(weight, panel, 0, planes_ + first, ahead, to + first);
    });
    if (to != out) add_planes(parts, count_, out);
  }

  void multiply_streams(int64_t first_panel, int64_t panels, PanelRow* out) const {
    if (takes_words(weight_)) {
      return with_word_panels(weight_, [&](auto words) {
        words.template multiply_streams<kStreams>(first_panel, panels, planes_[0], out);
      });
    }
    PanelRow parts[kMaxRun * kMaxPlanes];
    PanelRow* const to = weight_.planes == 1 ? out : parts;
    const int64_t step = panels / kStreams;
    Lookahead ahead(weight_.data + first_panel * weight_.panel_bytes, 512, 1);
    with_height<kMaxPlanes>(weight_.planes, [&](auto planes) {
      for (int64_t i = 0; i < step; ++i)
        integer_tile<planes, kStreams>(weight_, first_panel + i, step, planes_, ahead, to + i * planes);
    });
    if (to != out) add_planes(parts, panels, out);
  }

  void add_planes(const PanelRow* parts, int64_t count, PanelRow* out) const {
    for (int64_t i = 0, planes = weight_.planes; i < count; ++i, parts += planes) {
      for (int h = 0; h < kPanelVectors; ++h) {
        out[i][h] = planes == 2 ? parts[0][h] + parts[1][h] : parts[0][h] + parts[1][h] + parts[2][h];
      }
    }
  }

  const Weight& weight_;
  const int64_t first_panel_;
  const int count_;
  const float* floats_[kRowBlock];
  const Plane* planes_[kRowBlock * kMaxPlanes];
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

// Enough panels that claiming a task costs little and its streams are long, and few enough that
// every thread gets several tasks.
inline int64_t panels_per_task(int64_t panels, int64_t rows, const Machine& machine) {
  const int64_t threads = machine.pool.threads();
  if (rows > kStreams) return std::clamp<int64_t>(panels / (8 * threads), 1, 8);
  return kStreams * std::clamp<int64_t>(panels / (4 * threads * kStreams), 1, kMaxRun / kStreams / 2);
}

}  // namespace daybreak::DAYBREAK_ISA
