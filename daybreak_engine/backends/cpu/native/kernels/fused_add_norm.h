// A residual sum, its norm, and the norm's quantization, each while the row is in the first-level cache.
#pragma once

#include "kernels/inputs.h"
#include "kernels/rowwise.h"

namespace daybreak::DAYBREAK_ISA {

inline void run(const FusedAddNorm& op, Machine& machine) {
  const Add& add = op.add;
  const int64_t width = add.out.width;
  float* const spare = machine.scratch<float>(machine.pool.threads() * width);
  for_rows(machine, add.out.rows, width, [&](int64_t row, int thread) {
    const float *const x = add.x[row], *const y = add.y[row], factor = add.y_factor;
    float* const sum = add.out[row];
    for (int64_t i = 0; i < width; i += kLanes)
      store(sum + i, load(x + i, width - i) + load(y + i, width - i) * factor, width - i);
    normalize(op.norm, sum, op.norm.out[row]);
    if (op.quantized)
      quantize_row(op.norm.out[row], op.consumer_weight, op.quantized, row, add.out.rows,
                   spare + thread * width);
  });
}

}  // namespace daybreak::DAYBREAK_ISA
