// Implements the residual connections that mix several vectors for each token: attention residuals, which mix
// the outputs of earlier layers, and hyper-connections, which mix parallel residual streams. One thread
// handles each row, so all are batch-invariant.
#pragma once

#include "kernels/functions.h"

namespace daybreak::DAYBREAK_ISA {

inline void run(const WeightedSum& op, Machine& machine) {
  const int64_t parts = op.parts.size(), width = op.parts[0].width;
  for_rows(machine, op.out.rows, op.out.width * parts, [&](int64_t row, int) {
    const float* weight = op.weights[row];
    for (float* to = op.out[row]; to < op.out[row] + op.out.width; to += width) {
      for (int64_t part = 0; part < parts; ++part) {
        const float* const from = op.parts[part][row];
        const Vec factor = splat(*weight++);
        for (int64_t i = 0; i < width; i += kLanes) {
          const int64_t left = width - i;
          store(to + i, multiply_add(factor, load(from + i, left), part ? load(to + i, left) : Vec{}), left);
        }
      }
    }
  });
}

inline void softmax(float* x, int64_t count) {
  const float peak = *std::max_element(x, x + count);
  float total = 0;
  for (int64_t i = 0; i < count; ++i) total += x[i] = std::exp(x[i] - peak);
  for (int64_t i = 0; i < count; ++i) x[i] /= total;
}

inline void run(const AttentionResidualWeights& op, Machine& machine) {
  const int64_t parts = op.parts.size(), width = op.parts[0].width;
  for_rows(machine, op.out.rows, width * parts, [&](int64_t row, int) {
    for (int64_t part = 0; part < parts; ++part) {
      const float* const from = op.parts[part][row];
      Vec products = {}, squares = {};
      for (int64_t i = 0; i < width; i += kLanes) {
        const Vec x = load(from + i, width - i);
        products = multiply_add(x, load(op.norm + i, width - i) * load(op.query + i, width - i), products);
        squares = multiply_add(x, x, squares);
      }
      op.out[row][part] = sum_lanes(products) / std::sqrt(sum_lanes(squares) / width + op.eps);
    }
    softmax(op.out[row], parts);
  });
}

// Divides each row, or each column, of a square matrix by its sum plus `eps`, as half of a Sinkhorn
// iteration. The rows or columns start `line_step` elements apart, and their elements lie `step` apart.
INLINE void normalize_lines(float* matrix, int64_t size, int64_t line_step, int64_t step, float eps) {
  for (float* line = matrix; line < matrix + size * line_step; line += line_step) {
    float total = 0;
    for (int64_t i = 0; i < size; ++i) total += line[i * step];
    const float factor = 1 / (total + eps);
    for (int64_t i = 0; i < size; ++i) line[i * step] *= factor;
  }
}

inline void run(const HyperConnectionWeights& op, Machine& machine) {
  const int64_t n = op.streams, width = op.logits.width;
  for_rows(machine, op.out.rows, width * op.iterations, [&](int64_t row, int) {
    const auto logit = [&](int kind, int64_t i) { return op.logits[row][i] * op.scales[kind] + op.bias[i]; };
    float mixing[kMaxStreams * kMaxStreams];  // [from][to]
    for (int64_t i = 0; i < n * n; ++i) mixing[i] = logit(2, 2 * n + i);
    for (int64_t from = 0; from < n; ++from) softmax(mixing + from * n, n);
    for (int64_t i = 0; i < n * n; ++i) mixing[i] += op.eps;
    for (int64_t iteration = 0; iteration < op.iterations; ++iteration) {
      if (iteration) normalize_lines(mixing, n, n, 1, op.eps);
      normalize_lines(mixing, n, 1, n, op.eps);
    }
    float* const out = op.out[row];
    for (int64_t to = 0; to < n; ++to) {
      out[to] = 1 / (1 + std::exp(-logit(0, to))) + op.eps;
      float* const weights = out + n + to * (n + 1);
      for (int64_t from = 0; from < n; ++from) weights[from] = mixing[from * n + to];
      weights[n] = 2 / (1 + std::exp(-logit(1, n + to)));
    }
  });
}

}  // namespace daybreak::DAYBREAK_ISA
