// Emulates the AVX-512 intrinsics on a processor with AVX2, using SIMDe plus four that its older releases
// lack.
#pragma once

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <immintrin.h>
#include <simde/x86/avx512.h>

#include <cstring>

namespace emulated {

template <class Whole, class Half>
Whole joined(Half low, Half high) {
  const Half halves[] = {low, high};
  Whole whole;
  std::memcpy(&whole, halves, sizeof whole);
  return whole;
}

inline __m128i low_bytes(__m512i x) {
  char bytes[16];
  for (int lane = 0; lane < 16; ++lane) bytes[lane] = reinterpret_cast<const char*>(&x)[4 * lane];
  return _mm_loadu_si128(reinterpret_cast<const __m128i*>(bytes));
}

}  // namespace emulated

#define EMULATE_BY_HALVES(Whole, convert, x) \
  emulated::joined<Whole>(convert(_mm256_castsi256_si128(x)), convert(_mm256_extracti128_si256(x, 1)))

#ifndef _mm512_cvtph_ps
#define _mm512_cvtph_ps(x) EMULATE_BY_HALVES(__m512, _mm256_cvtph_ps, x)
#endif
#ifndef _mm512_cvtepu16_epi32
#define _mm512_cvtepu16_epi32(x) EMULATE_BY_HALVES(__m512i, _mm256_cvtepu16_epi32, x)
#endif
#ifndef _mm512_cvtepi8_epi32
#define _mm512_cvtepi8_epi32(x) \
  emulated::joined<__m512i>(_mm256_cvtepi8_epi32(x), _mm256_cvtepi8_epi32(_mm_srli_si128(x, 8)))
#endif
#ifndef _mm512_cvtepi32_epi8
#define _mm512_cvtepi32_epi8(x) emulated::low_bytes(x)
#endif
