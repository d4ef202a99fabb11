// Every operator, written once over the inner steps of the isa/ file that includes this one.
//
// The promise: a row's result is the same bits whatever rows come with it and however many threads
// run. Integer sums are exact. Each float sum belongs to one thread, and runs in an order that
// depends only on the input's index or the key's position.
#pragma once

#include "kernels/add_norm.h"
#include "kernels/attention.h"
#include "kernels/delta_rule.h"
#include "kernels/experts.h"
#include "kernels/indexed_attention.h"
#include "kernels/latent_attention.h"
#include "kernels/linear.h"
#include "kernels/residuals.h"
#include "kernels/routing.h"
#include "kernels/rowwise.h"
#include "kernels/select.h"
#include "kernels/store.h"

namespace daybreak::DAYBREAK_ISA {

void execute(const Operator& op, Machine& machine) {
  std::visit([&](const auto& arguments) { run(arguments, machine); }, op);
}

}  // namespace daybreak::DAYBREAK_ISA
