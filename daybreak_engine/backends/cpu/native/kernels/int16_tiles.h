// Tiles that take 16-bit activations whole, and not as two planes of bytes.
//
// On AVX2 the multiplies cost the same, but nothing saturates and a group is scaled once. A lane holds
// two of an output's weights: the same nibble or byte of its two 16-bit words.
#pragma once

#include "kernels/tiles.h"

namespace daybreak::DAYBREAK_ISA {

constexpr int kGroupPairs = kGroup / 2;

// A group of weights as it is stored. The codes' offset is taken away by where the sums start.
template <Storage kStorage>
struct PackedGroup {
  static constexpr bool kIsBytes = kStorage == Storage::kInt8;
  uint8_t bytes[kIsBytes ? kGroup * kPanel : group_bytes(kStorage)];

  INLINE IntVec pair(int index, int h) const {
    if (kIsBytes) {
      const Words words = read<Words>(bytes + (index / 4 * 2 + index % 2) * 64 + h * sizeof(Vec));
      return (IntVec)(index % 4 < 2 ? words & 255 : words >> 8);
    }
    const Words codes = read<Words>(bytes + index / 4 * 64 + h * sizeof(Vec)) >> index % 4 * 4 & 15;
    return (IntVec)(kStorage == Storage::kFp4 ? (Words)fp4_levels((IntVec)codes) & 255 : codes);
  }
  INLINE Vec scale(int h) const { return kIsBytes ? splat(1) : load_scales<kStorage>(bytes, h); }
  INLINE IntVec offset(int h) const {
    return kStorage == Storage::kAffine4 ? load_zeros(bytes, h) : IntVec{} + code_offset(kStorage);
  }
  INLINE IntVec start(const int32_t* word, int h) const {
    return kStorage == Storage::kAffine4 ? offset(h) * (*word >> 3) : IntVec{} + *word;
  }
};

// The same with a signed word for each code, which is worth making when several tiles will read it.
struct WordGroup {
  IntVec pairs[kGroupPairs][kPanelVectors];
  PanelRow scales;

  template <Storage kStorage>
  INLINE void unpack(const PackedGroup<kStorage>& from) {
    UNROLL for (int h = 0; h < kPanelVectors; ++h) {
      const Words offsets = (Words)(from.offset(h) | from.offset(h) << 16);
      UNROLL for (int i = 0; i < kGroupPairs; ++i) pairs[i][h] = (IntVec)((Words)from.pair(i, h) - offsets);
      scales[h] = from.scale(h);
    }
  }
  INLINE IntVec pair(int index, int h) const { return pairs[index][h]; }
  INLINE Vec scale(int h) const { return scales[h]; }
  INLINE IntVec start(const int32_t*, int) const { return IntVec{}; }
};

template <int R, class Group>
INLINE void add_word_group(const Group& weights, int64_t group, const int8_t* const* codes,
                           const int32_t* const* starts, PanelRow* totals) {
  IntVec sums[R][kPanelVectors];
  UNROLL for (int r = 0; r < R; ++r) {
    UNROLL for (int h = 0; h < kPanelVectors; ++h) sums[r][h] = weights.start(starts[r] + group, h);
  }
  UNROLL for (int i = 0; i < kGroupPairs; ++i) {
    IntVec pairs[kPanelVectors];
    UNROLL for (int h = 0; h < kPanelVectors; ++h) pairs[h] = weights.pair(i, h);
    UNROLL for (int r = 0; r < R; ++r) {
      const ActivationQuad words = load_quad(codes[r] + 4 * (group * kGroupPairs + i));
      UNROLL for (int h = 0; h < kPanelVectors; ++h) sums[r][h] = word_dot(sums[r][h], pairs[h], words);
    }
  }
  UNROLL for (int h = 0; h < kPanelVectors; ++h) {
    const Vec scales = weights.scale(h);
    UNROLL for (int r = 0; r < R; ++r) totals[r][h] =
        multiply_add(to_float(sums[r][h]), scales, totals[r][h]);
  }
}

// Adds the groups from `first` to `end` to the rows' totals in `out`. `weights` begins at the first.
// Several panels are taken whole, for one row. They lie `step` panels apart, as do their totals.
template <int R, int S, int kHalfLines, class Group>
NOINLINE void word_tile(const Group* weights, int64_t first, int64_t end, int64_t step,
                        const Plane* const* rows, Lookahead& lookahead, PanelRow* out) {
  Lookahead ahead = lookahead;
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
    for (int s = 0; s < S; ++s) add_word_group<R>(weights[s * step * end], group, codes, starts, totals[s]);
  }
  for (int s = 0; s < S; ++s) std::memcpy(out + s * step, totals[s], sizeof totals[s]);
  lookahead = ahead;
}

