// Implements the primitives that accumulate one quantization group, for the instruction sets whose `dot`
// accumulates in 32 bits: all but AVX2, which has its own.
//
// A microkernel calls `group_begin`, then `group_dot` for each quad of the group, and then `group_end`, which
// returns each output's int32 sum.
#pragma once

namespace daybreak::DAYBREAK_ISA {

// Returns the initial accumulator value for a group of 32 activations, in the form that `group_begin` takes.
// Weight codes are stored with `offset` added, and starting at -offset * sum(activations) cancels that.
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

// Writes the lanes of `x` as a row's int16 activations, from index `first` on. Within each eight, the even
// indices come first, to match the order in which int16_tiles.h extracts the weights.
INLINE void store_int16(int8_t* row, int64_t first, IntVec x) {
  for (int64_t i = first; i < first + kLanes; ++i)
    write(row + 2 * (i / 8 * 8 + i % 2 * 4 + i % 8 / 2), static_cast<int16_t>(x[i - first]));
}

// Adds to each lane of `sums` the dot product of that lane's two int16 weights with two int16 activations.
INLINE IntVec int16_dot(IntVec sums, IntVec weights, ActivationQuad pair) {
  return sums + (weights << 16 >> 16) * read<int16_t>(&pair) + (weights >> 16) * (read<int32_t>(&pair) >> 16);
}

}  // namespace daybreak::DAYBREAK_ISA
