// Mixture of experts: the choice, and the chosen experts' feed-forward in one pass.
#pragma once

#include "kernels/panel.h"

namespace daybreak::DAYBREAK_ISA {

// Writes the indices of the `count` highest scores, highest first. Ties go to the lower index.
inline void choose_best(const float* scores, int64_t width, int32_t* best, int64_t count) {
  for (int64_t index = 0; index < width; ++index) {
    int64_t place = std::min(index, count);
    for (; place > 0 && scores[index] > scores[best[place - 1]]; --place) {
      if (place < count) best[place] = best[place - 1];
    }
    if (place < count) best[place] = index;
  }
}

inline void run(const Route& op, Machine& machine) {
  const int64_t active = op.experts.width;
  for_rows(machine, op.logits.rows, op.logits.width * active, [&](int64_t row, int) {
    const float* const logits = op.logits[row];
    int32_t* const chosen = op.experts[row];
    float* const shares = op.shares[row];
    choose_best(logits, op.logits.width, chosen, active);
    float total = 0;
    for (int64_t i = 0; i < active; ++i) total += shares[i] = std::exp(logits[chosen[i]] - logits[chosen[0]]);
    for (int64_t i = 0; i < active; ++i) shares[i] /= total;
  });
}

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
  const Inputs inputs = prepare_inputs(op.x, op.gate_up, machine);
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
        for (int h = 0; h < kHalves; ++h)
          store(to + h * kLanes, activate(op.activation, gate[i][h]) * up[i][h]);
      }
    }
  });
  return hidden;
}

// A task owns some output columns and visits the experts in order, which fixes each row's sum.
inline void contract(const Experts& op, const Assignments& pairs, const Floats& hidden, Machine& machine) {
  const Inputs inputs = prepare_inputs(hidden, op.down, machine);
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
          const F8 share = splat(pairs.shares[block.first + i]);
          for (int h = 0; h < kHalves; ++h) {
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
