// The kernels over the portable inner steps.
#define DAYBREAK_ISA portable
#include "isa/portable.h"

#include "kernels/execute.h"
