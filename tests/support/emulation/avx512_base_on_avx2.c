#include "avx512_stand_ins.h"
// The stand-ins must come first.
#include "avx512-base/kernels.c"
