// Sparse attention's indexer: scoring and top-k in one tiled pass over the index keys.
//
// A tile's scores are compared with each query's running threshold and then dropped, so no
// queries-by-context matrix exists. Candidates are totally ordered, by score and then by the lower
// position, so the result does not depend on how the context is cut among threads.
#pragma once

#include <functional>

#include "kernels/common.h"

namespace daybreak::DAYBREAK_ISA {

constexpr int kKeyTile = 64;
constexpr int kSelectRows = 96;  // The most that share a tile of keys.
constexpr int kShortestSpan = 16 * kKeyTile;

// One query's best entries so far. Entries must be offered in ascending order.
class Shortlist {
 public:
  // `memory` has room for twice `wanted`.
  Shortlist(uint64_t* memory, int64_t wanted) : ranks_(memory), wanted_(wanted) {}

  INLINE void offer(const float* scores, int64_t first_entry, int64_t count) {
    if (count == kKeyTile) {
      Vec peaks = load(scores);
      UNROLL for (int i = kLanes; i < kKeyTile; i += kLanes) peaks = max(peaks, load(scores + i));
      if (max_lanes(peaks) <= threshold_) return;
    }
    for (int64_t i = 0; i < count; ++i) {
      if (!(scores[i] <= threshold_)) push(rank_of(scores[i], first_entry + i));
    }
  }

  void merge(const Shortlist& other) {
    for (int64_t i = 0; i < other.size_; ++i) push(other.ranks_[i]);
  }

  // Writes the best entries in ascending order, and returns how many there are.
  int64_t finish(int32_t* entries) {
    prune();
    for (int64_t i = 0; i < size_; ++i) entries[i] = ~static_cast<uint32_t>(ranks_[i]);
    std::sort(entries, entries + size_);
    return size_;
  }

 private:
  // Maps float bits to unsigned integers of the same order, and back.
  static uint32_t ordered(uint32_t bits) { return bits >> 31 ? ~bits : bits | 1u << 31; }
  static uint32_t unordered(uint32_t bits) { return bits >> 31 ? bits ^ 1u << 31 : ~bits; }

  static uint64_t rank_of(float score, uint32_t entry) {
    score += 0.0f;  // Makes the two zeros one.
    return uint64_t{ordered(read<uint32_t>(&score))} << 32 | ~entry;
  }

  void push(uint64_t rank) {
    ranks_[size_++] = rank;
    if (size_ == 2 * wanted_) prune();
  }

  void prune() {
    if (size_ <= wanted_) return;
    std::nth_element(ranks_, ranks_ + wanted_ - 1, ranks_ + size_, std::greater<>());
    size_ = wanted_;
    const uint32_t bits = unordered(ranks_[wanted_ - 1] >> 32);
    threshold_ = read<float>(&bits);
  }

  uint64_t* ranks_;
  int64_t wanted_, size_ = 0;
  float threshold_ = __builtin_nanf("");  // Turns nothing away.
};

// One head of one query, and the row of scores that it adds to.
struct IndexHeads {
  const float** queries;
  float* weights;
  float** scores;
};

// scores += weight * relu(query . key), head by head. `keys` is [width][kKeyTile].
template <int R>
void index_tile(const IndexHeads& heads, int first, const float* keys, int64_t width) {
  constexpr int C = tile_columns(R);
  for (int key = 0; key < kKeyTile; key += C * kLanes) {
    Vec sums[R][C] = {};
    accumulate(sums, heads.queries + first, 0, keys + key, kKeyTile, width);
    UNROLL for (int r = 0; r < R; ++r) {
      const Vec weight = splat(heads.weights[first + r]);
      float* const to = heads.scores[first + r] + key;
      UNROLL for (int c = 0; c < C; ++c) {
        store(to + c * kLanes, multiply_add(max(sums[r][c], Vec{}), weight, load(to + c * kLanes)));
      }
    }
  }
}

template <class T>
void widen_keys(const Pages& keys, const int32_t* pages, int64_t count, float* to) {
  const int64_t entries = keys.entries, width = keys.width;
  for (int64_t first = 0; first < count; first += entries) {
    const T* const page = keys.head<T>(*pages++, 0);
    for (int64_t i = 0; i < width; ++i) widen(page + i * entries, to + i * kKeyTile + first, entries);
  }
}

class Selection {
 public:
  Selection(const Select& op, Machine& machine)
      : op_(op), machine_(machine), pool_(kPageTokens / op.keys.entries) {
    const int64_t rows = op.queries.rows, threads = machine.pool.threads();
    // As many rows as keep their queries in the second-level cache.
    block_rows_ = std::clamp<int64_t>(32768 / (op.queries.heads * op.queries.width), 1, kSelectRows);
    blocks_ = machine.scratch<Block>(rows);
    for (int32_t sequence = 0; sequence < op.batch.sequences(); ++sequence) {
      int32_t row = op.batch.row_starts[sequence];
      const int32_t end = op.batch.row_starts[sequence + 1];
      while (row < end && !must_choose(row)) ++row;
      for (; row < end; row += block_rows_)
        blocks_[block_count_++] = {sequence, row, std::min(end, row + block_rows_)};
    }
    if (!block_count_) return;
    int64_t choosers = 0, longest = 0;
    first_list_ = machine.scratch<int64_t>(rows);
    for (int64_t row = 0; row < rows; ++row) {
      first_list_[row] = choosers;
      choosers += must_choose(row);
      longest = std::max(longest, visible(row));
    }
    spans_ = std::min(ceil_div(8 * threads, block_count_),
                      ceil_div(longest, std::max<int64_t>(kShortestSpan, 2 * op.count)));
    lists_ = machine.scratch<Shortlist>(choosers * spans_);
    uint64_t* const memory = machine.scratch<uint64_t>(choosers * spans_ * 2 * op.count);
    for (int64_t i = 0; i < choosers * spans_; ++i)
      new (lists_ + i) Shortlist(memory + i * 2 * op.count, op.count);
  }

