// What this machine can do at best, on all its cores: bytes read and multiply-adds a second.
// kernels.py builds it for the host, and reads one "name value" from each line.
#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdio>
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

// The best of a few runs in which each thread does work(thread), which is worth `amount`.
template <class Work>
void report(const char* name, int threads, double amount, const Work& work) {
  double best = 0;
  for (int run = 0; run < 7; ++run) {
    const auto start = std::chrono::steady_clock::now();
    std::vector<std::thread> workers;
    for (int thread = 0; thread < threads; ++thread) workers.emplace_back(work, thread);
    for (auto& worker : workers) worker.join();
    const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
    best = std::max(best, threads * amount / seconds.count());
  }
  std::printf("%s %g\n", name, best);
}

template <class Vector, class Step>
void report_arithmetic(const char* name, int threads, int per_step, const Step& step) {
  constexpr int kChains = 10, kRounds = 20'000'000;
  report(name, threads, double{kRounds} * kChains * per_step, [&](int) {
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

}  // namespace

int main(int, char** arguments) {
  const int threads = std::atoi(arguments[1]);
  const size_t share = (1 << 30) / sizeof(Ints) / threads;
  const std::vector<Ints> memory(share * threads, Ints{} + 1);
  report("bytes", threads, share * sizeof(Ints), [&](int thread) {
    // Several streams at once keep more requests in flight than one.
    constexpr int kStreams = 4;
    Ints sum = {};
    for (size_t i = thread * share; i < thread * share + share / kStreams; ++i) {
#pragma GCC unroll 16
      for (int stream = 0; stream < kStreams; ++stream) sum += memory[i + stream * (share / kStreams)];
    }
    opaque(sum);
  });
  report_arithmetic<Floats>("float", threads, kBytes / 4,
                            [](Floats sum, Floats a, Floats b) { return sum + a * b; });
  report_arithmetic<Ints>("int8", threads, kBytes, [](Ints sum, Ints a, Ints b) { return dot8(sum, a, b); });
  report_arithmetic<Ints>("int4", threads, kBytes, [](Ints sum, Ints a, Ints b) { return dot4(sum, a, b); });
}
