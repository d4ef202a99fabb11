// Implements the two operators of linear attention: the short causal convolution, and the gated delta rule.
//
// The delta rule uses its recurrent form, one token at a time, even in prefill, and the convolution adds its
// taps in a fixed order. So the outputs and the recurrent state do not depend on how a prompt is chunked.
#pragma once

#include "kernels/functions.h"

namespace daybreak::DAYBREAK_ISA {

// Convolves the rows in parallel, and then saves each sequence's latest inputs in its state slot.
inline void run(const CausalConv1d& op, Machine& machine) {
  const Batch& batch = op.batch;
  const int64_t width = op.x.width, past = op.conv_weight.rows - 1;
  // Returns a sequence's input row. Rows before its first in this step come from `conv_state`.
  const auto input = [&](int64_t sequence, int64_t row) -> const float* {
    const int64_t first = batch.row_starts[sequence];
    return row >= first ? op.x[row] : op.conv_state[batch.slots[sequence]] + (past + row - first) * width;
  };
  for_rows(machine, op.x.rows, width * op.conv_weight.rows, [&](int64_t row, int) {
    const int64_t sequence = batch.sequence_of(row);
    float* const out = op.out[row];
    for (int64_t tap = 0; tap <= past; ++tap) {
      const float *const x = input(sequence, row - past + tap), *const weights = op.conv_weight[tap];
      for (int64_t i = 0; i < width; i += kLanes) {
        const Vec sum = multiply_add(load(x + i), load(weights + i), tap ? load(out + i) : Vec{});
        store(out + i, tap == past ? activate(Activation::kSilu, sum) : sum);
      }
    }
  });
  for_rows(machine, batch.sequences(), width, [&](int64_t sequence, int) {
    for (int64_t i = 0; i < past; ++i) {
      std::copy_n(input(sequence, batch.row_starts[sequence + 1] - past + i), width,
                  op.conv_state[batch.slots[sequence]] + i * width);
    }
  });
}

// Value columns in a strip. The columns of a head's [key][value] state are independent, so each task takes
// one strip through all of a sequence's tokens, while the strip stays in the L1 cache.
constexpr int kStrip = 32;

// Writes one token's inputs for one head to `to`, as [3][size]: the L2-normalized query divided by
// sqrt(size), the L2-normalized key, and each key channel's decay factor.
inline void prepare_token(const DeltaRule& op, int64_t row, int64_t head, float* to) {
  const int64_t size = op.keys.width, key_head = head / (op.values.heads / op.keys.heads);
  const float *const query = op.queries.at(row, key_head), *const key = op.keys.at(row, key_head);
  const float query_factor = 1 / std::sqrt((sum_of_squares(query, size) + 1e-6f) * size);
  const float key_factor = 1 / std::sqrt(sum_of_squares(key, size) + 1e-6f), rate = std::exp(op.a_log[head]);
  const int64_t decays = op.decay_logits.width;
  const float *const logits = op.decay_logits.at(row, head), *const bias = op.dt_bias + head * decays;
  Vec decay = {};
  for (int64_t i = 0; i < size; i += kLanes) {
    if (i < decays) {
      const Vec z = decays == 1 ? splat(*logits + *bias) : load(logits + i) + load(bias + i);
      decay = exp(op.decay_bound ? *op.decay_bound * sigmoid(rate * z) : -rate * softplus(z));
    }
    store(to + i, load(query + i) * query_factor);
    store(to + size + i, load(key + i) * key_factor);
    store(to + 2 * size + i, decay);
  }
}

// Applies one token, from `prepare_token`, to a [size][kStrip] strip S of the state, and writes kStrip
// outputs:
//   S = diag(decay) S;  S += key (beta * (value - key^T S));  out = query^T S
INLINE void advance_strip(float* strip, int64_t size, const float* token, const float* value, float beta,
                          float* out) {
  constexpr int C = kStrip / kLanes;
  const float *const query = token, *const key = token + size, *const decay = token + 2 * size;
  Vec recalled[2][C] = {}, change[C], results[C] = {};
  for (int64_t i = 0; i < size; i += 2) {
    UNROLL for (int r = 0; r < 2; ++r) {
      const Vec factor = splat(key[i + r] * decay[i + r]);
      UNROLL for (int c = 0; c < C; ++c) {
        recalled[r][c] = multiply_add(factor, load(strip + (i + r) * kStrip + c * kLanes), recalled[r][c]);
      }
    }
  }
  UNROLL for (int c = 0; c < C; ++c) change[c] =
      (load(value + c * kLanes) - (recalled[0][c] + recalled[1][c])) * beta;
  for (int64_t i = 0; i < size; ++i) {
    const Vec q = splat(query[i]), k = splat(key[i]), kept = splat(decay[i]);
    UNROLL for (int c = 0; c < C; ++c) {
      float* const cell = strip + i * kStrip + c * kLanes;
      const Vec updated = multiply_add(k, change[c], load(cell) * kept);
      store(cell, updated);
      results[c] = multiply_add(q, updated, results[c]);
    }
  }
  UNROLL for (int c = 0; c < C; ++c) store(out + c * kLanes, results[c]);
}

// Prepares all the tokens in parallel, and then runs one task for each strip of each head of each sequence.
inline void run(const DeltaRule& op, Machine& machine) {
  const Batch& batch = op.batch;
  const int64_t rows = op.keys.rows, heads = op.values.heads, size = op.keys.width, strips = size / kStrip;
  float* const tokens = machine.scratch<float>(heads * rows * 3 * size);  // [heads][rows][3][size]
  for_rows(machine, rows, 4 * heads * size, [&](int64_t row, int) {
    for (int64_t head = 0; head < heads; ++head)
      prepare_token(op, row, head, tokens + (head * rows + row) * 3 * size);
  });

  float* const scratch = machine.scratch<float>(machine.pool.threads() * size * kStrip);
  machine.pool.run(batch.sequences() * heads * strips, [&](int64_t task, int thread) {
    const int64_t sequence = task / strips / heads, head = task / strips % heads,
                  column = task % strips * kStrip;
    float* const state = op.state[batch.slots[sequence]] + head * size * size + column;
    float* const strip = scratch + thread * size * kStrip;
    for (int64_t i = 0; i < size; ++i) widen(state + i * size, strip + i * kStrip, kStrip);
    for (int64_t row = batch.row_starts[sequence]; row < batch.row_starts[sequence + 1]; ++row) {
      advance_strip(strip, size, tokens + (head * rows + row) * 3 * size, op.values.at(row, head) + column,
                    sigmoid(splat(op.beta_logits[row][head]))[0], op.out[row] + head * size + column);
    }
    for (int64_t i = 0; i < size; ++i) widen(strip + i * kStrip, state + i * size, kStrip);
  });
}

}  // namespace daybreak::DAYBREAK_ISA
