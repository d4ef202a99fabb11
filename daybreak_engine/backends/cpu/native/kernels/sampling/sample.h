// Implements `sample`, and `lm_head_sample`, which samples from the LM head's results while they are in
// cache.
//
// One pass over the logits draws a token from all that are allowed, and filters.h then replaces it if need
// be. Each position pays only for its own options. Ranks skip the collectives that no position needs, and
// agree on which those are, because they decide from merged results.
#pragma once

#include "kernels/panel.h"
#include "kernels/sampling/filters.h"
#include "kernels/sampling/logprobs.h"

namespace daybreak::DAYBREAK_ISA {

// Samples a batch's tokens. The caller passes each chunk of each position to `scan`, and then calls `finish`.
class BatchSampler {
 public:
  BatchSampler(const Sample& op, Machine& machine)
      : chunks(ceil_div(op.logits.width, kChunk)),
        op_(op),
        machine_(machine),
        winners_(op.logits.rows, machine) {
    float* const peaks = machine.scratch<float>(op.logits.rows * chunks);
    positions.reserve(op.logits.rows);
    for (int64_t i = 0; i < op.logits.rows; ++i) {
      const Scorer scorer(op, i);
      float* const chunk_peaks = scorer.params.options & kUsesFilters ? peaks + i * chunks : nullptr;
      positions.push_back({scorer, GumbelDraw(scorer.params, scorer.position), chunk_peaks});
    }
  }

  INLINE void scan(int64_t index, int64_t chunk, Chunk logits, int thread) {
    const Position& position = positions[index];
    Winner& winner = winners_.at(thread, index);
    ChunkBuffer buffer;
    Chunk scores = logits;
    Vec peaks = logits.peaks();
    if (position.scorer.changes_logits() && max_lanes(peaks) < kInfinity) {
      scores = position.scorer.scores(chunk, logits, buffer);
      peaks = scores.peaks();
    }
    if (position.chunk_peaks) position.chunk_peaks[chunk] = max_lanes(peaks);
    position.draw.offer(scores, peaks, position.scorer.first_token(chunk), -kInfinity, winner);
  }

  // Applies the filters, which read the stored logits, and writes the tokens.
  void finish() {
    const Winner* winner = winners_.finish(op_.shard);
    Positions filtered;
    for (Position& position : positions) {
      position.winner = *winner++;
      if (position.chunk_peaks && position.winner.is_valid()) filtered.push_back(&position);
    }
    Filters(op_.shard, chunks, machine_).apply(filtered);
    accept_tokens();
  }

  const int64_t chunks;
  std::vector<Position> positions;

 private:
  // Writes each token that follows no rejected draft token, and counts it for the penalties.
  void accept_tokens() {
    for (int64_t i = 0; i < op_.logits.rows; ++i) {
      const Position& position = positions[i];
      const bool is_reached =
          !position.scorer.num_drafts ||
          (op_.out[i - 1] != kNoToken && op_.out[i - 1] == op_.batch.draft_token_ids[i - 1]);
      op_.out[i] = is_reached && position.winner.is_valid() ? position.winner.token : kNoToken;
      const int64_t column = op_.out[i] - op_.shard.first_token;
      if (position.uses(kUsesPenalties) && column >= 0 && column < op_.logits.width)
        op_.state.token_counts[op_.batch.rows[i]][column] += kOneOutput;
    }
  }

  const Sample& op_;
  Machine& machine_;
  Reduction<Winner> winners_;
};

inline void run(const Sample& op, Machine& machine) {
  BatchSampler sampler(op, machine);
  for_chunk_ranges(machine, op.logits.rows, sampler.chunks,
                   [&](int64_t i, int64_t first, int64_t end, int thread) {
                     ChunkBuffer buffer;
                     for (int64_t chunk = first; chunk < end; ++chunk)
                       sampler.scan(i, chunk, sampler.positions[i].scorer.logits(chunk, buffer), thread);
                   });
  sampler.finish();
}

// Each task multiplies a block of rows by one chunk's panels, and scans the results. A position's logits are
// stored only if a filter or its logprobs will read them again.
inline void run(const LmHeadSample& op, Machine& machine) {
  constexpr int kChunkPanels = kChunk / kPanel;
  static_assert(kLogitPadding % kChunk == 0 && kChunkPanels <= kMaxTaskPanels);
  const Floats& stored = op.sample.logits;
  if (!stored.rows) return;
  const Inputs inputs = prepare_inputs(op.hidden, op.weight, machine, op.quantized);
  BatchSampler sampler(op.sample, machine);
  const int64_t blocks = ceil_div(stored.rows, kRowBlock), block_rows = ceil_div(stored.rows, blocks);
  PanelRow* const buffers = machine.scratch<PanelRow>(machine.pool.threads() * kChunkPanels * block_rows);

  machine.pool.run(sampler.chunks * blocks, [&](int64_t task, int thread) {
    const int64_t chunk = task / blocks, block = task % blocks, first = stored.rows * block / blocks;
    const int count = stored.rows * (block + 1) / blocks - first;
    const int64_t width = std::min<int64_t>(kChunk, stored.width - chunk * kChunk);
    PanelRow* const results = buffers + thread * kChunkPanels * block_rows;
    const RowBlock rows(op.weight, 0, inputs, count, [&](int i) { return first + i; });
    rows.multiply(chunk * kChunkPanels, ceil_div(width, kPanel), results);

    for (int i = 0; i < count; ++i) {
      Chunk logits{reinterpret_cast<const float*>(results + i), count * kPanel};
      ChunkBuffer buffer;
      if (width < kChunk || op.scale != 1) {
        for (int v = 0; v < kChunkVectors; ++v)
          store(buffer.values + v * kLanes, keep_first(width - v * kLanes, logits[v] * op.scale, -kInfinity));
        logits = {buffer.values};
      }
      if (sampler.positions[first + i].uses(kUsesFilters | kUsesLogprobs)) {
        float* const to = stored[first + i] + chunk * kChunk;
        // Prefetch for a later row. Rows lie too far apart for the hardware prefetcher.
        UNROLL for (int j = 0; j < kChunk; j += kPanel) __builtin_prefetch(to + 2 * stored.stride + j, 1, 2);
        UNROLL for (int v = 0; v < kChunkVectors; ++v) store(to + v * kLanes, logits[v]);
      }
      sampler.scan(first + i, chunk, logits, thread);
    }
  });
  sampler.finish();

  int64_t* const wanted = machine.scratch<int64_t>(stored.rows);
  int64_t count = 0;
  for (int64_t i = 0; i < stored.rows; ++i) {
    if (sampler.positions[i].uses(kUsesLogprobs)) wanted[count++] = i;
  }
  const Logprobs logprobs{stored, op.sample.out, op.sample.shard, op.logprobs};
  compute_logprobs(logprobs, count, [&](int64_t i) { return wanted[i]; }, machine);
}

}  // namespace daybreak::DAYBREAK_ISA
