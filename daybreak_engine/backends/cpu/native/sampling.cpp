// Implements the sampler on one thread, with the portable vector code. A token's weight is its unnormalized
// probability, exp((logit - largest logit) / temperature).
#include "sampling.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <vector>

#define DAYBREAK_ISA sampler
#include "isa/portable.h"
#include "kernels/functions.h"

namespace daybreak {
namespace {

using namespace sampler;

// Weights fall into histogram buckets by their exponent and top three significand bits, which increase with
// the weight.
constexpr int kBuckets = 1024;
int bucket_of(float weight) { return read<uint32_t>(&weight) >> 20 & (kBuckets - 1); }

// Computes each token's weight. The likeliest token gets 1, and tokens below min-p get 0.
void compute_weights(const float* scores, int64_t count, const Sampling& sampling, float* weights) {
  Vec peaks = splat(-kInfinity);
  for (int64_t i = 0; i < count; i += kLanes) {
    peaks = max(keep_first(count - i, load(scores + i, count - i), -kInfinity), peaks);
  }
  const float peak = max_lanes(peaks), inverse_temperature = std::min(1 / sampling.temperature, 1e38),
              min_p = sampling.min_p;
  for (int64_t i = 0; i < count; i += kLanes) {
    const Vec weight = exp((load(scores + i, count - i) - peak) * inverse_temperature);
    store(weights + i, weight >= min_p ? weight : Vec{}, count - i);
  }
}

// Returns the ids that pass top-k and top-p, in ascending order. A histogram of the weights finds a cutoff
// first, so that the long tail is never sorted.
std::vector<int32_t> filter_top_k_top_p(const std::vector<float>& weights, const Sampling& sampling) {
  const int64_t count = weights.size(), top_k = sampling.top_k ? std::min(sampling.top_k, count) : count;
  int32_t sizes[kBuckets] = {};
  double masses[kBuckets] = {};
  for (const float weight : weights) {
    ++sizes[bucket_of(weight)];
    masses[bucket_of(weight)] += weight;
  }
  double total = std::accumulate(masses, masses + kBuckets, 0.0), mass = 0;
  int lowest = kBuckets;
  for (int64_t size = 0; lowest > 0 && (top_k < count ? size < top_k : mass < sampling.top_p * total);) {
    size += sizes[--lowest];
    mass += masses[lowest];
  }

  std::vector<int32_t> ids;
  for (int32_t id = 0; id < count; ++id) {
    if (bucket_of(weights[id]) >= lowest && weights[id] > 0) ids.push_back(id);
  }
  std::stable_sort(ids.begin(), ids.end(), [&](int32_t a, int32_t b) { return weights[a] > weights[b]; });
  if (top_k < count) {
    ids.resize(std::min<int64_t>(top_k, ids.size()));
    total = 0;
    for (const int32_t id : ids) total += weights[id];
  }
  size_t kept = 0;
  for (mass = 0; kept < ids.size() && mass < sampling.top_p * total;) mass += weights[ids[kept++]];
  ids.resize(kept);
  std::sort(ids.begin(), ids.end());
  return ids;
}

// Returns the first of the `count` candidates, id_of(0), id_of(1) and so on, at which the cumulative weight
// exceeds `uniform` times the total.
template <class IdOf>
int64_t invert_cdf(const std::vector<float>& weights, int64_t count, const IdOf& id_of, double uniform) {
  double total = 0, cumulative = 0;
  for (int64_t i = 0; i < count; ++i) total += weights[id_of(i)];
  for (int64_t i = 0; i < count; ++i) {
    if ((cumulative += weights[id_of(i)]) > uniform * total) return id_of(i);
  }
  return 0;  // Only NaN scores lead here.
}

}  // namespace

int64_t sample(const float* scores, int64_t count, const Sampling& sampling, double uniform) {
  thread_local std::vector<float> weights;
  weights.resize(count);
  compute_weights(scores, count, sampling, weights.data());
  if (!sampling.top_k && sampling.top_p >= 1)
    return invert_cdf(weights, count, [](int64_t i) { return i; }, uniform);
  const std::vector<int32_t> ids = filter_top_k_top_p(weights, sampling);
  return invert_cdf(weights, ids.size(), [&](int64_t i) { return ids[i]; }, uniform);
}

}  // namespace daybreak
