// Runs the operators on the same random inputs with the named instruction set and with the portable one, and
// prints each case's relative error. It needs no Python, so it can run under an emulator.
#include <cmath>
#include <cstdio>
#include <cstring>
#include <deque>
#include <functional>
#include <numeric>
#include <random>

#include "machine.h"

using namespace daybreak;

namespace {

constexpr int kRows = 29, kLength = 300, kPages = 10;

// Generates one run's random inputs from a fixed seed, and owns their memory.
class Random {
 public:
  template <class T, class Generate>
  T* fill(int64_t count, const Generate& generate) {
    T* const values = reinterpret_cast<T*>(memory_.emplace_back(count * sizeof(T)).data());
    for (int64_t i = 0; i < count; ++i) values[i] = generate(i);
    return values;
  }

  // Returns a multiple of 1/8. These are exact in every float type, as are the sums that top-k depends on.
  float eighth() { return static_cast<int>(bits_() % 33 - 16) / 8.0f; }
  float* vector(int64_t count) {
    return fill<float>(count, [&](int64_t) { return eighth(); });
  }
  Floats floats(int64_t rows, int64_t width) { return {vector(rows * width), rows, width, width}; }
  Ints ints(int64_t width) {
    return {fill<int32_t>(kRows * width, [](int64_t) { return 0; }), kRows, width, width};
  }
  Heads heads(int64_t heads, int64_t width) {
    return {vector(kRows * heads * width), kRows, heads, width, heads * width, width};
  }

  // Returns `count` random values. 16-bit floats get random signs and significands, and magnitudes of 0.5 to
  // 2.
  void* stored(Storage storage, int64_t count) {
    if (storage == Storage::kFloat32) return vector(count);
    if (storage == Storage::kInt8) return fill<uint8_t>(count, [&](int64_t) { return bits_(); });
    const bool is_bfloat16 = storage == Storage::kBFloat16;
    return fill<uint16_t>(count, [&](int64_t) {
      return bits_() & (is_bfloat16 ? 0x80ff : 0x8780) | (is_bfloat16 ? 0x3f00 : 0x3800);
    });
  }

  Pages pages(Storage storage, int64_t heads, int64_t width, bool token_minor,
              int64_t entries = kPageTokens) {
    const int64_t size = heads * width * entries;
    Pages pages{stored(storage, kPages * size), storage, size, heads, width, entries, token_minor};
    const int64_t vectors = heads * entries;
    pages.scales = {fill<float>(kPages * vectors, [&](int64_t) { return (eighth() + 3) / 256; }), kPages,
                    vectors, vectors};
    return pages;
  }

  Weight weight(Storage storage, int planes, int64_t matrices, int64_t outputs, int64_t inputs) {
    const int64_t panels = matrices * ((outputs + kPanel - 1) / kPanel), values = inputs * kPanel;
    if (!planes) {
      const int64_t bytes = values * (storage == Storage::kFloat32 ? 4 : 2);
      return {static_cast<uint8_t*>(stored(storage, panels * values)),
              nullptr,
              storage,
              matrices,
              outputs,
              inputs,
              bytes,
              0,
              0};
    }
    constexpr int kCodeBytes = kGroup * kPanel / 2;
    const int group_bytes = kCodeBytes + (storage == Storage::kAffine4 ? 4 : 2) * kPanel;
    const bool is_int8 = storage == Storage::kInt8;
    const int64_t bytes = is_int8 ? values : inputs / kGroup * group_bytes;
    const auto byte = [&](int64_t i) {
      return !is_int8 && i % group_bytes >= kCodeBytes && i % 2 ? 0x3c : bits_();
    };
    const float* const scales = fill<float>(panels * kPanel, [&](int64_t) { return eighth() / 256; });
    return {fill<uint8_t>(panels * bytes, byte),
            scales,
            storage,
            matrices,
            outputs,
            inputs,
            bytes,
            planes,
            is_int8 ? 32 : 0};
  }

  // Returns a batch of the last kRows tokens of one sequence.
  Batch batch() {
    return {fill<int32_t>(kRows, [](int64_t i) { return kLength - kRows + i; }),
            fill<int32_t>(2, [](int64_t i) { return i * kRows; }),
            {fill<int32_t>(kPages, [](int64_t i) { return kPages - 1 - i; }), 1, kPages, kPages},
            fill<int32_t>(1, [](int64_t) { return 0; })};
  }

