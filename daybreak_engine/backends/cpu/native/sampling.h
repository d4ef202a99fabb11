// Declares the sampler, which picks a token from one row of logits. It is compiled once, without
// processor-specific instructions, and every backend uses it. So the same logits always give the same token.
#pragma once

#include <cstdint>

namespace daybreak {

struct Sampling {
  double temperature;  // Must be positive.
  int64_t top_k;       // 0 disables top-k.
  double top_p, min_p;
};

// Returns a token id sampled from `count` logits, given a random number `uniform` in [0, 1).
//
// Min-p, top-k and top-p apply in that order, with ties going to the lower id. The token is then found by
// inverting the cumulative distribution of the remaining tokens, taken in order of id.
int64_t sample(const float* scores, int64_t count, const Sampling& sampling, double uniform);

}  // namespace daybreak