  void run() {
    const int64_t threads = machine_.pool.threads(), pairs = block_rows_ * op_.queries.heads,
                  tile = op_.keys.width * kKeyTile;
    const IndexHeads heads{machine_.scratch<const float*>(threads * pairs),
                           machine_.scratch<float>(threads * pairs),
                           machine_.scratch<float*>(threads * pairs)};
    float* const keys = machine_.scratch<float>(threads * tile);
    machine_.pool.run(block_count_ * spans_, [&](int64_t task, int thread) {
      const int64_t own = thread * pairs;
      scan(blocks_[task / spans_], task % spans_,
           {heads.queries + own, heads.weights + own, heads.scores + own}, keys + thread * tile);
    });
    for_rows(machine_, op_.out.rows, 16 * op_.out.width, [&](int64_t row, int) { write_positions(row); });
  }

 private:
  struct Block {
    int32_t sequence, first_row, end_row;
  };

  int64_t visible(int64_t row) const { return (op_.batch.positions[row] + 1) / pool_; }
  Shortlist& list(int64_t row, int64_t span) const { return lists_[first_list_[row] * spans_ + span]; }
  bool must_choose(int64_t row) const { return visible(row) > op_.count; }

  // Offers one span of the context to a block of rows.
  void scan(const Block& block, int64_t span, const IndexHeads& heads, float* keys) const {
    const int64_t longest = visible(block.end_row - 1), rows = block.end_row - block.first_row;
    const int64_t length = std::max<int64_t>(kShortestSpan, ceil_div(longest, spans_ * kKeyTile) * kKeyTile);
    alignas(64) float scores[kSelectRows][kKeyTile];
    int64_t ends[kSelectRows];
    int pairs = 0;
    for (int64_t r = 0; r < rows; ++r) {
      ends[r] = visible(block.first_row + r);
      for (int64_t head = 0; head < op_.queries.heads; ++head, ++pairs) {
        heads.queries[pairs] = op_.queries.at(block.first_row + r, head);
        heads.weights[pairs] = op_.head_weights[block.first_row + r][head];
        heads.scores[pairs] = scores[r];
      }
    }
    for (int64_t start = span * length; start < std::min(longest, (span + 1) * length); start += kKeyTile) {
      with_float_type(op_.keys.storage, [&](auto type) {
        const int32_t* const pages = op_.batch.page_table[block.sequence] + start / op_.keys.entries;
        widen_keys<decltype(type)>(op_.keys, pages, std::min<int64_t>(kKeyTile, longest - start), keys);
      });
      std::memset(scores, 0, rows * sizeof scores[0]);
      for_tiles<kFloatRows>(
          pairs, [&](int first, auto height) { index_tile<height>(heads, first, keys, op_.keys.width); });
      for (int64_t row = block.first_row; row < block.end_row; ++row) {
        const int64_t count = std::min<int64_t>(kKeyTile, ends[row - block.first_row] - start);
        list(row, span).offer(scores[row - block.first_row], start, count);
      }
    }
  }

  // The tokens of the chosen entries, then those of the open pool, then -1.
  void write_positions(int64_t row) const {
    int32_t* const out = op_.out[row];
    int64_t size = 0, next = 0;
    if (must_choose(row)) {
      for (int64_t span = 1; span < spans_; ++span) list(row, 0).merge(list(row, span));
      size = list(row, 0).finish(out) * pool_;
      for (int64_t i = size - 1; i >= 0 && pool_ > 1; --i) out[i] = out[i / pool_] * pool_ + i % pool_;
      next = visible(row) * pool_;
    }
    while (next <= op_.batch.positions[row]) out[size++] = next++;
    std::fill(out + size, out + op_.out.width, -1);
  }

  const Select& op_;
  Machine& machine_;
  const int32_t pool_;
  int32_t block_rows_;
  Block* blocks_;
  int64_t block_count_ = 0, spans_ = 1;
  int64_t* first_list_ = nullptr;  // For each row, how many before it must choose.
  Shortlist* lists_ = nullptr;     // [rows that must choose, spans]
};

inline void run(const Select& op, Machine& machine) { Selection(op, machine).run(); }

}  // namespace daybreak::DAYBREAK_ISA
