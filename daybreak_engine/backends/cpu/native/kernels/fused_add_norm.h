// Implements `fused_add_norm`: a residual sum, its norm, and optionally the norm's quantization for the next
// matmul. One thread does all three for a row, while the row is in the L1 cache. The results have the same
// bits as those of the separate operators.
#pragma once

#include "kernels/inputs.h"
#include "kernels/rowwise.h"

namespace daybreak::DAYBREAK_ISA {

inline void run(const FusedAddNorm& op, Machine& machine) {
  const Add& add = op.add;
  const int64_t width = add.out.width;
  float* const scratch = machine.scratch<float>(machine.pool.threads() * width);
  for_rows(machine, add.out.rows, width, [&](int64_t row, int thread) {
    const float *const x = add.x[row], *const y = add.y[row], factor = add.y_factor;
    float* const sum = add.out[row];
    for (int64_t i = 0; i < width; i += kLanes)
      store(sum + i, load(x + i, width - i) + load(y + i, width - i) * factor, width - i);
    normalize(op.norm, sum, op.norm.out[row]);
    if (op.quantized)
      quantize_row(op.norm.out[row], op.consumer_weight, op.quantized, row, add.out.rows,
                   scratch + thread * width);
  });
}

}  // namespace daybreak::DAYBREAK_ISA
