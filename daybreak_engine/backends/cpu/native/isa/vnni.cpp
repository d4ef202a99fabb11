// Implements the SIMD primitives for AVX-512 with VNNI, and compiles the kernels with them. portable.h
// specifies each primitive.
#define DAYBREAK_ISA vnni
#define DAYBREAK_LANES 16
#ifndef DAYBREAK_EMULATED  // A test supplies the intrinsics on a processor that lacks them.
#include <immintrin.h>
#endif

#include "isa/lanes.h"

namespace daybreak::vnni {

// A panel is only one register wide, so a tile needs this many rows to hide the latency of a multiply-add.
constexpr int kFloatRows = 12, kIntegerRows = 10;
// `dot` on two byte planes is as fast as any 16-bit multiply, so the int16 microkernels are never called.
constexpr bool kUsesInt16 = false;
constexpr int kInt16Rows = 1;

INLINE Vec multiply_add(Vec a, Vec b, Vec c) { return (Vec)_mm512_fmadd_ps((__m512)a, (__m512)b, (__m512)c); }
INLINE Vec max(Vec a, Vec b) { return a > b ? a : b; }
INLINE Vec min(Vec a, Vec b) { return a < b ? a : b; }
INLINE uint32_t true_lanes(IntVec x) { return _mm512_test_epi32_mask((__m512i)x, (__m512i)x); }

INLINE Vec load(const BFloat16* from) {
  return (Vec)((IntVec)_mm512_cvtepu16_epi32(read<__m256i>(from)) << 16);
}
INLINE Vec load(const Float16* from) { return (Vec)_mm512_cvtph_ps(read<__m256i>(from)); }
INLINE Vec load(const int8_t* from) { return to_float((IntVec)_mm512_cvtepi8_epi32(read<__m128i>(from))); }
INLINE uint16_t float16_bits(float x) { return _cvtss_sh(x, _MM_FROUND_TO_NEAREST_INT); }

INLINE void store_bytes(int8_t* to, IntVec x) { write(to, _mm512_cvtepi32_epi8((__m512i)x)); }

using WeightQuads = IntVec;
using ActivationQuad = __m512i;
INLINE ActivationQuad load_quad(const void* from) { return _mm512_set1_epi32(read<int32_t>(from)); }

constexpr int kInt8Offset = 128;
INLINE WeightQuads load_int8(const uint8_t* from) { return read<WeightQuads>(from); }

INLINE WeightQuads fp4_levels(WeightQuads codes) {
  return (IntVec)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(read<__m128i>(kFp4Levels)), (__m512i)codes);
}

constexpr bool kDotSaturates = false;
INLINE uint32_t unsafe_pairs(const int8_t*) { return 0; }

INLINE IntVec dot(IntVec sums, WeightQuads weights, ActivationQuad quad) {
  return (IntVec)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)weights, quad);
}

}  // namespace daybreak::vnni

#include "isa/wide_groups.h"
#include "kernels/execute.h"
