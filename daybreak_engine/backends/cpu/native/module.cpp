// Defines the Python module `_native`, whose signatures and docstrings are in _native.pyi. Operators hold raw
// pointers, so the caller must keep every tensor's memory alive until the last replay that uses it.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "calls.h"

namespace daybreak {
namespace {

using namespace calls;
using namespace nb::literals;

// Runs a captured graph's operators in order, with the GIL released.
void replay(Machine& machine, const Graph& graph) {
  REQUIRE(!machine.capturing);
  nb::gil_scoped_release released;
  for (const Operator& op : graph.operators) machine.run(op);
}

// Constructs a Weight in place from `panels`, which is uint8 [matrices, panels, bytes in a panel].
void make_weight(Weight* weight, const Tensor& panels, const Tensor& scales, Storage storage, int64_t outputs,
                 int64_t inputs, int planes, int rotation, const Tensor& order, float static_step,
                 int static_zero) {
  REQUIRE(panels.ndim() == 3 && panels.dtype() == nb::dtype<uint8_t>());
  const int64_t matrices = panels.shape(0), padded = panels.shape(1) * kPanel;
  REQUIRE(outputs <= padded && padded < outputs + kPanel);
  REQUIRE(planes <= 3 && (planes == 0 || inputs % kGroup == 0));
  REQUIRE(rotation == 0 || ((rotation == 32 || rotation == 64 || rotation == 128) && inputs % rotation == 0));
  REQUIRE(!(order.is_valid() && rotation) && (static_zero == 0 || planes > 1));
  new (weight) Weight{static_cast<const uint8_t*>(panels.data()),
                      vector_of(scales, matrices * padded),
                      storage,
                      matrices,
                      outputs,
                      inputs,
                      static_cast<int64_t>(panels.shape(2)),
                      planes,
                      rotation,
                      vector_of<int32_t>(order, inputs),
                      static_step,
                      static_zero};
}

void make_pages(Pages* pages, const Tensor& values, const Tensor& scales) {
  new (pages) Pages(pages_of(values, scales));
}

void make_batch(SizedBatch* batch, const Tensor& positions, const Tensor& row_starts,
                const Tensor& page_table, const Tensor& slots) {
  const Ints table = rows_of<int32_t>(page_table);
  const int64_t rows = positions.size();
  new (batch) SizedBatch{{vector_of<int32_t>(positions, rows), vector_of<int32_t>(row_starts, table.rows + 1),
                          table, vector_of<int32_t>(slots, table.rows)},
                         rows};
}

}  // namespace

NB_MODULE(_native, module) {
  module.def("instruction_sets", instruction_sets);
  module.attr("LOGIT_PADDING") = kLogitPadding;
  module.def("progress", progress);

  nb::enum_<Storage>(module, "Storage")
      .value("float32", Storage::kFloat32)
      .value("bfloat16", Storage::kBFloat16)
      .value("float16", Storage::kFloat16)
      .value("int8", Storage::kInt8)
      .value("int4", Storage::kInt4)
      .value("fp4", Storage::kFp4)
      .value("affine4", Storage::kAffine4);
  nb::enum_<Activation>(module, "Activation")
      .value("silu", Activation::kSilu)
      .value("sigmoid", Activation::kSigmoid)
      .value("gelu", Activation::kGelu)
      .value("gelu_tanh", Activation::kGeluTanh)
      .value("situ", Activation::kSitu);
  nb::class_<Gating>(module, "Gating").def(nb::init<Activation, float, float>());
  nb::class_<Routing>(module, "Routing").def(nb::init<bool, bool, float, int64_t, int64_t>());

  nb::class_<Weight>(module, "Weight")
      .def("__init__", make_weight, "panels"_a, "scales"_a.none(), "storage"_a, "outputs"_a, "inputs"_a,
           "planes"_a, "rotation"_a, "order"_a.none(), "static_step"_a, "static_zero"_a,
           nb::keep_alive<1, 2>(), nb::keep_alive<1, 3>(), nb::keep_alive<1, 9>())
      .def_ro("matrices", &Weight::matrices)
      .def_ro("outputs", &Weight::outputs)
      .def("quantized_bytes", &Weight::quantized_bytes);
  nb::class_<IndexerTopk>(module, "IndexerTopk");
  nb::class_<LatentAttention>(module, "LatentAttention");
  module.def("indexer_topk", calls::indexer_topk, "queries"_a, "head_weights"_a, "keys"_a, "batch"_a,
             "count"_a, "out"_a, "scores"_a = nb::none());
  module.def("latent_attention", latent_attention, "queries"_a, "q_pe"_a.none(), "latents"_a, "k_pe"_a.none(),
             "batch"_a, "topk_indices"_a.none(), "scale"_a, "in_file"_a, "out"_a, "lse"_a = nb::none());
  nb::class_<VocabShard>(module, "VocabShard");
  nb::class_<Sample>(module, "Sample");
  module.def("vocab_shard", vocab_shard, nb::keep_alive<0, 3>());
  module.def("sample", sample, "logits"_a, "rows"_a, "positions"_a, "draft_token_ids"_a.none(),
             "bitmasks"_a.none(), "bitmask_indices"_a.none(), "params"_a, "bias"_a, "token_counts"_a,
             "shard"_a, "out"_a);
  nb::class_<Pages>(module, "Pages").def("__init__", make_pages, "values"_a, "scales"_a = nb::none());
  nb::class_<SizedBatch>(module, "Batch").def("__init__", make_batch);
  nb::class_<Graph>(module, "Graph").def(nb::init<>());

  nb::class_<Machine>(module, "Machine")
      .def(nb::init<int, const std::string&>())
      .def(
          "capture", [](Machine& machine, Graph* graph) { machine.capturing = graph; }, "graph"_a.none())
      .def("replay", replay)
      .def("take_rows", take_rows)
      .def("norm", norm, "x"_a, "weight"_a.none(), "bias"_a.none(), "eps"_a, "centre"_a, "out"_a)
      .def("scale", scale)
      .def("add", add)
      .def("fused_add_norm", fused_add_norm, "x"_a, "y"_a, "y_factor"_a, "weight"_a, "bias"_a.none(), "eps"_a,
           "consumer_weight"_a.none(), "sum"_a, "out"_a, "quantized"_a.none())
      .def("activate", activate)
      .def("glu", glu)
      .def("rotary_cos_sin", rotary_cos_sin)
      .def("apply_rotary_emb", apply_rotary_emb)
      .def("hadamard", hadamard)
      .def("linear", linear, "x"_a, "weight"_a, "bias"_a.none(), "out"_a, "quantized"_a.none())
      .def("count_experts", count_experts)
      .def("select_experts", select_experts, "logits"_a, "bias"_a.none(), "routing"_a, "topk_weights"_a,
           "topk_ids"_a)
      .def("fused_experts", fused_experts, "x"_a, "topk_weights"_a, "topk_ids"_a, "gate_up"_a, "down"_a,
           "gating"_a, "out"_a, "quantized"_a.none())
      .def("reshape_and_cache", reshape_and_cache)
      .def("attention", attention, "queries"_a, "keys"_a, "values"_a, "batch"_a, "scale"_a, "causal"_a,
           "out"_a, "lse"_a = nb::none())
      .def("run", [](Machine& machine, const LatentAttention& op) { run(machine, op); })
      .def("run", [](Machine& machine, const IndexerTopk& op) { run(machine, op); })
      .def("run", [](Machine& machine, const Sample& op) { run(machine, op); })
      .def("logprobs", logprobs)
      .def("lm_head_sample", lm_head_sample, "hidden"_a, "weight"_a, "scale"_a, "sample"_a, "logprobs"_a,
           "quantized"_a.none())
      .def("indexed_attention", indexed_attention)
      .def("pool_and_cache", pool_and_cache)
      .def("causal_conv1d", causal_conv1d)
      .def("delta_rule", delta_rule, "queries"_a, "keys"_a, "values"_a, "decay_logits"_a, "beta_logits"_a,
           "a_log"_a, "dt_bias"_a, "decay_bound"_a.none(), "state"_a, "batch"_a, "out"_a)
      .def("weighted_sum", weighted_sum)
      .def("attention_residual_weights", attention_residual_weights)
      .def("hyper_connection_weights", hyper_connection_weights);
}

}  // namespace daybreak
