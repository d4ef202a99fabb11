// Rows times one matrix.
#pragma once

#include "kernels/panel.h"

namespace daybreak::DAYBREAK_ISA {

inline void run(const Linear& op, Machine& machine) {
  const Inputs inputs = prepare_inputs(op.x, op.weight, machine);
  const int64_t panels = op.weight.panels(), blocks = ceil_div(op.x.rows, kRowBlock);
  const int64_t per_task = panels_per_task(panels * blocks, machine), slices = ceil_div(panels, per_task);

  machine.pool.run(blocks * slices, [&](int64_t task, int) {
    const int64_t block = task / slices, first_panel = task % slices * per_task;
    const int64_t first = op.x.rows * block / blocks, count = op.x.rows * (block + 1) / blocks - first;
    const RowBlock rows(op.weight, 0, inputs, count, [&](int i) { return first + i; });
    PanelRow results[kRowBlock];
    for (int64_t panel = first_panel; panel < std::min(panels, first_panel + per_task); ++panel) {
      rows.multiply(panel, results);
      for (int h = 0; h < kHalves; ++h) {
        const int64_t column = panel * kPanel + h * kLanes, left = op.out.width - column;
        if (left <= 0) break;
        const F8 bias = op.bias ? load(op.bias + column, left) : F8{};
        for (int i = 0; i < count; ++i) store(op.out[first + i] + column, results[i][h] + bias, left);
      }
    }
  });
}

}  // namespace daybreak::DAYBREAK_ISA
