// Compiles the kernels with the portable SIMD primitives, for any processor.
#define DAYBREAK_ISA portable
#include "isa/portable.h"

#include "kernels/execute.h"
