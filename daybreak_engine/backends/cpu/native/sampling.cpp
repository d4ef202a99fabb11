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

// Weights are at most 1, and the top bits of a positive float order it.
constexpr int kBuckets = 1024;
int bucket_of(float weight) { return read<uint32_t>(&weight) >> 20 & (kBuckets - 1); }

// The likeliest gets 1, and those under min-p get 0.
void weigh(const float* scores, int64_t count, const Sampling& sampling, float* weights) {
  Vec peaks = splat(-kInfinity);
  for (int64_t i = 0; i < count; i += kLanes) {
    peaks = max(keep_first(count - i, load(scores + i, count - i), -kInfinity), peaks);
  }
  const float peak = max_lanes(peaks), sharpness = std::min(1 / sampling.temperature, 1e38),
              least = sampling.min_p;
  for (int64_t i = 0; i < count; i += kLanes) {
    const Vec weight = exp((load(scores + i, count - i) - peak) * sharpness);
    store(weights + i, weight >= least ? weight : Vec{}, count - i);
  }
}

// The ids that pass top-k and top-p, ascending. A histogram spares sorting the long tail.
std::vector<int32_t> likeliest(const std::vector<float>& weights, const Sampling& sampling) {
  const int64_t count = weights.size(), most = sampling.top_k ? std::min(sampling.top_k, count) : count;
  int32_t sizes[kBuckets] = {};
  double masses[kBuckets] = {};
  for (const float weight : weights) {
    ++sizes[bucket_of(weight)];
    masses[bucket_of(weight)] += weight;
  }
  double total = std::accumulate(masses, masses + kBuckets, 0.0), mass = 0;
  int lowest = kBuckets;
  for (int64_t size = 0; lowest > 0 && (most < count ? size < most : mass < sampling.top_p * total);) {
    size += sizes[--lowest];
    mass += masses[lowest];
  }

  std::vector<int32_t> ids;
  for (int32_t id = 0; id < count; ++id) {
    if (bucket_of(weights[id]) >= lowest && weights[id] > 0) ids.push_back(id);
  }
  std::stable_sort(ids.begin(), ids.end(), [&](int32_t a, int32_t b) { return weights[a] > weights[b]; });
  if (most < count) {
    ids.resize(std::min<int64_t>(most, ids.size()));
    total = 0;
    for (const int32_t id : ids) total += weights[id];
  }
  size_t kept = 0;
  for (mass = 0; kept < ids.size() && mass < sampling.top_p * total;) mass += weights[ids[kept++]];
  ids.resize(kept);
  std::sort(ids.begin(), ids.end());
  return ids;
}

template <class IdOf>
int64_t pick(const std::vector<float>& weights, int64_t count, const IdOf& id_of, double uniform) {
  double total = 0, passed = 0;
  for (int64_t i = 0; i < count; ++i) total += weights[id_of(i)];
  for (int64_t i = 0; i < count; ++i) {
    if ((passed += weights[id_of(i)]) > uniform * total) return id_of(i);
  }
  return 0;  // Only NaN scores lead here.
}

}  // namespace

int64_t sample(const float* scores, int64_t count, const Sampling& sampling, double uniform) {
  thread_local std::vector<float> weights;
  weights.resize(count);
  weigh(scores, count, sampling, weights.data());
  if (!sampling.top_k && sampling.top_p >= 1)
    return pick(weights, count, [](int64_t i) { return i; }, uniform);
  const std::vector<int32_t> ids = likeliest(weights, sampling);
  return pick(weights, ids.size(), [&](int64_t i) { return ids[i]; }, uniform);
}

}  // namespace daybreak
