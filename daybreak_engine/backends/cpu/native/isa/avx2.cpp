// Implements the SIMD primitives for AVX2 with FMA and F16C, and compiles the kernels with them. portable.h
// and wide_groups.h specify each primitive.
#define DAYBREAK_ISA avx2
#define DAYBREAK_LANES 8
#include <immintrin.h>

#include "isa/lanes.h"

namespace daybreak::avx2 {

// These tile heights keep the accumulators within the 16 vector registers. They were tuned on Zen 3.
constexpr int kFloatRows = 6, kIntegerRows = 5, kInt16Rows = 5;
constexpr bool kUsesInt16 = true;

INLINE Vec multiply_add(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Vec max(Vec a, Vec b) { return _mm256_max_ps(a, b); }
INLINE Vec min(Vec a, Vec b) { return _mm256_min_ps(a, b); }
INLINE uint32_t true_lanes(IntVec x) { return _mm256_movemask_ps((__m256)x); }

INLINE Vec load(const BFloat16* from) {
  const __m256i shuffle = _mm256_setr_epi16(-1, 0x0100, -1, 0x0302, -1, 0x0504, -1, 0x0706,  //
                                            -1, 0x0908, -1, 0x0b0a, -1, 0x0d0c, -1, 0x0f0e);
  const __m128i halves = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from));
  return (Vec)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(halves), shuffle);
}
INLINE Vec load(const Float16* from) { return _mm256_cvtph_ps(read<__m128i>(from)); }
INLINE Vec load(const int8_t* from) {
  return to_float((IntVec)_mm256_cvtepi8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(from))));
}
INLINE uint16_t float16_bits(float x) { return _cvtss_sh(x, _MM_FROUND_TO_NEAREST_INT); }

INLINE void store_bytes(int8_t* to, IntVec x) {
  const IntVec low_bytes = (IntVec)_mm256_shuffle_epi8((__m256i)x, _mm256_set1_epi32(0x0c080400));
  write(to, low_bytes[0]);
  write(to + 4, low_bytes[4]);
}

using WeightQuads = IntVec;
using ActivationQuad = __m256i;
INLINE ActivationQuad load_quad(const void* from) { return _mm256_set1_epi32(read<int32_t>(from)); }

constexpr int kInt8Offset = 128;
INLINE WeightQuads load_int8(const uint8_t* from) { return read<WeightQuads>(from); }

INLINE WeightQuads fp4_levels(WeightQuads codes) {
  return (IntVec)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(read<__m128i>(kFp4Levels)), (__m256i)codes);
}

// Returns `sums` through an optimization barrier. This stops GCC from regrouping an unrolled chain of
// additions into a tree, which would deferred registers.
INLINE IntVec in_order(IntVec sums) {
  asm("" : "+x"(sums));
  return sums;
}

// Adds each two adjacent int16 values into one int32.
INLINE IntVec add_neighbours(__m256i x) { return (IntVec)_mm256_madd_epi16(x, _mm256_set1_epi16(1)); }

// `dot` uses vpmaddubsw, which adds two products in 16 bits and can saturate. Moving the weights' signs onto
// the activations would prevent that, but adds a fourth instruction to every three. Deferring the few pairs
// whose sum exceeds 128 in magnitude costs far less.
constexpr bool kDotSaturates = true;
INLINE uint32_t unsafe_pairs(const int8_t* activations) {
  const __m256i sums = _mm256_maddubs_epi16(_mm256_set1_epi8(1), read<__m256i>(activations));
  return _mm256_movemask_epi8(_mm256_cmpgt_epi16(_mm256_abs_epi16(sums), _mm256_set1_epi16(128)));
}

INLINE IntVec dot(IntVec sums, WeightQuads weights, ActivationQuad quad) {
  return in_order(sums + add_neighbours(_mm256_maddubs_epi16((__m256i)weights, quad)));
}

// A whole group's products with 4-bit weights fit in 16 bits. So each output has two int16 accumulators, one
// for inputs 0 and 1 modulo 4 and one for inputs 2 and 3, and the result here packs both initial values.
INLINE int32_t group_start(const int8_t* activations, int offset) {
  const __m256i pairs = _mm256_maddubs_epi16(_mm256_set1_epi8(offset), read<__m256i>(activations));
  __m128i sums = _mm_add_epi16(_mm256_castsi256_si128(pairs), _mm256_extracti128_si256(pairs, 1));
  sums = _mm_add_epi16(sums, _mm_srli_si128(sums, 8));
  sums = _mm_add_epi16(sums, _mm_srli_si128(sums, 4));
  return _mm_cvtsi128_si32(_mm_sub_epi16(_mm_setzero_si128(), sums));
}
INLINE IntVec group_begin(const int32_t* start) { return (IntVec)_mm256_set1_epi32(*start); }
INLINE IntVec group_dot(IntVec sums, WeightQuads weights, ActivationQuad quad) {
  return in_order((IntVec)_mm256_add_epi16((__m256i)sums, _mm256_maddubs_epi16((__m256i)weights, quad)));
}
INLINE IntVec group_end(IntVec sums) { return add_neighbours((__m256i)sums); }

INLINE void store_int16(int8_t* row, int64_t first, IntVec x) {
  const auto halves = _mm256_permutevar8x32_epi32((__m256i)x, _mm256_setr_epi32(0, 2, 4, 6, 1, 3, 5, 7));
  write(row + 2 * first,
        _mm_packs_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1)));
}
INLINE IntVec int16_dot(IntVec sums, IntVec weights, ActivationQuad pair) {
  return in_order(sums + (IntVec)_mm256_madd_epi16((__m256i)weights, pair));
}

}  // namespace daybreak::avx2

#include "kernels/execute.h"
