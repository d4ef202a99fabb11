// Implements the operators that compute each row from that row alone: embedding lookup, elementwise
// arithmetic, activations, norms and rotary embeddings. One thread handles each row, so all are
// batch-invariant.
#pragma once

#include "kernels/functions.h"
#include "kernels/inputs.h"

namespace daybreak::DAYBREAK_ISA {

// Fills `out` in parallel, one vector at a time, with value(row, column, values left in the row).
template <class Value>
void fill(Machine& machine, const Floats& out, const Value& value) {
  for_rows(machine, out.rows, out.width, [&](int64_t row, int) {
    float* const to = out[row];
    for (int64_t i = 0, width = out.width; i < width; i += kLanes) {
      store(to + i, value(row, i, width - i), width - i);
    }
  });
}

inline void run(const TakeRows& op, Machine& machine) {
  with_float_type(op.storage, [&](auto type) {
    const auto* table = static_cast<const decltype(type)*>(op.table);
    fill(machine, op.out, [&](int64_t row, int64_t i, int64_t left) {
      return load(table + op.indices[row] * op.stride + i, left);
    });
  });
}

inline void run(const Scale& op, Machine& machine) {
  fill(machine, op.out,
       [op](int64_t row, int64_t i, int64_t left) { return load(op.x[row] + i, left) * op.factor; });
}

inline void run(const Add& op, Machine& machine) {
  fill(machine, op.out, [op](int64_t row, int64_t i, int64_t left) {
    return load(op.x[row] + i, left) + load(op.y[row] + i, left) * op.y_factor;
  });
}

inline void run(const Activate& op, Machine& machine) {
  fill(machine, op.out, [op](int64_t row, int64_t i, int64_t left) {
    return activate(op.activation, load(op.x[row] + i, left));
  });
}

inline void run(const Glu& op, Machine& machine) {
  for_rows(machine, op.out.rows, op.out.width, [op](int64_t row, int) {
    const Gating gating = op.gating;
    for (int64_t head = 0, width = op.gate.width; head < op.gate.heads; ++head) {
      const float *const gate = op.gate.at(row, head), *const up = op.up[row] + head * width;
      float* const out = op.out[row] + head * width;
      for (int64_t i = 0; i < width; i += kLanes) {
        store(out + i, glu(gating, load(gate + i, width - i), load(up + i, width - i)), width - i);
      }
    }
  });
}

inline void run(const Hadamard& op, Machine& machine) {
  for_rows(machine, op.x.rows, op.x.width,
           [&](int64_t row, int) { hadamard(op.x[row], op.out[row], op.x.width, op.block); });
}

// Writes the RMSNorm or LayerNorm of one head, `x`, to `out`.
inline void normalize(const Norm& op, const float* x, float* out) {
  const int64_t width = op.x.width;
  const float *const weight = op.weight, *const bias = op.bias;
  Vec sums = {}, squares = {};
  if (op.centre) {
    for (int64_t i = 0; i < width; i += kLanes) sums += load(x + i, width - i);
  }
  const float mean = sum_lanes(sums) / width;
  for (int64_t i = 0; i < width; i += kLanes) {
    const Vec centred = keep_first(width - i, load(x + i, width - i) - mean, 0);
    squares = multiply_add(centred, centred, squares);
  }
  const float factor = 1 / std::sqrt(sum_lanes(squares) / width + op.eps);
  for (int64_t i = 0; i < width; i += kLanes) {
    Vec y = (load(x + i, width - i) - mean) * factor;
    if (weight) y *= load(weight + i, width - i);
    store(out + i, bias ? y + load(bias + i, width - i) : y, width - i);
  }
}

inline void run(const Norm& op, Machine& machine) {
  for_rows(machine, op.x.rows, op.out.width, [&](int64_t row, int) {
    for (int64_t head = 0; head < op.x.heads; ++head)
      normalize(op, op.x.at(row, head), op.out[row] + head * op.x.width);
  });
}

inline void run(const RotaryCosSin& op, Machine& machine) {
  const int64_t pairs = op.out.width / 2;
  for_rows(machine, op.out.rows, 16 * pairs, [&](int64_t row, int) {
    for (int64_t i = 0; i < pairs; ++i) {
      float angle = 0;
      for (int64_t axis = 0; axis < op.positions.width; ++axis)
        angle += static_cast<float>(op.positions[row][axis]) * op.frequencies[axis][i];
      op.out[row][i] = std::cos(angle) * op.magnitude;
      op.out[row][pairs + i] = std::sin(angle) * op.magnitude;
    }
  });
}

// Rotates one head in place, NeoX style: channel i is paired with channel i + pairs.
inline void rotate_halves(float* x, const float* cos_sin, int64_t pairs) {
  for (int64_t i = 0; i < pairs; i += kLanes) {
    const int64_t left = pairs - i;
    const Vec cos = load(cos_sin + i, left), sin = load(cos_sin + pairs + i, left);
    const Vec first = load(x + i, left), second = load(x + pairs + i, left);
    store(x + i, first * cos - second * sin, left);
    store(x + pairs + i, second * cos + first * sin, left);
  }
}

// Rotates one head in place, GPT-J style: channel 2i is paired with channel 2i + 1.
inline void rotate_interleaved(float* __restrict x, const float* cos_sin, int64_t pairs) {
  for (int64_t i = 0; i < pairs; ++i) {
    const float first = x[2 * i], second = x[2 * i + 1], cos = cos_sin[i], sin = cos_sin[pairs + i];
    x[2 * i] = first * cos - second * sin;
    x[2 * i + 1] = second * cos + first * sin;
  }
}

inline void run(const ApplyRotaryEmb& op, Machine& machine) {
  for_rows(machine, op.x.rows, op.x.heads * op.cos_sin.width, [&](int64_t row, int) {
    for (int64_t head = 0; head < op.x.heads; ++head) {
      (op.interleaved ? rotate_interleaved : rotate_halves)(op.x.at(row, head), op.cos_sin[row],
                                                            op.cos_sin.width / 2);
    }
  });
}

}  // namespace daybreak::DAYBREAK_ISA
