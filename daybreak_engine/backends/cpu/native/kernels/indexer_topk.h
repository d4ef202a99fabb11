// Implements sparse attention's indexer: scoring and top-k in one tiled pass over the cached indexer keys.
//
// The rows are split into blocks, each block's context is split into spans, and one parallel task scans one
// span for one block. Each tile of scores is compared with the row's running top-k threshold and then
// discarded, so the [rows, context] score matrix never exists. Candidates are totally ordered, by higher
// score and then by lower position, so the result does not depend on how the context is split.
//
// An entry is the index of a cached key in its sequence. It stands for one token, or for one pool of tokens.
#pragma once

#include <functional>

#include "kernels/common.h"

namespace daybreak::DAYBREAK_ISA {

constexpr int kKeyTile = 64;       // Keys that are scored together.
constexpr int kMaxBlockRows = 96;  // Maximum rows in a block, which share each tile of keys.
constexpr int kMinSpan = 16 * kKeyTile;

// Collects one row's `wanted` highest-scoring entries, which must be added in ascending order. Each candidate
// is stored as a 64-bit rank, which compares by score and then prefers the lower entry.
class TopkCandidates {
 public:
  // `memory` must have room for 2 * wanted ranks.
  TopkCandidates(uint64_t* memory, int64_t wanted) : ranks_(memory), wanted_(wanted) {}

  // Adds the `count` consecutive entries from `first_entry` on, except those that cannot reach the top k.
  INLINE void add(const float* scores, int64_t first_entry, int64_t count) {
    if (count == kKeyTile) {
      Vec peaks = load(scores);
      UNROLL for (int i = kLanes; i < kKeyTile; i += kLanes) peaks = max(peaks, load(scores + i));
      if (max_lanes(peaks) <= threshold_) return;
    }
    for (int64_t i = 0; i < count; ++i) {
      if (!(scores[i] <= threshold_)) push(rank_of(scores[i], first_entry + i));
    }
  }

  void merge(const TopkCandidates& other) {
    for (int64_t i = 0; i < other.size_; ++i) push(other.ranks_[i]);
  }

  // Writes the top entries in ascending order, and their scores unless `scores` is null. Returns their
  // number.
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
    score += 0.0f;  // Turns -0 into +0, so that the two tie.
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

  // Keeps only the top `wanted_` candidates, and raises the threshold to the lowest of their scores.
  void prune() {
    if (size_ <= wanted_) return;
    std::nth_element(ranks_, ranks_ + wanted_ - 1, ranks_ + size_, std::greater<>());
    size_ = wanted_;
    threshold_ = score_of(ranks_[wanted_ - 1]);
  }

  uint64_t* ranks_;
  int64_t wanted_, size_ = 0;
  float threshold_ = __builtin_nanf("");  // NaN rejects nothing, since comparisons with it fail.
};

// Holds parallel arrays with an element for each (row, head) pair of a block: the query, the head's weight,
// and the row's scores, to which the head adds.
struct IndexHeads {
  const float** queries;
  float* weights;
  float** scores;
};

// Computes scores += weight * relu(query . key) for R (row, head) pairs from `first` on, in order. `keys` is
// [width][kKeyTile].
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

// Gathers `count` keys from the start of `pages` into a float tile of shape [width][kKeyTile].
template <class T>
void widen_keys(const Pages& keys, const int32_t* pages, int64_t count, float* to) {
  const int64_t entries = keys.entries, width = keys.width;
  for (int64_t first = 0; first < count; first += entries) {
    const T* const page = keys.head<T>(*pages++, 0);
    for (int64_t i = 0; i < width; ++i) widen(page + i * entries, to + i * kKeyTile + first, entries);
  }
}

// Splits an IndexerTopk into blocks of rows and spans of context, and runs the scan of each span. Scans may
// run on any threads, in any order.
class TopkSelector {
 public:
  // Describes consecutive rows of one sequence, and tracks the progress of their scans.
  struct Block {
    int32_t sequence, first_row, end_row, spans = 1;
    TopkCandidates* lists = nullptr;  // [rows, spans]. Null if the rows select every visible key.
    std::atomic<int32_t> scanned{0};
    std::atomic<bool> is_done{false};  // Set once the rows' results are written.
  };

