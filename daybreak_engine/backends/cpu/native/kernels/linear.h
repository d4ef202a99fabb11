// Implements `linear`: the input times one matrix, or each head of the input times its own matrix.
//
// The input is quantized once, if the weight needs that. Each parallel task then multiplies one block of one
// head's rows by a slice of consecutive panels (see panel.h). The input dimension is never split among tasks,
// so the result is batch-invariant.
#pragma once

#include "kernels/panel.h"

namespace daybreak::DAYBREAK_ISA {

inline void run(const Linear& op, Machine& machine) {
  const Inputs inputs = prepare_inputs(op.x, op.weight, machine, op.quantized);
  const int64_t panels = op.weight.panels(), blocks = ceil_div(op.x.rows, kRowBlock);
  const int64_t heads = op.x.heads, outputs = op.weight.outputs;
  const int64_t per_task = panels_per_task(heads * panels * blocks, op.x.rows, machine),
                slices = ceil_div(panels, per_task);

  machine.pool.run(heads * blocks * slices, [&](int64_t task, int) {
    const int64_t head = task / slices / blocks, block = task / slices % blocks,
                  first_panel = task % slices * per_task;
    const int64_t first = op.x.rows * block / blocks, count = op.x.rows * (block + 1) / blocks - first;
    const RowBlock rows(op.weight, head, inputs, count, [&](int i) { return (first + i) * heads + head; });
    const auto write_panel = [&](int64_t panel, const PanelRow* results) {
      const int64_t stride = op.out.stride, column = panel * kPanel, left = outputs - column;
      PanelRow bias = {};
      if (op.bias) std::memcpy(bias, op.bias + column, std::min<int64_t>(left, kPanel) * sizeof(float));
      float* to = op.out[first] + head * outputs + column;
      for (int i = 0; i < count; ++i, to += stride) {
        // Prefetch the next panel's outputs. Rows lie too far apart for the hardware prefetcher.
        __builtin_prefetch(to + kPanel, 1, 2);
        UNROLL for (int h = 0; h < kPanelVectors; ++h) {
          if (left > h * kLanes) store(to + h * kLanes, results[i][h] + bias[h], left - h * kLanes);
        }
      }
    };
    rows.multiply<1>(first_panel, std::min(panels, first_panel + per_task), write_panel);
  });
}

}  // namespace daybreak::DAYBREAK_ISA
