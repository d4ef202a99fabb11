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

  // Writes the best entries in ascending order, and returns how many there are. `scores` may be null.
  int64_t finish(int32_t* entries, float* scores) {
    prune();
    std::sort(ranks_, ranks_ + size_, [](uint64_t a, uint64_t b) { return entry_of(a) < entry_of(b); });
    std::transform(ranks_, ranks_ + size_, entries, entry_of);
    if (scores) std::transform(ranks_, ranks_ + size_, scores, score_of);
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

  static int32_t entry_of(uint64_t rank) { return ~static_cast<uint32_t>(rank); }
  static float score_of(uint64_t rank) {
    const uint32_t bits = unordered(rank >> 32);
    return read<float>(&bits);
  }

  void push(uint64_t rank) {
    ranks_[size_++] = rank;
    if (size_ == 2 * wanted_) prune();
  }

  void prune() {
    if (size_ <= wanted_) return;
    std::nth_element(ranks_, ranks_ + wanted_ - 1, ranks_ + size_, std::greater<>());
    size_ = wanted_;
    threshold_ = score_of(ranks_[wanted_ - 1]);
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

// The rows are cut into blocks and the context into spans. Whoever scans a block's last span writes its
// lists.
class TopkSelector {
 public:
  struct Block {
    int32_t sequence, first_row, end_row, spans = 1;
    Shortlist* lists = nullptr;  // [rows, spans]. Null if its rows take all that they see.
    std::atomic<int32_t> scanned{0};
    std::atomic<bool> is_listed{false};
  };

  TopkSelector(const IndexerTopk& op, Machine& machine) : op_(op), pool_(kPageTokens / op.keys.entries) {
    const int64_t rows = op.queries.rows, threads = machine.pool.threads();
    // As many rows as keep their queries in the second-level cache.
    const int32_t most = std::clamp<int64_t>(32768 / (op.queries.heads * op.queries.width), 1, kSelectRows);
    blocks_ = machine.scratch<Block>(rows);
    for (int32_t sequence = 0; sequence < op.batch.sequences(); ++sequence) {
      for (int32_t row = op.batch.row_starts[sequence], end; row < op.batch.row_starts[sequence + 1];
           row = end) {
        const int32_t limit = std::min(op.batch.row_starts[sequence + 1], row + most);
        for (end = row + 1; end < limit && must_choose(end) == must_choose(row);) ++end;
        new (blocks_ + block_count_++) Block{sequence, row, end};
      }
    }
    share_out(machine);
    pairs_ = most * op.queries.heads;
    heads_ = {machine.scratch<const float*>(threads * pairs_), machine.scratch<float>(threads * pairs_),
              machine.scratch<float*>(threads * pairs_)};
    keys_ = machine.scratch<float>(threads * op.keys.width * kKeyTile);
  }

  int64_t block_count() const { return block_count_; }
  int64_t span_count() const { return span_count_; }
  const Block& block(int64_t number) const { return blocks_[number]; }

  void scan(int64_t number, int64_t span, int thread) {
    Block& block = blocks_[number];
    const int64_t own = thread * pairs_;
    if (block.lists) {
      offer(block, span, {heads_.queries + own, heads_.weights + own, heads_.scores + own},
            keys_ + thread * op_.keys.width * kKeyTile);
    }
    if (++block.scanned < block.spans) return;
    for (int64_t row = block.first_row; row < block.end_row; ++row) write_positions(block, row);
    block.is_listed = true;
  }

 private:
  int64_t visible(int64_t row) const { return (op_.batch.positions[row] + 1) / pool_; }
  static Shortlist& list(const Block& block, int64_t row, int64_t span) {
    return block.lists[(row - block.first_row) * block.spans + span];
  }
  bool must_choose(int64_t row) const { return op_.scores || visible(row) > op_.count; }

  // Each block gets spans in proportion to its work, so one long context among short ones keeps every thread
  // busy.
  void share_out(Machine& machine) {
    const auto work = [&](const Block& block) {
      return must_choose(block.first_row) ? (block.end_row - block.first_row) * visible(block.end_row - 1)
                                          : 0;
    };
    int64_t total = 1, count = 0;
    for (Block* block = blocks_; block < blocks_ + block_count_; ++block) total += work(*block);
    for (Block* block = blocks_; block < blocks_ + block_count_; ++block) {
      const int64_t most =
          ceil_div(visible(block->end_row - 1), std::max<int64_t>(kShortestSpan, 2 * op_.count));
      block->spans =
          std::max<int64_t>(1, std::min(most, ceil_div(8 * machine.pool.threads() * work(*block), total)));
      span_count_ += block->spans;
      if (must_choose(block->first_row)) count += (block->end_row - block->first_row) * block->spans;
    }
    Shortlist* lists = machine.scratch<Shortlist>(count);
    uint64_t* const memory = machine.scratch<uint64_t>(count * 2 * op_.count);
    for (int64_t i = 0; i < count; ++i) new (lists + i) Shortlist(memory + i * 2 * op_.count, op_.count);
    for (Block* block = blocks_; block < blocks_ + block_count_; ++block) {
      if (must_choose(block->first_row))
        block->lists = std::exchange(lists, lists + (block->end_row - block->first_row) * block->spans);
    }
  }

  // Offers one span of the context to a block of rows.
  void offer(const Block& block, int64_t span, const IndexHeads& heads, float* keys) const {
    const int64_t longest = visible(block.end_row - 1), rows = block.end_row - block.first_row;
    const int64_t length =
        std::max<int64_t>(kShortestSpan, ceil_div(longest, block.spans * kKeyTile) * kKeyTile);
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
        list(block, row, span).offer(scores[row - block.first_row], start, count);
      }
    }
  }

  // The tokens of the chosen entries, then those of the open pool, then -1.
  void write_positions(const Block& block, int64_t row) const {
    int32_t* const out = op_.out[row];
    int64_t size = 0, next = 0;
    if (block.lists) {
      for (int64_t span = 1; span < block.spans; ++span) list(block, row, 0).merge(list(block, row, span));
      float* const scores = op_.scores ? op_.scores + row * op_.count : nullptr;
      if (scores) std::fill_n(scores, op_.count, -kInfinity);
      size = list(block, row, 0).finish(out, scores) * pool_;
      for (int64_t i = size - 1; i >= 0 && pool_ > 1; --i) out[i] = out[i / pool_] * pool_ + i % pool_;
      next = visible(row) * pool_;
    }
    while (next <= op_.batch.positions[row]) out[size++] = next++;
    std::fill(out + size, out + op_.out.width, -1);
  }

  const IndexerTopk& op_;
  const int32_t pool_;
  Block* blocks_;
  int64_t block_count_ = 0, span_count_ = 0;
  // Each thread has `pairs_` heads and a tile of keys.
  int64_t pairs_;
  IndexHeads heads_;
  float* keys_;
};

inline void run(const IndexerTopk& op, Machine& machine) {
  TopkSelector selector(op, machine);
  auto* const scans = machine.scratch<std::pair<int32_t, int32_t>>(selector.span_count());
  for (int32_t block = 0, count = 0; block < selector.block_count(); ++block) {
    for (int32_t span = 0; span < selector.block(block).spans; ++span) scans[count++] = {block, span};
  }
  machine.pool.run(selector.span_count(), [&](int64_t task, int thread) {
    selector.scan(scans[task].first, scans[task].second, thread);
  });
}

}  // namespace daybreak::DAYBREAK_ISA
