// Implements the GEMM microkernels that multiply 16-bit activations whole, and not as two byte planes.
//
// On AVX2 the multiplies cost the same either way, but here nothing can saturate, and each group is scaled
// only once. The packed weights are the same as for tiles.h. Each 32-bit lane of them is read as two 16-bit
// halves, and the same nibble or byte of both halves gives a pair of one output's weights.
//
// Each group is summed exactly in int32, and the groups are added in order, so results are batch-invariant.
#pragma once

#include "kernels/tiles.h"

namespace daybreak::DAYBREAK_ISA {

constexpr int kGroupPairs = kGroup / 2;

// Views one group of a panel's weights in their packed layout. In each method, `h` selects a vector of
// outputs.
template <Storage kStorage>
struct PackedGroup {
  static constexpr bool kIsBytes = kStorage == Storage::kInt8;
  uint8_t bytes[kIsBytes ? kGroup * kPanel : group_bytes(kStorage)];

  // Returns the codes of pair number `index` as int16, with their offset still added.
  INLINE IntVec pair(int index, int h) const {
    if (kIsBytes) {
      const Uint16Vec halves = read<Uint16Vec>(bytes + (index / 4 * 2 + index % 2) * 64 + h * sizeof(Vec));
      return (IntVec)(index % 4 < 2 ? halves & 255 : halves >> 8);
    }
    const Uint16Vec codes = read<Uint16Vec>(bytes + index / 4 * 64 + h * sizeof(Vec)) >> index % 4 * 4 & 15;
    return (IntVec)(kStorage == Storage::kFp4 ? (Uint16Vec)fp4_levels((IntVec)codes) & 255 : codes);
  }
  INLINE Vec scale(int h) const { return kIsBytes ? splat(1) : load_scales<kStorage>(bytes, h); }
  // Returns the code that stands for a weight of zero.
  INLINE IntVec offset(int h) const {
    return kStorage == Storage::kAffine4 ? load_zeros(bytes, h) : IntVec{} + code_offset(kStorage);
  }
  // Returns the initial accumulator value, which cancels that offset, from the row's entry in `group_starts`.
  INLINE IntVec start(const int32_t* group_start, int h) const {
    return kStorage == Storage::kAffine4 ? offset(h) * (*group_start >> 3) : IntVec{} + *group_start;
  }
};

// Holds one group of weights unpacked to signed int16, with the same interface as PackedGroup. Unpacking pays
// off when several tiles will read the group.
struct Int16Group {
  IntVec pairs[kGroupPairs][kPanelVectors];
  PanelRow scales;

  template <Storage kStorage>
  INLINE void unpack(const PackedGroup<kStorage>& from) {
    UNROLL for (int h = 0; h < kPanelVectors; ++h) {
      const Uint16Vec offsets = (Uint16Vec)(from.offset(h) | from.offset(h) << 16);
      UNROLL for (int i = 0; i < kGroupPairs; ++i) pairs[i][h] =
          (IntVec)((Uint16Vec)from.pair(i, h) - offsets);
      scales[h] = from.scale(h);
    }
  }
  INLINE IntVec pair(int index, int h) const { return pairs[index][h]; }
  INLINE Vec scale(int h) const { return scales[h]; }
  INLINE IntVec start(const int32_t*, int) const { return IntVec{}; }
};

// Multiplies R rows of int16 codes by one group of weights, and adds the scaled int32 sums to `totals`.
template <int R, class Group>
INLINE void add_int16_group(const Group& weights, int64_t group, const int8_t* const* codes,
                            const int32_t* const* starts, PanelRow* totals) {
  IntVec sums[R][kPanelVectors];
  UNROLL for (int r = 0; r < R; ++r) {
    UNROLL for (int h = 0; h < kPanelVectors; ++h) sums[r][h] = weights.start(starts[r] + group, h);
  }
  UNROLL for (int i = 0; i < kGroupPairs; ++i) {
    IntVec pairs[kPanelVectors];
    UNROLL for (int h = 0; h < kPanelVectors; ++h) pairs[h] = weights.pair(i, h);
    UNROLL for (int r = 0; r < R; ++r) {
      const ActivationQuad activations = load_quad(codes[r] + 4 * (group * kGroupPairs + i));
      UNROLL for (int h = 0; h < kPanelVectors; ++h) sums[r][h] =
          int16_dot(sums[r][h], pairs[h], activations);
    }
  }
  UNROLL for (int h = 0; h < kPanelVectors; ++h) {
    const Vec scales = weights.scale(h);
    UNROLL for (int r = 0; r < R; ++r) totals[r][h] =
        multiply_add(to_float(sums[r][h]), scales, totals[r][h]);
  }
}

// Multiplies R rows by groups [first, end) of a panel, and adds the results to `out`. `weights` points at
// group `first`. If S > 1, there must be one row and the range must cover the whole panel. The S panels then
// lie `step` panels apart, as do their results in `out`.
template <int R, int S, int kHalfLines, class Group>
NOINLINE void int16_tile(const Group* weights, int64_t first, int64_t end, int64_t step,
                         const Plane* const* rows, Prefetcher& prefetcher, PanelRow* out) {
  Prefetcher ahead = prefetcher;
  const int8_t* codes[R];
  const int32_t* starts[R];
  PanelRow totals[S][R];
  UNROLL for (int r = 0; r < R; ++r) {
    codes[r] = rows[r]->codes;
    starts[r] = rows[r]->group_starts;
  }
  for (int s = 0; s < S; ++s) std::memcpy(totals[s], out + s * step, sizeof totals[s]);
  for (int64_t group = first; group < end; ++group, ++weights) {
    ahead.fetch_group<S, kHalfLines>(group, step * end * sizeof(Group));
    for (int s = 0; s < S; ++s) add_int16_group<R>(weights[s * step * end], group, codes, starts, totals[s]);
  }
  for (int s = 0; s < S; ++s) std::memcpy(out + s * step, totals[s], sizeof totals[s]);
  prefetcher = ahead;
}

// Multiplies rows of int16 codes by the panels of one weight. RowBlock delegates to it if `uses_int16` is
// true.
template <Storage kStorage>
class Int16Panels {
 public:
  explicit Int16Panels(const Weight& weight) : weight_(weight), groups_(weight.inputs / kGroup) {}

