// Every operator, written once over the inner steps of the isa/ file that includes this one.
//
// The promise: a row's result is the same bits whatever rows come with it and however many threads
// run. Integer sums are exact. Each float sum belongs to one thread, and runs in an order that
// depends only on the input's index or the key's position.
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

namespace daybreak::DAYBREAK_ISA {

void execute(const Operator& op, Machine& machine) {
  std::visit([&](const auto& arguments) { run(arguments, machine); }, op);
}

}  // namespace daybreak::DAYBREAK_ISA