 private:
  std::mt19937 bits_;
  std::deque<std::vector<char>> memory_;
};

using Case = std::function<Floats(Machine&, Random&)>;

template <class Op>
Floats result(Machine& machine, const Op& op) {
  machine.run(op);
  return op.out;
}

// Prints the relative L2 error between a case's results with `instruction_set` and with the portable kernels.
void compare(const char* instruction_set, const std::string& name, const Case& run) {
  Machine tested(2, instruction_set), portable(1, "portable");
  Random first, second;
  const Floats actual = run(tested, first), expected = run(portable, second);
  double error = 0, size = 0;
  for (int64_t i = 0; i < actual.rows * actual.width; ++i) {
    error += std::pow(actual.data[i] - expected.data[i], 2);
    size += std::pow(expected.data[i], 2);
  }
  std::printf("%s %g\n", name.c_str(), std::sqrt(error / size));
}

// Checks that `linear` is batch-invariant. Prints 0 if each row has the same bits alone as in a batch, else
// 1.
void compare_alone(const char* set, const std::string& name, Storage storage, int planes) {
  Machine machine(2, set);
  Random r;
  const Linear op{r.heads(1, 96), r.weight(storage, planes, 1, 128, 96), nullptr, r.floats(kRows, 128)};
  const Floats together = result(machine, op), alone = r.floats(kRows, 128);
  for (int row = 0; row < kRows; ++row) {
    machine.run(Linear{Heads::of({op.x[row], 1, 96, 96}), op.weight, nullptr, {alone[row], 1, 128, 128}});
  }
  std::printf("%s %d\n", name.c_str(),
              std::memcmp(together.data, alone.data, kRows * 128 * sizeof(float)) != 0);
}

void compare_matmuls(const char* set) {
  const std::pair<Storage, int> kinds[] = {
      {Storage::kFloat32, 0}, {Storage::kBFloat16, 0}, {Storage::kFloat16, 0}, {Storage::kInt8, 1},
      {Storage::kInt8, 2},    {Storage::kInt4, 1},     {Storage::kInt4, 2},    {Storage::kFp4, 1},
      {Storage::kFp4, 3},     {Storage::kAffine4, 1},  {Storage::kAffine4, 2}};
  for (const auto& kind : kinds) {
    const std::string name = std::to_string(static_cast<int>(kind.first)) + "x" + std::to_string(kind.second);
    compare_alone(set, "alone-" + name, kind.first, kind.second);
    compare(set, "linear-" + name, [&](Machine& machine, Random& r) {
      return result(machine, Linear{r.heads(2, 96), r.weight(kind.first, kind.second, 2, 43, 96),
                                    r.vector(43), r.floats(kRows, 86)});
    });
    compare(set, "experts-" + name, [&](Machine& machine, Random& r) {
      const SelectExperts select_experts{
          r.floats(kRows, 6), nullptr, {false, false, 2, 1, 1}, r.floats(kRows, 3), r.ints(3)};
      machine.run(select_experts);
      return result(machine, FusedExperts{r.floats(kRows, 64),
                                          select_experts.topk_weights,
                                          select_experts.topk_ids,
                                          r.weight(kind.first, kind.second, 6, 64, 64),
                                          r.weight(kind.first, kind.second, 6, 48, 32),
                                          {Activation::kSitu, 4, 25},
                                          r.floats(kRows, 48)});
    });
  }
}

void compare_attention(const char* set) {
  for (const Storage storage : {Storage::kFloat32, Storage::kBFloat16, Storage::kFloat16, Storage::kInt8}) {
    const Storage floats = storage == Storage::kInt8 ? Storage::kBFloat16 : storage;
    const std::string name = std::to_string(static_cast<int>(storage));
    compare(set, "attention-" + name, [&](Machine& machine, Random& r) {
      const Attention op{r.floats(kRows, 4 * 42),
                         r.pages(storage, 2, 42, true),
                         r.pages(storage, 2, 42, false),
                         r.batch(),
                         0.1f,
                         true,
                         r.floats(kRows, 4 * 42)};
      const Floats fresh = r.floats(kRows, 84);
      machine.run(ReshapeAndCache{fresh, op.keys, op.batch});
      machine.run(ReshapeAndCache{fresh, op.values, op.batch});
      return result(machine, op);
    });
    for (const int pool : {0, 1, 4}) {
      compare(set, "latent-" + name + "-" + std::to_string(pool), [&](Machine& machine, Random& r) {
        LatentAttention attention{r.heads(19, 40),
                                  r.heads(19, 8),
                                  r.pages(storage, 1, 40, false),
                                  r.pages(floats, 1, 8, false),
                                  r.batch(),
                                  {},
                                  0.1f,
                                  r.floats(kRows, 19 * 40)};
        machine.run(ReshapeAndCache{r.floats(kRows, 40), attention.latents, attention.batch});
        if (pool) {
          const IndexerTopk op{r.heads(5, 24),
                               r.floats(kRows, 5),
                               r.pages(floats, 1, 24, true, kPageTokens / pool),
                               r.batch(),
                               20,
                               r.ints(21 * pool - 1)};
          if (pool > 1)
            machine.run(PoolAndCache{r.floats(kRows, 24), r.floats(kRows, 24), r.vector(pool * 24),
                                     r.floats(1, 2 * pool * 24), op.keys, op.batch});
          attention.topk_indices = op.out;
          machine.run(IndexedAttention{op, attention});
          return attention.out;
        }
        return result(machine, attention);
      });
    }
  }
}

void compare_the_rest(const char* set) {
  compare(set, "delta-rule", [](Machine& machine, Random& r) {
    return result(machine, DeltaRule{r.heads(2, 64), r.heads(2, 64), r.heads(2, 64), r.heads(2, 64),
                                     r.floats(kRows, 2), r.vector(2), r.vector(128), std::nullopt,
                                     r.floats(1, 2 * 64 * 64), r.batch(), r.floats(kRows, 128)});
  });
  compare(set, "causal_conv1d", [](Machine& machine, Random& r) {
    return result(machine, CausalConv1d{r.floats(kRows, 96), r.floats(4, 96), r.floats(1, 3 * 96), r.batch(),
                                        r.floats(kRows, 96)});
  });
  compare(set, "hadamard", [](Machine& machine, Random& r) {
    return result(machine, Hadamard{r.floats(kRows, 256), 128, r.floats(kRows, 256)});
  });
  compare(set, "add-norm", [](Machine& machine, Random& r) {
    const Weight weight = r.weight(Storage::kInt4, 2, 1, 32, 96);
    auto* const planes = reinterpret_cast<Plane*>(r.vector(weight.quantized_bytes(kRows) / sizeof(float)));
    const Add add{r.floats(kRows, 96), r.floats(kRows, 96), 0.5f, r.floats(kRows, 96)};
    const Norm norm{Heads::of(add.out), r.vector(96), nullptr, 1e-5f, false, r.floats(kRows, 96)};
    machine.run(FusedAddNorm{add, norm, weight, planes});
    return result(machine, Linear{Heads::of(norm.out), weight, nullptr, r.floats(kRows, 32), planes});
  });
  compare(set, "rows", [](Machine& machine, Random& r) {
    const Floats x =
        result(machine, Norm{r.heads(1, 50), r.vector(50), r.vector(50), 1e-5f, true, r.floats(kRows, 50)});
    machine.run(ApplyRotaryEmb{Heads::of(x), r.floats(kRows, 44), false});
    const Floats y = result(machine, Activate{x, Activation::kGeluTanh, r.floats(kRows, 50)});
    const Floats weights = result(
        machine, AttentionResidualWeights{{x, y}, r.vector(50), r.vector(50), 1e-5f, r.floats(kRows, 2)});
    return result(machine, WeightedSum{{x, y}, weights, r.floats(kRows, 50)});
  });
}

// Samples with every option from a shard that starts in the middle of a bitmask's byte. The result is each
// row's logprobs, with its token in place of the ids.
void compare_sampling(const char* set) {
  compare(set, "sampling", [](Machine& machine, Random& r) {
    constexpr int kWidth = 1000, kPadded = 1024, kFirstToken = 3, kMaskBytes = 126;
    const auto* const params = r.fill<SamplingParams>(kRows, [](int32_t i) {
      const bool is_random = i % 7, has_top_k = is_random && i % 2, has_min_p = is_random && i % 5 == 0;
      const int32_t options = kUsesLogprobs | (has_top_k ? kUsesTopK : 0) | (has_min_p ? kUsesMinP : 0) |
                              (is_random && i % 3 ? kUsesTopP : 0) | (i % 4 ? 0 : kUsesBias | kUsesPenalties);
      return SamplingParams{options, 1, 2,   9, 20, is_random ? 3.0f : 0, 0.4f, has_min_p ? 2 : INFINITY,
                            2,       1, 0.5f};
    });
    const int32_t* const counting = r.fill<int32_t>(kRows, [](int64_t i) { return i; });
    const SamplingBatch batch{
        counting,
        counting,
        nullptr,
        r.fill<int32_t>(kRows, [](int64_t i) { return i % 2 - 1; }),
        {static_cast<uint8_t*>(r.stored(Storage::kInt8, kMaskBytes)), 1, kMaskBytes, 0}};
    const Ints counts{r.fill<int32_t>(kRows * kWidth, [](int64_t i) { return i % 11; }), kRows, kWidth,
                      kWidth};
    const Sample sample{{r.vector(kRows * kPadded), kRows, kWidth, kPadded},
                        batch,
                        {params, r.floats(kRows, kWidth), counts},
                        {kFirstToken},
                        r.ints(1).data};
    const LmHeadSample op{r.heads(1, 32), r.weight(Storage::kFloat32, 0, 1, kWidth, 32), 0.5f, sample,
                          r.floats(kRows, kLogprobsWidth)};
    machine.run(op);
    for (int row = 0; row < kRows; ++row)
      std::fill_n(op.logprobs[row] + 1 + kTopLogprobs, kTopLogprobs, sample.out[row] / 64.0f);
    return op.logprobs;
  });
}

}  // namespace

int main(int, char** arguments) {
  compare_matmuls(arguments[1]);
  compare_attention(arguments[1]);
  compare_the_rest(arguments[1]);
  compare_sampling(arguments[1]);
}
