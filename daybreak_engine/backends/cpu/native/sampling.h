// Drawing a token from one row of scores. There is one build for all processors and backends, so
// the same scores always give the same token.
#pragma once

#include <cstdint>

namespace daybreak {

struct Sampling {
  double temperature;  // Above 0.
  int64_t top_k;       // 0 for all.
  double top_p, min_p;
};

// Applies min-p, top-k and then top-p, with ties going to the lower id. The tokens that are left
// share [0, 1) in order of id, and `uniform` points at one.
int64_t sample(const float* scores, int64_t count, const Sampling& sampling, double uniform);

}  // namespace daybreak
