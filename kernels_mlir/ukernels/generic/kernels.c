// Any x86-64-v2 or 64-bit ARM CPU. Its matmuls and attention are in linalg.
#include "ops/decoded_matmul.h"
#include "ops/portable.h"
