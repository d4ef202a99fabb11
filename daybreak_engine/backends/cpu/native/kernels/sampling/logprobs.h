// Implements `logprobs`. One thread summarizes each position's shard of the logits, in the order of the token
// ids, and the ranks' summaries are then merged in rank order.
#pragma once

#include "kernels/sampling/scores.h"

namespace daybreak::DAYBREAK_ISA {

// Holds what the logprobs need from some of one position's logits.
struct LogitSummary {
  double sum = 0;           // The sum of exp(logit - top[0]).
  float own = -kInfinity;   // The logit of the given token, if it is among these.
  float top[kTopLogprobs];  // In descending order.
  int32_t top_ids[kTopLogprobs];

  LogitSummary() {
    std::fill_n(top, kTopLogprobs, -kInfinity);
    std::fill_n(top_ids, kTopLogprobs, kNoToken);
  }

  // Adds a token to the top ones if it belongs there. Equal logits must be offered in the order of their ids.
  void offer(float logit, int32_t token) {
    int place = kTopLogprobs - 1;
    if (!(logit > top[place])) return;
    for (; place > 0 && logit > top[place - 1]; --place) {
      top[place] = top[place - 1];
      top_ids[place] = top_ids[place - 1];
    }
    top[place] = logit;
    top_ids[place] = token;
  }
};

inline LogitSummary summarize(const float* logits, int64_t width, int64_t first_token, int32_t token) {
  LogitSummary summary;
  if (token >= first_token && token < first_token + width) summary.own = logits[token - first_token];
  ChunkBuffer buffer;
  for (int64_t index = 0; index * kChunk < width; ++index) {
    const Chunk chunk{whole_chunk(logits, width, index, -kInfinity, buffer.values)};
    const float peak = max_lanes(chunk.peaks()), earlier_peak = summary.top[0];
    if (peak == -kInfinity) continue;
    if (peak == kInfinity) summary.sum = __builtin_nan("");
    for (int v = 0; v < kChunkVectors && peak > summary.top[kTopLogprobs - 1]; ++v) {
      const Vec x = chunk[v];
      for_true_lanes(x > summary.top[kTopLogprobs - 1], [&](int lane) {
        summary.offer(x[lane], first_token + index * kChunk + v * kLanes + lane);
      });
    }
    if (peak > earlier_peak) summary.sum *= std::exp(double{earlier_peak} - peak);
    Vec sums = {};
    for (int v = 0; v < kChunkVectors; ++v) sums += exp(chunk[v] - summary.top[0]);
    summary.sum += sum_lanes(sums);
  }
  return summary;
}

// Computes the logprobs of the `count` positions index_of(0), index_of(1) and so on.
template <class IndexOf>
void compute_logprobs(const Logprobs& op, int64_t count, const IndexOf& index_of, Machine& machine) {
  if (!count) return;
  LogitSummary* const own = machine.scratch<LogitSummary>(count);
  for_rows(machine, count, op.logits.width, [&](int64_t i, int) {
    own[i] =
        summarize(op.logits[index_of(i)], op.logits.width, op.shard.first_token, op.token_ids[index_of(i)]);
  });
  const LogitSummary* const all = all_gather(op.shard, own, count, machine);
  for (int64_t i = 0; i < count; ++i) {
    LogitSummary whole;
    for (const LogitSummary* part = all + i; part < all + op.shard.ranks * count; part += count) {
      for (int k = 0; k < kTopLogprobs; ++k) whole.offer(part->top[k], part->top_ids[k]);
      if (part->own != -kInfinity) whole.own = part->own;
    }
    const double peak = whole.top[0];
    for (const LogitSummary* part = all + i; part < all + op.shard.ranks * count; part += count)
      whole.sum += part->sum * std::exp(part->top[0] - peak);
    const double log_total = peak + std::log(whole.sum);
    float* const out = op.out[index_of(i)];
    out[0] = whole.own - log_total;
    for (int k = 0; k < kTopLogprobs; ++k) {
      out[1 + k] = whole.top[k] - log_total;
      out[1 + kTopLogprobs + k] = whole.top_ids[k];
    }
  }
}

inline void run(const Logprobs& op, Machine& machine) {
  compute_logprobs(op, op.logits.rows, [](int64_t i) { return i; }, machine);
}

}  // namespace daybreak::DAYBREAK_ISA
