// Operators that map each row by itself.
#pragma once

#include "kernels/common.h"

namespace daybreak::DAYBREAK_ISA {

// Fills `out` with value(row, column, values left in the row), eight columns at a time.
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
  fill(machine, op.out, [op](int64_t row, int64_t i, int64_t left) {
    return activate(op.activation, load(op.gate[row] + i, left)) * load(op.up[row] + i, left);
  });
}

inline void run(const Norm& op, Machine& machine) {
  const int64_t width = op.x.width;
  for_rows(machine, op.x.rows, width, [op, width](int64_t row, int) {
    const float* const x = op.x[row];
    F8 sums = {}, squares = {};
    if (op.centre) {
      for (int64_t i = 0; i < width; i += kLanes) sums += load(x + i, width - i);
    }
    const float mean = sum_lanes(sums) / width;
    for (int64_t i = 0; i < width; i += kLanes) {
      const F8 centred = keep_first(width - i, load(x + i, width - i) - mean, 0);
      squares = multiply_add(centred, centred, squares);
    }
    const float factor = 1 / std::sqrt(sum_lanes(squares) / width + op.eps);
    for (int64_t i = 0; i < width; i += kLanes) {
      const F8 y = (load(x + i, width - i) - mean) * factor * load(op.weight + i, width - i);
      store(op.out[row] + i, op.bias ? y + load(op.bias + i, width - i) : y, width - i);
    }
  });
}

inline void run(const RotaryAngles& op, Machine& machine) {
  const int64_t pairs = op.out.width / 2;
  for_rows(machine, op.out.rows, 16 * pairs, [&](int64_t row, int) {
    for (int64_t i = 0; i < pairs; ++i) {
      const float angle = static_cast<float>(op.positions[row]) * op.frequencies[i];
      op.out[row][i] = std::cos(angle) * op.magnitude;
      op.out[row][pairs + i] = std::sin(angle) * op.magnitude;
    }
  });
}

inline void run(const Rotate& op, Machine& machine) {
  const int64_t pairs = op.angles.width / 2;
  for_rows(machine, op.x.rows, op.x.width, [op, pairs](int64_t row, int) {
    for (float* head = op.x[row]; head < op.x[row] + op.x.width; head += op.head_size) {
      for (int64_t i = 0; i < pairs; i += kLanes) {
        const int64_t left = pairs - i;
        const F8 cos = load(op.angles[row] + i, left), sin = load(op.angles[row] + pairs + i, left);
        const F8 first = load(head + i, left), second = load(head + pairs + i, left);
        store(head + i, first * cos - second * sin, left);
        store(head + pairs + i, second * cos + first * sin, left);
      }
    }
  });
}

}  // namespace daybreak::DAYBREAK_ISA
