// Implements `fused_experts`: grouping rows by expert, the gate and up projections, the activation, the down
// projection and the weighted sum, as one operator.
//
// The two projections are separate parallel loops, because quantizing a hidden row between them needs all its
// columns. Each row's expert outputs are added by one thread in order of expert id, so the result is
// batch-invariant.
#pragma once

#include "kernels/functions.h"
#include "kernels/panel.h"

namespace daybreak::DAYBREAK_ISA {

// Sorts a step's (row, expert) pairs by expert, with a counting sort, and splits each expert's pairs into
// blocks of at most kRowBlock. `rows` and `topk_weights` have an element for each pair, in the sorted order.
struct Assignments {
  struct Block {
    int32_t expert, first, count;
  };
  int32_t* rows;
  float* topk_weights;
  Block* blocks;
  int64_t size, block_count = 0;

  Assignments(const FusedExperts& op, Machine& machine) : size(op.topk_ids.rows * op.topk_ids.width) {
    const int64_t experts = op.down.matrices;
    rows = machine.scratch<int32_t>(size);
    topk_weights = machine.scratch<float>(size);
    blocks = machine.scratch<Block>(experts + size / kRowBlock);
    int32_t* const next = machine.scratch<int32_t>(experts + 1);
    std::fill_n(next, experts + 1, 0);
    for (int64_t row = 0; row < op.topk_ids.rows; ++row) {
      for (int64_t i = 0; i < op.topk_ids.width; ++i) ++next[op.topk_ids[row][i] + 1];
    }
    size -= std::exchange(next[0], 0);  // Drop the pairs whose expert id is -1.
    for (int32_t expert = 0; expert < experts; ++expert) {
      for_row_blocks(next[expert + 1], [&](int32_t first, int32_t count) {
        blocks[block_count++] = {expert, next[expert] + first, count};
      });
      next[expert + 1] += next[expert];
    }
    for (int64_t row = 0; row < op.topk_ids.rows; ++row) {
      for (int64_t i = 0; i < op.topk_ids.width; ++i) {
        if (op.topk_ids[row][i] < 0) continue;
        const int32_t index = next[op.topk_ids[row][i]]++;
        rows[index] = row;
        topk_weights[index] = op.topk_weights[row][i];
      }
    }
  }
};

// Returns activation(gate) * up for each sorted pair, as [pairs, expert width]. The input is quantized once,
// and each expert reads its rows in place. Gate and up panels alternate, so a task multiplies two at a time.
inline Floats project_gate_up(const FusedExperts& op, const Assignments& pairs, Machine& machine) {
  const int64_t width = op.down.inputs, panels = width / kPanel, stride = width + kPanel;
  const Floats hidden{machine.scratch<float>(pairs.size * stride), pairs.size, width, stride};
  const Inputs inputs = prepare_inputs(Heads::of(op.x), op.gate_up, machine, op.quantized);
  const int64_t per_task = panels_per_task(panels * pairs.block_count / 2, op.x.rows, machine);
  const int64_t slices = ceil_div(panels, per_task);

  machine.pool.run(pairs.block_count * slices, [&](int64_t task, int) {
    const auto block = pairs.blocks[task / slices];
    const int64_t first_panel = task % slices * per_task;
    const RowBlock rows(op.gate_up, block.expert, inputs, block.count,
                        [&](int i) { return pairs.rows[block.first + i]; });
    rows.multiply<2>(2 * first_panel, 2 * std::min(panels, first_panel + per_task),
                     [&](int64_t panel, const PanelRow* gate) {
                       const PanelRow* const up = gate + block.count;
                       for (int i = 0; i < block.count; ++i) {
                         float* const to = hidden[block.first + i] + panel / 2 * kPanel;
                         for (int h = 0; h < kPanelVectors; ++h)
                           store(to + h * kLanes, glu(op.gating, gate[i][h], up[i][h]));
                       }
                     });
  });
  return hidden;
}

// Multiplies `hidden` by the experts' down matrices, and writes each row's weighted sum to `op.out`. Each
// task owns a slice of the output columns and visits the experts in order, which fixes the order of every
// sum.
inline void project_down(const FusedExperts& op, const Assignments& pairs, const Floats& hidden,
                         Machine& machine) {
  const Inputs inputs = prepare_inputs(Heads::of(hidden), op.down, machine);
  const int64_t panels = op.down.panels(), height = op.out.rows,
                per_task = panels_per_task(2 * panels, height, machine);
  // Accumulate in a [panels][rows] buffer. In `op.out`, a panel's sums would lie a whole row apart, and so
  // compete for a few cache sets.
  PanelRow* const memory = machine.scratch<PanelRow>(machine.pool.threads() * per_task * height);

  machine.pool.run(ceil_div(panels, per_task), [&](int64_t task, int thread) {
    const int64_t first_panel = task * per_task, width = std::min(per_task, panels - first_panel);
    PanelRow* const sums = memory + thread * per_task * height;
    std::memset(sums, 0, width * height * sizeof(PanelRow));
    for (int64_t b = 0; b < pairs.block_count; ++b) {
      const auto block = pairs.blocks[b];
      const RowBlock rows(op.down, block.expert, inputs, block.count, [&](int i) { return block.first + i; });
      rows.multiply<1>(first_panel, first_panel + width, [&](int64_t panel, const PanelRow* results) {
        for (int i = 0; i < block.count; ++i) {
          PanelRow& sum = sums[(panel - first_panel) * height + pairs.rows[block.first + i]];
          const Vec topk_weight = splat(pairs.topk_weights[block.first + i]);
          for (int h = 0; h < kPanelVectors; ++h) sum[h] = multiply_add(results[i][h], topk_weight, sum[h]);
        }
      });
    }
    for (int64_t row = 0; row < height; ++row) {
      for (int64_t i = 0; i < width; ++i)
        std::memcpy(op.out[row] + (first_panel + i) * kPanel, sums[i * height + row], sizeof(PanelRow));
    }
  });
}

inline void run(const FusedExperts& op, Machine& machine) {
  const Assignments pairs(op, machine);
  project_down(op, pairs, project_gate_up(op, pairs, machine), machine);
}

}  // namespace daybreak::DAYBREAK_ISA
