// The Python module. Its signatures are in _native.pyi. The caller keeps all memory alive.
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "arguments.h"
#include "machine.h"

namespace daybreak {
namespace {

using namespace nb::literals;

// A step's Batch, with the number of rows that its operators must be given.
struct SizedBatch : Batch {
  int64_t rows;
};

void run(Machine& machine, const Operator& op) {
  nb::gil_scoped_release released;
  machine.run(op);
}

void replay(Machine& machine, const Tape& tape) {
  REQUIRE(!machine.recording);
  nb::gil_scoped_release released;
  for (const Operator& op : tape.operators) machine.run(op);
}

void make_weight(Weight* weight, const Tensor& panels, const Tensor& scales, Storage storage, int64_t outputs,
                 int64_t inputs, int planes, int rotation) {
  REQUIRE(panels.ndim() == 3 && panels.dtype() == nb::dtype<uint8_t>());
  const int64_t matrices = panels.shape(0), padded = panels.shape(1) * kPanel;
  REQUIRE(outputs <= padded && padded < outputs + kPanel);
  REQUIRE(planes <= 2 && (planes == 0 || inputs % kGroup == 0));
  new (weight) Weight{static_cast<const uint8_t*>(panels.data()),
                      vector_of(scales, matrices * padded),
                      storage,
                      matrices,
                      outputs,
                      inputs,
                      static_cast<int64_t>(panels.shape(2)),
                      planes,
                      rotation};
}

void make_batch(SizedBatch* batch, const Tensor& positions, const Tensor& row_starts,
                const Tensor& page_table) {
  const Ints table = rows_of<int32_t>(page_table);
  const int64_t rows = positions.size();
  new (batch) SizedBatch{
      {vector_of<int32_t>(positions, rows), vector_of<int32_t>(row_starts, table.rows + 1), table}, rows};
}

void take_rows(Machine& machine, const Tensor& table, const Tensor& indices, const Tensor& out) {
  REQUIRE(table.ndim() == 2 && table.stride(1) == 1);
  const int64_t rows = indices.size();
  run(machine, TakeRows{table.data(), float_storage(table), table.stride(0),
                        vector_of<int32_t>(indices, rows), rows_of(out, rows, table.shape(1))});
}

void norm(Machine& machine, const Tensor& input, const Tensor& weight, const Tensor& bias, float eps,
          bool centre, const Tensor& out) {
  const Floats x = floats(input);
  run(machine,
      Norm{x, vector_of(weight, x.width), vector_of(bias, x.width), eps, centre, floats_like(out, x)});
}

void scale(Machine& machine, const Tensor& x, float factor, const Tensor& out) {
  run(machine, Scale{floats(x), factor, floats_like(out, floats(x))});
}

void add(Machine& machine, const Tensor& input, const Tensor& y, float y_factor, const Tensor& out) {
  const Floats x = floats(input);
  run(machine, Add{x, floats_like(y, x), y_factor, floats_like(out, x)});
}

void activate(Machine& machine, const Tensor& x, Activation activation, const Tensor& out) {
  run(machine, Activate{floats(x), activation, floats_like(out, floats(x))});
}

void glu(Machine& machine, const Tensor& input, const Tensor& up, Activation activation, const Tensor& out) {
  const Floats gate = floats(input);
  run(machine, Glu{gate, floats_like(up, gate), activation, floats_like(out, gate)});
}

void rotary_angles(Machine& machine, const Tensor& positions, const Tensor& frequencies, float magnitude,
                   const Tensor& result) {
  const Floats out = floats(result);
  run(machine, RotaryAngles{vector_of<int32_t>(positions, out.rows), vector_of(frequencies, out.width / 2),
                            magnitude, out});
}

void rotate(Machine& machine, const Tensor& input, const Tensor& table, int64_t head_size) {
  const Floats x = floats(input), angles = floats(table);
  REQUIRE(angles.rows == x.rows && angles.width <= head_size && x.width % head_size == 0);
  run(machine, Rotate{x, angles, head_size});
}

void linear(Machine& machine, const Tensor& input, const Weight& weight, const Tensor& bias,
            const Tensor& out) {
  const Floats x = floats(input);
  REQUIRE(x.width == weight.inputs);
  run(machine, Linear{x, weight, vector_of(bias, weight.outputs), rows_of(out, x.rows, weight.outputs)});
}

void route(Machine& machine, const Tensor& input, const Tensor& weights, const Tensor& experts) {
  const Floats logits = floats(input), shares = floats(weights);
  REQUIRE(shares.rows == logits.rows && shares.width <= logits.width);
  run(machine, Route{logits, shares, rows_of<int32_t>(experts, shares.rows, shares.width)});
}

void experts(Machine& machine, const Tensor& input, const Tensor& weights, const Tensor& chosen,
             const Weight& gate_up, const Weight& down, Activation activation, const Tensor& out) {
  const Floats x = floats(input), shares = floats(weights);
  REQUIRE(shares.rows == x.rows && x.width == gate_up.inputs && gate_up.matrices == down.matrices);
  REQUIRE(gate_up.outputs == 2 * down.inputs && down.inputs % kPanel == 0 && down.outputs % kPanel == 0);
  run(machine, Experts{x, shares, rows_of<int32_t>(chosen, x.rows, shares.width), gate_up, down, activation,
                       rows_of(out, x.rows, down.outputs)});
}

void store(Machine& machine, const Tensor& x, const Tensor& state, const SizedBatch& batch) {
  const Pages pages = pages_of(state);
  run(machine, Store{rows_of(x, batch.rows, pages.heads * pages.width), pages, batch});
}

void attention(Machine& machine, const Tensor& input, const Tensor& key_pages, const Tensor& value_pages,
               const SizedBatch& batch, float scale, bool causal, const Tensor& out) {
  const Floats queries = floats(input);
  const Pages keys = pages_of(key_pages), values = pages_of(value_pages);
  REQUIRE(keys.token_minor && !values.token_minor && keys.storage == values.storage &&
          keys.heads == values.heads);
  REQUIRE(queries.rows == batch.rows && queries.width % (keys.heads * keys.width) == 0 &&
          values.width % 8 == 0);
  run(machine, Attention{queries, keys, values, batch, scale, causal,
                         rows_of(out, batch.rows, queries.width / keys.width * values.width)});
}

}  // namespace

NB_MODULE(_native, module) {
  module.def("instruction_sets", instruction_sets);

  nb::enum_<Storage>(module, "Storage")
      .value("float32", Storage::kFloat32)
      .value("bfloat16", Storage::kBFloat16)
      .value("float16", Storage::kFloat16)
      .value("int8", Storage::kInt8)
      .value("int4", Storage::kInt4);
  nb::enum_<Activation>(module, "Activation")
      .value("silu", Activation::kSilu)
      .value("gelu_tanh", Activation::kGeluTanh);

  nb::class_<Weight>(module, "Weight")
      .def("__init__", make_weight, "panels"_a, "scales"_a.none(), "storage"_a, "outputs"_a, "inputs"_a,
           "planes"_a, "rotation"_a, nb::keep_alive<1, 2>(), nb::keep_alive<1, 3>())
      .def_ro("outputs", &Weight::outputs);
  nb::class_<SizedBatch>(module, "Batch").def("__init__", make_batch);
  nb::class_<Tape>(module, "Tape").def(nb::init<>());

  nb::class_<Machine>(module, "Machine")
      .def(nb::init<int, const std::string&>())
      .def(
          "record", [](Machine& machine, Tape* tape) { machine.recording = tape; }, "tape"_a.none())
      .def("replay", replay)
      .def("take_rows", take_rows)
      .def("norm", norm, "x"_a, "weight"_a, "bias"_a.none(), "eps"_a, "centre"_a, "out"_a)
      .def("scale", scale)
      .def("add", add)
      .def("activate", activate)
      .def("glu", glu)
      .def("rotary_angles", rotary_angles)
      .def("rotate", rotate)
      .def("linear", linear, "x"_a, "weight"_a, "bias"_a.none(), "out"_a)
      .def("route", route)
      .def("experts", experts)
      .def("store", store)
      .def("attention", attention);
}

}  // namespace daybreak
