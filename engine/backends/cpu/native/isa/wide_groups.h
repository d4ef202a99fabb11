// The steps for a group of 4-bit weights, for instruction sets whose `dot` sums in 32 bits anyway.
#pragma once

namespace daybreak::DAYBREAK_ISA {

// A group is summed from a start word, which takes away the codes' offset.
INLINE int32_t group_start(const int8_t* activations, int offset) {
  int32_t sum = 0;
  for (int k = 0; k < 32; ++k) sum += activations[k];
  return -offset * sum;
}
INLINE IntVec group_begin(const int32_t* start) { return IntVec{} + *start; }
INLINE IntVec group_dot(IntVec sums, WeightQuads weights, ActivationQuad quad) {
  return dot(sums, weights, quad);
}
INLINE IntVec group_end(IntVec sums) { return sums; }

}  // namespace daybreak::DAYBREAK_ISA