  // Multiplies `count` rows by one panel. `out` is [count].
  void multiply(int64_t panel, const Plane* const* rows, int count, PanelRow* out) const {
    const Group* const packed = at(panel);
    std::memset(out, 0, count * sizeof(PanelRow));
    if (count <= kInt16Rows) {
      Prefetcher ahead(packed->bytes, 2048, 1);
      with_height<kInt16Rows>(count, [&](auto height) {
        int16_tile<height, 1, kHalfLines>(packed, 0, groups_, 0, rows, ahead, out);
      });
    } else {
      constexpr int kUnpackedGroups = 8;  // Groups to unpack at a time, so that they stay in the L1 cache.
      Int16Group unpacked[kUnpackedGroups];
      Prefetcher ahead(packed->bytes, weight_.panel_bytes, ceil_div(count, kInt16Rows));
      for (int64_t start = 0; start < groups_; start += kUnpackedGroups) {
        const int64_t end = std::min(groups_, start + kUnpackedGroups);
        for (int64_t group = start; group < end; ++group) unpacked[group - start].unpack(packed[group]);
        for_tiles<kInt16Rows>(count, [&](int first, auto height) {
          int16_tile<height, 1, kHalfLines>(unpacked, start, end, 0, rows + first, ahead, out + first);
        });
      }
    }
    for (int r = 0; r < count; ++r) scale(panel, *rows[r], out[r]);
  }

  // Multiplies one row by `panels` panels, which it reads as S interleaved streams. `out` is [panels].
  template <int S>
  void multiply_streams(int64_t first, int64_t panels, const Plane* row, PanelRow* out) const {
    Prefetcher ahead(at(first)->bytes, 512, 1);
    std::memset(out, 0, panels * sizeof(PanelRow));
    for (int64_t i = 0; i < panels / S; ++i)
      int16_tile<1, S, kHalfLines>(at(first + i), 0, groups_, panels / S, &row, ahead, out + i);
    for (int64_t i = 0; i < panels; ++i) scale(first + i, *row, out[i]);
  }

 private:
  using Group = PackedGroup<kStorage>;
  static constexpr int kHalfLines = sizeof(Group) / 32;

  const Group* at(int64_t panel) const {
    return reinterpret_cast<const Group*>(weight_.data) + panel * groups_;
  }

  // Applies the row's scale to `totals`, and for 8-bit weights each output's scale too.
  INLINE void scale(int64_t panel, const Plane& row, PanelRow& totals) const {
    UNROLL for (int h = 0; h < kPanelVectors; ++h) {
      if (Group::kIsBytes) totals[h] *= load(weight_.scales + panel * kPanel + h * kLanes);
      totals[h] *= row.scale;
    }
  }

  const Weight& weight_;
  const int64_t groups_;
};

// Calls `body` with the Int16Panels for the weight's format.
template <class Body>
INLINE void with_int16_panels(const Weight& weight, const Body& body) {
  if (weight.storage == Storage::kInt8) return body(Int16Panels<Storage::kInt8>(weight));
  if (weight.storage == Storage::kFp4) return body(Int16Panels<Storage::kFp4>(weight));
  if (weight.storage == Storage::kAffine4) return body(Int16Panels<Storage::kAffine4>(weight));
  body(Int16Panels<Storage::kInt4>(weight));
}

}  // namespace daybreak::DAYBREAK_ISA
