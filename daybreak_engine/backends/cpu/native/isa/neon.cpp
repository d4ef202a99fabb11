// Implements the SIMD primitives for NEON with the dot-product extension, and compiles the kernels with them.
// portable.h specifies each primitive.
#define DAYBREAK_ISA neon
#define DAYBREAK_LANES 4
#include <arm_neon.h>

#include "isa/lanes.h"

namespace daybreak::neon {

// A panel is four registers wide. These tile heights keep the accumulators within the 32 vector registers.
constexpr int kFloatRows = 6, kIntegerRows = 4;
// `dot` on two byte planes is as fast as any 16-bit multiply, so the int16 microkernels are never called.
constexpr bool kUsesInt16 = false;
constexpr int kInt16Rows = 1;

INLINE Vec multiply_add(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }
INLINE Vec max(Vec a, Vec b) { return vmaxq_f32(a, b); }
INLINE Vec min(Vec a, Vec b) { return vminq_f32(a, b); }
INLINE uint32_t true_lanes(IntVec x) { return vaddvq_s32(x & IntVec{1, 2, 4, 8}); }

INLINE Vec load(const BFloat16* from) { return (Vec)vshll_n_u16(read<uint16x4_t>(from), 16); }
INLINE Vec load(const Float16* from) { return vcvt_f32_f16(read<float16x4_t>(from)); }
INLINE Vec load(const int8_t* from) {
  return to_float(vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_s32(vdup_n_s32(read<int32_t>(from)))))));
}
INLINE uint16_t float16_bits(float x) {
  const auto half = static_cast<float16_t>(x);
  return read<uint16_t>(&half);
}

INLINE void store_bytes(int8_t* to, IntVec x) {
  const int16x4_t halves = vmovn_s32(x);
  write(to, vget_lane_s32(vreinterpret_s32_s8(vmovn_s16(vcombine_s16(halves, halves))), 0));
}

using WeightQuads = IntVec;
using ActivationQuad = int8x16_t;
INLINE ActivationQuad load_quad(const void* from) { return (int8x16_t)vdupq_n_s32(read<int32_t>(from)); }

// sdot takes signed weights, so `load_int8` removes the stored offset of 128.
constexpr int kInt8Offset = 0;
INLINE WeightQuads load_int8(const uint8_t* from) {
  return (IntVec)veorq_u8(vld1q_u8(from), vdupq_n_u8(0x80));
}

INLINE WeightQuads fp4_levels(WeightQuads codes) {
  return (IntVec)vqtbl1q_u8(vld1q_u8(kFp4Levels), (uint8x16_t)codes);
}

constexpr bool kDotSaturates = false;
INLINE uint32_t unsafe_pairs(const int8_t*) { return 0; }

INLINE IntVec dot(IntVec sums, WeightQuads weights, ActivationQuad quad) {
  return vdotq_s32(sums, (int8x16_t)weights, quad);
}

}  // namespace daybreak::neon

#include "isa/wide_groups.h"
#include "kernels/execute.h"
