// Mixture of experts: the chosen experts' feed-forward in one pass.
#pragma once

#include "kernels/functions.h"
#include "kernels/panel.h"

namespace daybreak::DAYBREAK_ISA {

// The (row, expert) pairs of a step, sorted by expert, and cut into blocks of one expert each.
struct Assignments {
  struct Block {
    int32_t expert, first, count;
  };
  int32_t* rows;
  float* shares;
  Block* blocks;
  int64_t size, block_count = 0;

  Assignments(const Experts& op, Machine& machine) : size(op.experts.rows * op.experts.width) {
    const int64_t experts = op.down.matrices;
    rows = machine.scratch<int32_t>(size);
    shares = machine.scratch<float>(size);
    blocks = machine.scratch<Block>(experts + size / kRowBlock);
    int32_t* const next = machine.scratch<int32_t>(experts + 1);
    std::fill_n(next, experts + 1, 0);
    for (int64_t row = 0; row < op.experts.rows; ++row) {
      for (int64_t i = 0; i < op.experts.width; ++i) ++next[op.experts[row][i] + 1];
    }
    for (int32_t expert = 0; expert < experts; ++expert) {
      for_row_blocks(next[expert + 1], [&](int32_t first, int32_t count) {
        blocks[block_count++] = {expert, next[expert] + first, count};
      });
      next[expert + 1] += next[expert];
    }
    for (int64_t row = 0; row < op.experts.rows; ++row) {
      for (int64_t i = 0; i < op.experts.width; ++i) {
        const int32_t place = next[op.experts[row][i]]++;
        rows[place] = row;
        shares[place] = op.shares[row][i];
      }
    }
  }
};

// The input is quantized once, and each expert reads its rows in place.
inline Floats expand(const Experts& op, const Assignments& pairs, Machine& machine) {
  const int64_t width = op.down.inputs, panels = width / kPanel, stride = width + kPanel;
  const Floats hidden{machine.scratch<float>(pairs.size * stride), pairs.size, width, stride};
  const Inputs inputs = prepare_inputs(Heads::of(op.x), op.gate_up, machine);
  const int64_t per_task = panels_per_task(panels * pairs.block_count / 4, machine);
  const int64_t slices = ceil_div(panels, per_task);

  machine.pool.run(pairs.block_count * slices, [&](int64_t task, int) {
    const auto block = pairs.blocks[task / slices];
    const int64_t first_panel = task % slices * per_task;
    const RowBlock rows(op.gate_up, block.expert, inputs, block.count,
                        [&](int i) { return pairs.rows[block.first + i]; });
    PanelRow gate[kRowBlock], up[kRowBlock];
    for (int64_t panel = first_panel; panel < std::min(panels, first_panel + per_task); ++panel) {
      rows.multiply(2 * panel, gate);
      rows.multiply(2 * panel + 1, up);
      for (int i = 0; i < block.count; ++i) {
        float* const to = hidden[block.first + i] + panel * kPanel;
        for (int h = 0; h < kPanelVectors; ++h) store(to + h * kLanes, glu(op.gating, gate[i][h], up[i][h]));
      }
    }
  });
  return hidden;
}

// A task owns some output columns and visits the experts in order, which fixes each row's sum.
inline void contract(const Experts& op, const Assignments& pairs, const Floats& hidden, Machine& machine) {
  const Inputs inputs = prepare_inputs(Heads::of(hidden), op.down, machine);
  const int64_t panels = op.down.panels(), per_task = panels_per_task(panels, machine);

  machine.pool.run(ceil_div(panels, per_task), [&](int64_t task, int) {
    const int64_t first_panel = task * per_task, end_panel = std::min(panels, first_panel + per_task);
    for (int64_t row = 0; row < op.out.rows; ++row) {
      std::fill(op.out[row] + first_panel * kPanel, op.out[row] + end_panel * kPanel, 0.0f);
    }
    PanelRow results[kRowBlock];
    for (int64_t b = 0; b < pairs.block_count; ++b) {
      const auto block = pairs.blocks[b];
      const RowBlock rows(op.down, block.expert, inputs, block.count, [&](int i) { return block.first + i; });
      for (int64_t panel = first_panel; panel < end_panel; ++panel) {
        rows.multiply(panel, results);
        for (int i = 0; i < block.count; ++i) {
          float* const to = op.out[pairs.rows[block.first + i]] + panel * kPanel;
          const Vec share = splat(pairs.shares[block.first + i]);
          for (int h = 0; h < kPanelVectors; ++h) {
            store(to + h * kLanes, multiply_add(results[i][h], share, load(to + h * kLanes)));
          }
        }
      }
    }
  });
}

inline void run(const Experts& op, Machine& machine) {
  const Assignments pairs(op, machine);
  contract(op, pairs, expand(op, pairs, machine), machine);
}

}  // namespace daybreak::DAYBREAK_ISA
