// Implements the GEMM macrokernel, which multiplies a block of input rows by consecutive packed panels, on
// one thread. Each panel is read from memory once, and stays in the L1 cache while the microkernels in
// tiles.h pass tiles of rows over it.
//
// The loop structure depends on the number of rows, but the arithmetic for each result does not.
#pragma once

#include "kernels/int16_tiles.h"

namespace daybreak::DAYBREAK_ISA {

constexpr int kRowBlock = 160;  // Maximum rows in a block, so that their planes stay in the L2 cache.
constexpr int kMaxPlanes = 3;
constexpr int kMaxTaskPanels = 32;  // Maximum panels in one task.
// A single row is memory-bound, so it is multiplied by this many distant panels at once. One core reads four
// sequential streams 25% faster than one (measured on Zen 3).
constexpr int kStreams = 4;
// When many tiles will read a 4-bit panel with at most this many inputs, its codes are first unpacked to
// bytes.
constexpr int kMaxUnpacked = 1536;

// Multiplies up to kRowBlock input rows by the panels of one matrix. The rows need not be adjacent: row i of
// the block is input row row_of(i), and is read in place.
class RowBlock {
 public:
  template <class RowOf>
  RowBlock(const Weight& weight, int64_t matrix, const Inputs& inputs, int count, const RowOf& row_of)
      : weight_(weight), first_panel_(matrix * weight.panels()), count_(count) {
    const int planes = uses_int16(weight) ? 1 : weight.planes;
    for (int i = 0; i < count; ++i) {
      const int64_t row = row_of(i);
      if (!weight.planes) floats_[i] = inputs.floats[row];
      for (int p = 0; p < planes; ++p) planes_[i * planes + p] = &inputs.planes[row * weight.planes + p];
    }
  }

  // Multiplies the rows by panels [first, end), kTogether panels at a time, and calls body(panel, results)
  // for each such set. `panel` is the set's first panel, and `results` is PanelRow [kTogether][rows].
  template <int kTogether, class Body>
  INLINE void multiply(int64_t first, int64_t end, const Body& body) const {
    PanelRow results[kTogether * kRowBlock];
    const bool streamed = can_stream(end - first);
    if (streamed) multiply(first, end - first, results);
    for (int64_t panel = first; panel < end; panel += kTogether) {
      if (!streamed) multiply(panel, kTogether, results);
      body(panel, streamed ? results + (panel - first) : results);
    }
  }

  // Multiplies the rows by at most kMaxTaskPanels panels, starting at `first`. `out` is [panels][rows].
  INLINE void multiply(int64_t first, int64_t panels, PanelRow* out) const {
    if (can_stream(panels)) return multiply_streams(first_panel_ + first, panels, out);
    for (int64_t i = 0; i < panels; ++i) multiply_panel(first_panel_ + first + i, out + i * count_);
  }

 private:
  bool can_stream(int64_t panels) const { return count_ == 1 && weight_.planes && panels % kStreams == 0; }

  // Multiplies all the rows by one panel, with the microkernel for the weight's format. `out` is [rows].
  void multiply_panel(int64_t panel, PanelRow* out) const {
    const uint8_t* const bytes = weight_.data + panel * weight_.panel_bytes;
    const auto make_prefetcher = [&](int64_t tiles) {
      return Prefetcher(bytes, tiles == 1 ? 2048 : weight_.panel_bytes, tiles);
    };
    if (!weight_.planes) {
      Prefetcher ahead = make_prefetcher(ceil_div(count_, kFloatRows));
      return with_float_type(weight_.storage, [&](auto type) {
        const auto* values = reinterpret_cast<const decltype(type)*>(bytes);
        for_tiles<kFloatRows>(count_, [&](int first, auto height) {
          float_tile<height>(values, weight_.inputs, floats_ + first, ahead, out + first);
        });
      });
    }
    if (uses_int16(weight_)) {
      return with_int16_panels(
          weight_, [&](auto int16_panels) { int16_panels.multiply(panel, planes_, count_, out); });
    }
    PanelRow parts[kRowBlock * kMaxPlanes];
    PanelRow* const to = weight_.planes == 1 ? out : parts;
    const int rows = count_ * weight_.planes;
    Prefetcher ahead = make_prefetcher(ceil_div(rows, kIntegerRows));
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

  // Multiplies a single quantized row by `panels` panels, which it reads as kStreams interleaved streams.
  // `out` is [panels].
  void multiply_streams(int64_t first_panel, int64_t panels, PanelRow* out) const {
    if (uses_int16(weight_)) {
      return with_int16_panels(weight_, [&](auto int16_panels) {
        int16_panels.template multiply_streams<kStreams>(first_panel, panels, planes_[0], out);
      });
    }
    PanelRow parts[kMaxTaskPanels * kMaxPlanes];
    PanelRow* const to = weight_.planes == 1 ? out : parts;
    const int64_t step = panels / kStreams;
    Prefetcher ahead(weight_.data + first_panel * weight_.panel_bytes, 512, 1);
    with_height<kMaxPlanes>(weight_.planes, [&](auto planes) {
      for (int64_t i = 0; i < step; ++i)
        integer_tile<planes, kStreams>(weight_, first_panel + i, step, planes_, ahead, to + i * planes);
    });
    if (to != out) add_planes(parts, panels, out);
  }

  // Sums the results of each row's two or three planes. `parts` is [count][planes], and `out` is [count].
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

// Splits `rows` into nearly equal blocks of at most kRowBlock, and calls body(first, count) for each.
template <class Body>
INLINE void for_row_blocks(int64_t rows, const Body& body) {
  const int64_t blocks = ceil_div(rows, kRowBlock);
  for (int64_t block = 0; block < blocks; ++block) {
    const int64_t first = rows * block / blocks;
    body(first, static_cast<int>(rows * (block + 1) / blocks - first));
  }
}

// Returns how many of a matmul's `panels` make one task: enough that claiming a task is cheap and its reads
// are long, and few enough that every thread gets several tasks.
inline int64_t panels_per_task(int64_t panels, int64_t rows, const Machine& machine) {
  const int64_t threads = machine.pool.threads();
  if (rows > kStreams) return std::clamp<int64_t>(panels / (8 * threads), 1, 8);
  return kStreams * std::clamp<int64_t>(panels / (4 * threads * kStreams), 1, kMaxTaskPanels / kStreams / 2);
}

}  // namespace daybreak::DAYBREAK_ISA
