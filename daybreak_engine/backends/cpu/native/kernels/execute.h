// Includes every kernel, and dispatches an operator to its `run` overload. Each file in isa/ defines the SIMD
// primitives and then includes this one, so the kernels are written once and compiled for each instruction
// set.
//
// Every kernel must be batch-invariant: a row's result has the same bits whatever other rows are in the
// batch, and however many threads run. Integer sums are exact. Each float sum is computed by one thread, in
// an order that depends only on the input's index or the key's position.
#pragma once

#include "kernels/attention.h"
#include "kernels/delta_rule.h"
#include "kernels/fused_add_norm.h"
#include "kernels/fused_experts.h"
#include "kernels/indexed_attention.h"
#include "kernels/indexer_topk.h"
#include "kernels/latent_attention.h"
#include "kernels/linear.h"
#include "kernels/reshape_and_cache.h"
#include "kernels/residuals.h"
#include "kernels/routing.h"
#include "kernels/rowwise.h"
#include "kernels/sampling/sample.h"

namespace daybreak::DAYBREAK_ISA {

void execute(const Operator& op, Machine& machine) {
  std::visit([&](const auto& arguments) { run(arguments, machine); }, op);
}

}  // namespace daybreak::DAYBREAK_ISA