  TopkSelector(const IndexerTopk& op, Machine& machine) : op_(op), pool_(kPageTokens / op.keys.entries) {
    const int64_t rows = op.queries.rows, threads = machine.pool.threads();
    // A block has as many rows as keep their queries in the L2 cache.
    const int32_t max_rows =
        std::clamp<int64_t>(32768 / (op.queries.heads * op.queries.width), 1, kMaxBlockRows);
    blocks_ = machine.scratch<Block>(rows);
    for (int32_t sequence = 0; sequence < op.batch.sequences(); ++sequence) {
      for (int32_t row = op.batch.row_starts[sequence], end; row < op.batch.row_starts[sequence + 1];
           row = end) {
        const int32_t limit = std::min(op.batch.row_starts[sequence + 1], row + max_rows);
        for (end = row + 1; end < limit && needs_scoring(end) == needs_scoring(row);) ++end;
        new (blocks_ + block_count_++) Block{sequence, row, end};
      }
    }
    assign_spans(machine);
    pairs_ = max_rows * op.queries.heads;
    heads_ = {machine.scratch<const float*>(threads * pairs_), machine.scratch<float>(threads * pairs_),
              machine.scratch<float*>(threads * pairs_)};
    keys_ = machine.scratch<float>(threads * op.keys.width * kKeyTile);
  }

  int64_t block_count() const { return block_count_; }
  int64_t span_count() const { return span_count_; }
  const Block& block(int64_t number) const { return blocks_[number]; }

  // Scans one span of block `number`. The thread that finishes a block's last scan also writes its results.
  void scan(int64_t number, int64_t span, int thread) {
    Block& block = blocks_[number];
    const int64_t own = thread * pairs_;
    if (block.lists) {
      score_span(block, span, {heads_.queries + own, heads_.weights + own, heads_.scores + own},
                 keys_ + thread * op_.keys.width * kKeyTile);
    }
    if (++block.scanned < block.spans) return;
    for (int64_t row = block.first_row; row < block.end_row; ++row) write_positions(block, row);
    block.is_done = true;
  }

 private:
  // Returns the number of complete entries that the row may attend to.
  int64_t visible(int64_t row) const { return (op_.batch.positions[row] + 1) / pool_; }
  static TopkCandidates& list(const Block& block, int64_t row, int64_t span) {
    return block.lists[(row - block.first_row) * block.spans + span];
  }
  // Returns whether the row's keys must be scored, because it cannot select them all or the caller wants
  // scores.
  bool needs_scoring(int64_t row) const { return op_.scores || visible(row) > op_.count; }

  // Decides each block's number of spans, and allocates its candidate lists. Spans are in proportion to the
  // block's work, so that one long context among short ones still keeps every thread busy.
  void assign_spans(Machine& machine) {
    const auto work = [&](const Block& block) {
      return needs_scoring(block.first_row) ? (block.end_row - block.first_row) * visible(block.end_row - 1)
                                            : 0;
    };
    int64_t total = 1, count = 0;
    for (Block* block = blocks_; block < blocks_ + block_count_; ++block) total += work(*block);
    for (Block* block = blocks_; block < blocks_ + block_count_; ++block) {
      const int64_t max_spans =
          ceil_div(visible(block->end_row - 1), std::max<int64_t>(kMinSpan, 2 * op_.count));
      block->spans = std::max<int64_t>(
          1, std::min(max_spans, ceil_div(8 * machine.pool.threads() * work(*block), total)));
      span_count_ += block->spans;
      if (needs_scoring(block->first_row)) count += (block->end_row - block->first_row) * block->spans;
    }
    TopkCandidates* lists = machine.scratch<TopkCandidates>(count);
    uint64_t* const memory = machine.scratch<uint64_t>(count * 2 * op_.count);
    for (int64_t i = 0; i < count; ++i) new (lists + i) TopkCandidates(memory + i * 2 * op_.count, op_.count);
    for (Block* block = blocks_; block < blocks_ + block_count_; ++block) {
      if (needs_scoring(block->first_row))
        block->lists = std::exchange(lists, lists + (block->end_row - block->first_row) * block->spans);
    }
  }

  // Scores one span of the context for a block's rows, and adds the keys to each row's list for that span.
  void score_span(const Block& block, int64_t span, const IndexHeads& heads, float* keys) const {
    const int64_t longest = visible(block.end_row - 1), rows = block.end_row - block.first_row;
    const int64_t length = std::max<int64_t>(kMinSpan, ceil_div(longest, block.spans * kKeyTile) * kKeyTile);
    alignas(64) float scores[kMaxBlockRows][kKeyTile];
    int64_t ends[kMaxBlockRows];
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
        list(block, row, span).add(scores[row - block.first_row], start, count);
      }
    }
  }

  // Merges a row's lists and writes its result: the positions of the chosen entries' tokens, then those of
  // the unfinished pool, then -1 as padding.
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
  // Scratch memory. Each thread has `pairs_` elements of each array in `heads_`, and one tile of `keys_`.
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