template <Storage kStorage>
class WordPanels {
 public:
  explicit WordPanels(const Weight& weight) : weight_(weight), groups_(weight.inputs / kGroup) {}

  void multiply(int64_t panel, const Plane* const* rows, int count, PanelRow* out) const {
    const Group* const packed = at(panel);
    std::memset(out, 0, count * sizeof(PanelRow));
    if (count <= kWordRows) {
      Lookahead ahead(packed->bytes, 2048, 1);
      with_height<kWordRows>(count, [&](auto height) {
        word_tile<height, 1, kHalfLines>(packed, 0, groups_, 0, rows, ahead, out);
      });
    } else {
      constexpr int kRun = 8;  // Groups that stay in the first-level cache, unpacked.
      WordGroup unpacked[kRun];
      Lookahead ahead(packed->bytes, weight_.panel_bytes, ceil_div(count, kWordRows));
      for (int64_t start = 0; start < groups_; start += kRun) {
        const int64_t end = std::min(groups_, start + kRun);
        for (int64_t group = start; group < end; ++group) unpacked[group - start].unpack(packed[group]);
        for_tiles<kWordRows>(count, [&](int first, auto height) {
          word_tile<height, 1, kHalfLines>(unpacked, start, end, 0, rows + first, ahead, out + first);
        });
      }
    }
    for (int r = 0; r < count; ++r) scale(panel, *rows[r], out[r]);
  }

  // One row, and S runs of panels at once.
  template <int S>
  void multiply_streams(int64_t first, int64_t panels, const Plane* row, PanelRow* out) const {
    Lookahead ahead(at(first)->bytes, 512, 1);
    std::memset(out, 0, panels * sizeof(PanelRow));
    for (int64_t i = 0; i < panels / S; ++i)
      word_tile<1, S, kHalfLines>(at(first + i), 0, groups_, panels / S, &row, ahead, out + i);
    for (int64_t i = 0; i < panels; ++i) scale(first + i, *row, out[i]);
  }

 private:
  using Group = PackedGroup<kStorage>;
  static constexpr int kHalfLines = sizeof(Group) / 32;

  const Group* at(int64_t panel) const {
    return reinterpret_cast<const Group*>(weight_.data) + panel * groups_;
  }

  INLINE void scale(int64_t panel, const Plane& row, PanelRow& totals) const {
    UNROLL for (int h = 0; h < kPanelVectors; ++h) {
      if (Group::kIsBytes) totals[h] *= load(weight_.scales + panel * kPanel + h * kLanes);
      totals[h] *= row.scale;
    }
  }

  const Weight& weight_;
  const int64_t groups_;
};

template <class Body>
INLINE void with_word_panels(const Weight& weight, const Body& body) {
  if (weight.storage == Storage::kInt8) return body(WordPanels<Storage::kInt8>(weight));
  if (weight.storage == Storage::kFp4) return body(WordPanels<Storage::kFp4>(weight));
  if (weight.storage == Storage::kAffine4) return body(WordPanels<Storage::kAffine4>(weight));
  body(WordPanels<Storage::kInt4>(weight));
}

}  // namespace daybreak::DAYBREAK_ISA
