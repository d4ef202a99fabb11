// Rows times one matrix, or each head of them times a matrix of its own.
#pragma once

#include "kernels/panel.h"

namespace daybreak::DAYBREAK_ISA {

inline void run(const Linear& op, Machine& machine) {
  const Inputs inputs = prepare_inputs(op.x, op.weight, machine);
  const int64_t panels = op.weight.panels(), blocks = ceil_div(op.x.rows, kRowBlock);
  const int64_t heads = op.x.heads, outputs = op.weight.outputs;
  const int64_t per_task = panels_per_task(heads * panels * blocks, machine),
                slices = ceil_div(panels, per_task);

  machine.pool.run(heads * blocks * slices, [&](int64_t task, int) {
    const int64_t head = task / slices / blocks, block = task / slices % blocks,
                  first_panel = task % slices * per_task;
    const int64_t first = op.x.rows * block / blocks, count = op.x.rows * (block + 1) / blocks - first;
    const RowBlock rows(op.weight, head, inputs, count, [&](int i) { return (first + i) * heads + head; });
    PanelRow results[kRowBlock];
    for (int64_t panel = first_panel; panel < std::min(panels, first_panel + per_task); ++panel) {
      rows.multiply(panel, results);
      for (int h = 0; h < kPanelVectors; ++h) {
        const int64_t column = panel * kPanel + h * kLanes, left = outputs - column;
        if (left <= 0) break;
        const Vec bias = op.bias ? load(op.bias + column, left) : Vec{};
        for (int i = 0; i < count; ++i)
          store(op.out[first + i] + head * outputs + column, results[i][h] + bias, left);
      }
    }
  });
}

}  // namespace daybreak::DAYBREAK_ISA
