// Implements the operators that write a step's rows to the paged cache: `reshape_and_cache`, and
// `pool_and_cache` for pooled indexer keys. Each head of each token is rounded or quantized by itself, so the
// cache's contents do not depend on how a prompt is chunked.
#pragma once

#include "kernels/functions.h"

namespace daybreak::DAYBREAK_ISA {

// Quantizes one head of one token to int8, writes the codes kStep elements apart, and returns their scale.
template <int kStep>
INLINE float quantize_head(const float* from, int8_t* to, int64_t count) {
  Vec peaks = splat(1e-30f);
  for (int64_t i = 0; i < count; i += kLanes) peaks = max(peaks, abs(load(from + i, count - i)));
  const float scale = max_lanes(peaks) * (1.0f / 127);
  for (int64_t i = 0; i < count; i += kLanes) {
    const IntVec codes = round_to_int(load(from + i, count - i) / scale);
    for (int lane = 0; lane < kLanes && i + lane < count; ++lane) to[(i + lane) * kStep] = codes[lane];
  }
  return scale;
}

// Rounds `count` floats to type T, and writes them kStep elements apart.
template <int kStep, class T>
INLINE void narrow_all(const float* __restrict from, T* __restrict to, int64_t count) {
  for (int64_t i = 0; i < count; ++i) narrow(from[i], to + i * kStep);
}

inline void run(const ReshapeAndCache& op, Machine& machine) {
  const Pages& pages = op.pages;
  const int64_t token_step = pages.entry_stride;
  // Divide the work by head and not by row, because neighbouring tokens' keys share cache lines.
  for_rows(machine, pages.heads, op.x.rows * pages.width, [&](int64_t head, int) {
    with_page_type(pages, [&](auto type) {
      for (int64_t sequence = 0; sequence < op.batch.sequences(); ++sequence) {
        for (int64_t row = op.batch.row_starts[sequence]; row < op.batch.row_starts[sequence + 1]; ++row) {
          const int64_t position = op.batch.positions[row],
                        page = op.batch.page_table[sequence][position / kPageTokens];
          auto* const to = pages.head<decltype(type)>(page, head) + position % kPageTokens * token_step;
          const float* const from = op.x[row] + head * pages.width;
          for (int64_t i = 0; i < pages.width; i += 16) __builtin_prefetch(from + 4 * op.x.stride + i);
          if constexpr (kIsScaled<decltype(type)>) {
            pages.head_scales(page, head)[position % kPageTokens] =
                pages.token_minor ? quantize_head<kPageTokens>(from, to, pages.width)
                                  : quantize_head<1>(from, to, pages.width);
          } else {
            pages.token_minor ? narrow_all<kPageTokens>(from, to, pages.width)
                              : narrow_all<1>(from, to, pages.width);
          }
        }
      }
    });
  });
}

// Writes the key of a completed pool to `to`. Each channel is the mean of that channel of the [pool][width]
// `keys`, weighted by a softmax of `gates` + `gate_bias` over the pool's tokens.
template <class T>
void write_pooled_key(const PoolAndCache& op, const float* keys, const float* gates, int64_t pool, T* to) {
  const int64_t width = op.pages.width;
  for (int64_t i = 0; i < width; i += kLanes) {
    const int64_t left = width - i;
    const auto gate = [&](int64_t token) {
      return load(gates + token * width + i, left) + load(op.gate_bias + token * width + i, left);
    };
    Vec peak = gate(0), total = {}, sum = {};
    for (int64_t token = 1; token < pool; ++token) peak = max(peak, gate(token));
    for (int64_t token = 0; token < pool; ++token) {
      const Vec weight = exp(gate(token) - peak);
      total += weight;
      sum = multiply_add(weight, load(keys + token * width + i, left), sum);
    }
    const Vec mean = sum / total;
    for (int lane = 0; lane < kLanes && lane < left; ++lane)
      narrow(mean[lane], to + (i + lane) * op.pages.entries);
  }
}

// Appends each token to its sequence's unfinished pool, and caches the pool's key when it fills. Each
// sequence is one task.
inline void run(const PoolAndCache& op, Machine& machine) {
  const Batch& batch = op.batch;
  const int64_t width = op.pages.width, pool = kPageTokens / op.pages.entries;
  machine.pool.run(batch.sequences(), [&](int64_t sequence, int) {
    float *const keys = op.open_pools[batch.slots[sequence]], *const gates = keys + pool * width;
    for (int64_t row = batch.row_starts[sequence]; row < batch.row_starts[sequence + 1]; ++row) {
      const int64_t position = batch.positions[row], token = position % pool;
      std::copy_n(op.keys[row], width, keys + token * width);
      std::copy_n(op.gates[row], width, gates + token * width);
      if (token < pool - 1) continue;
      with_float_type(op.pages.storage, [&](auto type) {
        auto* const page =
            op.pages.head<decltype(type)>(batch.page_table[sequence][position / kPageTokens], 0);
        write_pooled_key(op, keys, gates, pool, page + position % kPageTokens / pool);
      });
    }
  });
}

}  // namespace daybreak::DAYBREAK_ISA
