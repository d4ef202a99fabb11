// The steps for a group of weights, for instruction sets whose `dot` sums in 32 bits anyway.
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

// Writes a row's 16-bit activations from number `first` on. Of each eight, the even ones come first.
INLINE void store_words(int8_t* row, int64_t first, IntVec x) {
  for (int64_t i = first; i < first + kLanes; ++i)
    write(row + 2 * (i / 8 * 8 + i % 2 * 4 + i % 8 / 2), static_cast<int16_t>(x[i - first]));
}

// Two signed 16-bit weights for each lane's output, and the two activations that they meet.
INLINE IntVec word_dot(IntVec sums, IntVec weights, ActivationQuad pair) {
  return sums + (weights << 16 >> 16) * read<int16_t>(&pair) + (weights >> 16) * (read<int32_t>(&pair) >> 16);
}

}  // namespace daybreak::DAYBREAK_ISA
