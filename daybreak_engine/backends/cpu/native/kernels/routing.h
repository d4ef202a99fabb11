// Implements `select_experts`, the MoE router's top-k. One thread handles each row, independently of the
// others. Also implements `count_experts`.
#pragma once

#include "kernels/functions.h"

namespace daybreak::DAYBREAK_ISA {

// Writes the indices of the `count` highest scores, highest first. Ties go to the lower index.
inline void top_indices(const float* scores, int64_t width, int32_t* best, int64_t count) {
  for (int64_t index = 0; index < width; ++index) {
    int64_t place = std::min(index, count);
    for (; place > 0 && scores[index] > scores[best[place - 1]]; --place) {
      if (place < count) best[place] = best[place - 1];
    }
    if (place < count) best[place] = index;
  }
}

// Sets to -inf the scores of all experts outside the `routing.active_groups` best groups. A group's score is
// the sum of its two highest. `totals` and `best` are scratch arrays with an element for each group.
inline void keep_best_groups(float* scores, int64_t width, const Routing& routing, float* totals,
                             int32_t* best) {
  const int64_t size = width / routing.groups;
  for (int64_t group = 0; group < routing.groups; ++group) {
    const float* const group_scores = scores + group * size;
    int32_t two[2];
    top_indices(group_scores, size, two, 2);
    totals[group] = group_scores[two[0]] + group_scores[two[1]];
  }
  top_indices(totals, routing.groups, best, routing.groups);
  for (int64_t rank = routing.active_groups; rank < routing.groups; ++rank) {
    std::fill_n(scores + best[rank] * size, size, -kInfinity);
  }
}

inline void run(const SelectExperts& op, Machine& machine) {
  const Routing& routing = op.routing;
  const int64_t width = op.logits.width, active = op.topk_ids.width, stride = (width / 16 + 2) * 16;
  float* const scratch = machine.scratch<float>(machine.pool.threads() * 3 * stride);
  int32_t* const group_order = machine.scratch<int32_t>(machine.pool.threads() * stride);

  for_rows(machine, op.logits.rows, width * active, [&](int64_t row, int thread) {
    const float* const logits = op.logits[row];
    float *const weights = scratch + thread * 3 * stride, *const scores = weights + stride;
    const float peak = *std::max_element(logits, logits + width);
    Vec all = {};
    for (int64_t i = 0; i < width; i += kLanes) {
      const Vec x = load(logits + i, width - i), weight = routing.sigmoid ? sigmoid(x) : exp(x - peak);
      store(weights + i, weight);
      store(scores + i, (routing.sigmoid ? weight : x) + (op.bias ? load(op.bias + i, width - i) : Vec{}));
      all += keep_first(width - i, weight, 0);
    }
    if (routing.groups > 1)
      keep_best_groups(scores, width, routing, scores + stride, group_order + thread * stride);

    int32_t* const topk_ids = op.topk_ids[row];
    top_indices(scores, width, topk_ids, active);
    float total = 1e-20f;
    for (int64_t i = 0; i < active; ++i) total += weights[topk_ids[i]];
    if (!routing.normalize) total = routing.sigmoid ? 1 : sum_lanes(all);
    for (int64_t i = 0; i < active; ++i)
      op.topk_weights[row][i] = weights[topk_ids[i]] / total * routing.scale;
  });
}

inline void run(const CountExperts& op, Machine&) {
  for (int64_t row = 0; row < op.topk_ids.rows; ++row) {
    for (int64_t i = 0; i < op.topk_ids.width; ++i)
      op.counts[std::clamp<int64_t>(op.topk_ids[row][i], 0, op.experts - 1)] += op.is_token[row];
  }
}

}  // namespace daybreak::DAYBREAK_ISA
