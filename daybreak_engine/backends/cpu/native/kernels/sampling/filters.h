// Applies min-p, top-k and top-p to positions that have drawn a token from all their tokens.
//
// Each filter keeps the tokens above some score. If it keeps the token that was drawn, that is also the best
// of the kept ones. Otherwise the draw is repeated above that score, with the same noise. So top-p's
// threshold is never needed, only the probability above a token: about 1 + log(1 / top_p) draws find one that
// it keeps.
//
// Probabilities are added up as integer masses, so no result depends on the number of threads or ranks.
#pragma once

#include "kernels/sampling/top_k.h"

namespace daybreak::DAYBREAK_ISA {

// Converts scores to top-p's integer masses, in which the highest score has 2^30.
struct Masses {
  float peak, inverse_temperature;

  explicit Masses(const Position& position)
      : peak(position.winner.peak), inverse_temperature(kLog2E / position.scorer.params.temperature) {}

  INLINE IntVec operator()(Vec scores) const {
    const Vec weights = exp2_nonpositive((scores - peak) * inverse_temperature);
    return __builtin_convertvector(multiply_add(weights, splat(0x1p30f), splat(0.5f)), IntVec);
  }
  // Returns a score below which every mass is 0.
  float lowest_with_mass() const { return peak - 32 / inverse_temperature - std::fabs(peak) * 0x1p-22f; }
};

// Adds up masses in 32-bit lanes, as two halves. It has room for 2^15 vectors.
struct MassSum {
  IntVec low = {}, high = {};

  INLINE void add(IntVec masses) {
    low += masses & 0xffff;
    high += masses >> 16;
  }
  int64_t total() const {
    int64_t sum = 0;
    for (int lane = 0; lane < kLanes; ++lane) sum += low[lane] + (int64_t{high[lane]} << 16);
    return sum;
  }
};

// Replaces the winners that the filters remove. Every rank must make the same calls.
class Filters {
 public:
  Filters(const VocabShard& shard, int64_t chunks, Machine& machine)
      : shard_(shard), chunks_(chunks), machine_(machine) {}

  void apply(const Positions& positions) {
    for (Position* p : positions) p->floor = p->winner.peak - p->scorer.params.min_p_gap;
    apply_top_k(those(positions, [](const Position& p) { return p.uses(kUsesTopK); }), chunks_, shard_,
                machine_);
    for (Position* p : positions) p->draw_floor = p->floor;
    draw_again(those(positions, [](const Position& p) { return p.winner.score < p.floor; }));

    Positions unchecked = those(positions, [](const Position& p) { return p.uses(kUsesTopP); });
    while (!unchecked.empty()) {
      unchecked = outside_top_p(outside_top_p(unchecked, false), true);
      for (Position* p : unchecked) p->draw_floor = std::nextafter(p->winner.score, kInfinity);
      draw_again(unchecked);
    }
  }

 private:
  struct MassTotals {
    int64_t all = 0, above_winner = 0;
    void merge(const MassTotals& other) {
      all += other.all;
      above_winner += other.above_winner;
    }
  };

  template <class Predicate>
  static Positions those(const Positions& positions, const Predicate& predicate) {
    Positions chosen;
    for (Position* position : positions) {
      if (predicate(*position)) chosen.push_back(position);
    }
    return chosen;
  }

  void draw_again(const Positions& positions) {
    if (positions.empty()) return;
    Reduction<Winner> winners(positions.size(), machine_);
    for_chunk_ranges(machine_, positions.size(), chunks_,
                     [&](int64_t i, int64_t first, int64_t end, int thread) {
                       const Position& p = *positions[i];
                       p.for_chunks_above(p.draw_floor, first, end, [&](int64_t chunk, Chunk scores) {
                         p.draw.offer(scores, scores.peaks(), p.scorer.first_token(chunk), p.draw_floor,
                                      winners.at(thread, i));
                       });
                     });
    const Winner* winner = winners.finish(shard_);
    for (Position* position : positions) position->winner = *winner++;
  }

  // Returns the positions whose winner top-p removes. If not `exact`, this reads only the chunks that reach
  // the winner's score, and may return too many.
  Positions outside_top_p(const Positions& positions, bool exact) {
    if (positions.empty()) return {};
    Reduction<MassTotals> reduction(positions.size(), machine_);
    for_chunk_ranges(machine_, positions.size(), chunks_,
                     [&](int64_t i, int64_t first, int64_t end, int thread) {
                       reduction.at(thread, i).merge(weigh(*positions[i], first, end, exact));
                     });
    const MassTotals* totals = reduction.finish(shard_);
    return those(positions, [&](const Position& position) {
      const auto [all, above_winner] = *totals++;
      return above_winner >= std::max<int64_t>(all * position.scorer.params.top_p, 1);
    });
  }

  // Adds up the masses in the chunks [first, end). Of a chunk that is not read, only the peak counts.
  static MassTotals weigh(const Position& position, int64_t first, int64_t end, bool exact) {
    const Masses masses(position);
    const float floor = position.floor, winner = position.winner.score;
    const float lowest_read = exact ? std::max(floor, masses.lowest_with_mass()) : winner;
    MassSum all, above;
    position.for_chunks_above(lowest_read, first, end, [&](int64_t, Chunk scores) {
      for (int v = 0; v < kChunkVectors; ++v) {
        const Vec x = scores[v];
        const IntVec mass = x >= floor ? masses(x) : IntVec{};
        all.add(mass);
        above.add(x > winner ? mass : IntVec{});
      }
    });
    for (int64_t chunk = first; chunk < end; chunk += kLanes) {
      const Vec peaks = keep_first(end - chunk, load(position.chunk_peaks + chunk, end - chunk), -kInfinity);
      all.add((peaks >= floor) & (peaks < lowest_read) ? masses(peaks) : IntVec{});
    }
    return {all.total(), above.total()};
  }

  const VocabShard& shard_;
  const int64_t chunks_;
  Machine& machine_;
};

}  // namespace daybreak::DAYBREAK_ISA
