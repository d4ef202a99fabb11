// Measures this machine's peak rates on a given number of threads: bytes read per second, and float, 8-bit
// and 4-bit multiply-adds per second. cpu.py compiles this file for the host as a shared library. Each
// measurement takes a few hundredths of a second.
#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdlib>
#include <thread>
#include <vector>

#if defined(__x86_64__)
#include <immintrin.h>
#else
#include <arm_neon.h>
#endif

namespace {

#if defined(__AVX512VNNI__)
constexpr int kBytes = 64;
#elif defined(__x86_64__)
constexpr int kBytes = 32;
#else
constexpr int kBytes = 16;
#endif
using Floats = float __attribute__((vector_size(kBytes)));
using Ints = int32_t __attribute__((vector_size(kBytes)));

// Keeps a value in a register, and hides it from the optimizer.
template <class T>
void opaque(T& x) {
#if defined(__x86_64__)
  asm volatile("" : "+v"(x));
#else
  asm volatile("" : "+w"(x));
#endif
}

#if defined(__AVX512VNNI__)
Ints dot8(Ints sums, Ints a, Ints b) {
  return (Ints)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)a, (__m512i)b);
}
Ints dot4(Ints sums, Ints a, Ints b) { return dot8(sums, a, b); }
#elif defined(__x86_64__)
Ints dot8(Ints sums, Ints a, Ints b) {
  return sums + (Ints)_mm256_madd_epi16(_mm256_maddubs_epi16((__m256i)a, (__m256i)b), _mm256_set1_epi16(1));
}
// Products of 4-bit weights can be summed in 16 bits.
Ints dot4(Ints sums, Ints a, Ints b) {
  return (Ints)_mm256_add_epi16((__m256i)sums, _mm256_maddubs_epi16((__m256i)a, (__m256i)b));
}
#else
Ints dot8(Ints sums, Ints a, Ints b) { return vdotq_s32(sums, (int8x16_t)a, (int8x16_t)b); }
Ints dot4(Ints sums, Ints a, Ints b) { return dot8(sums, a, b); }
#endif

// Runs work(thread) on each thread, and returns the total rate per second if each call does `amount` units.
template <class Work>
double rate(int threads, double amount, const Work& work) {
  const auto start = std::chrono::steady_clock::now();
  std::vector<std::thread> workers;
  for (int thread = 0; thread < threads; ++thread) workers.emplace_back(work, thread);
  for (auto& worker : workers) worker.join();
  return threads * amount / std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

// Returns the multiply-adds per second of `step`, which does `per_step` of them. Independent chains of
// accumulators hide the instructions' latency.
template <class Vector, class Step>
double arithmetic(int threads, int per_step, const Step& step) {
  constexpr int kChains = 10, kRounds = 20'000'000;
  return rate(threads, double{kRounds} * kChains * per_step, [&](int) {
    Vector sums[kChains] = {}, a = {}, b = {};
    opaque(b);
    for (int round = 0; round < kRounds; ++round) {
#pragma GCC unroll 16
      for (Vector& sum : sums) {
        opaque(a);
        sum = step(sum, a, b);
        opaque(sum);
      }
    }
  });
}

// Allocates and fills `count` vectors, on huge pages if they are available, as model weights are.
const Ints* filled(size_t count) {
  auto* const memory = static_cast<Ints*>(std::aligned_alloc(2 << 20, count * sizeof(Ints)));
#ifdef MADV_HUGEPAGE
  madvise(memory, count * sizeof(Ints), MADV_HUGEPAGE);
#endif
  std::fill_n(memory, count, Ints{} + 1);
  return memory;
}

}  // namespace

extern "C" double limit_bytes(int threads) {
  constexpr size_t kCount = (1 << 30) / sizeof(Ints);
  static const Ints* const memory = filled(kCount);
  const size_t share = kCount / threads;
  return rate(threads, share * sizeof(Ints), [&](int thread) {
    // Several streams at once keep more requests in flight than one.
    constexpr int kStreams = 4;
    Ints sum = {};
    for (size_t i = thread * share; i < thread * share + share / kStreams; ++i) {
#pragma GCC unroll 16
      for (int stream = 0; stream < kStreams; ++stream) sum += memory[i + stream * (share / kStreams)];
    }
    opaque(sum);
  });
}

extern "C" double limit_float(int threads) {
  return arithmetic<Floats>(threads, kBytes / 4, [](Floats sum, Floats a, Floats b) { return sum + a * b; });
}

extern "C" double limit_int8(int threads) {
  return arithmetic<Ints>(threads, kBytes, [](Ints sum, Ints a, Ints b) { return dot8(sum, a, b); });
}

extern "C" double limit_int4(int threads) {
  return arithmetic<Ints>(threads, kBytes, [](Ints sum, Ints a, Ints b) { return dot4(sum, a, b); });
}
