// All that a microkernel includes: the macros that declare it, and portable vectors.
//
// A microkernel's parameter list is its only declaration. ktiree/compiler/declarations.py reads it, and
// generates the dispatch and the MLIR function that calls it. docs/microkernels.md has the rules.
#pragma once
#include <stdbool.h>

#include "shared/wide_vectors.h"

// The compiler driver defines this to read the declarations, with all other macros expanded.
#ifndef KTIREE_READING_DECLARATIONS
// Defines the code of one workgroup.
#define MICROKERNEL(name, ...) void ktiree_##name(__VA_ARGS__)

// An array is an input if it is const, and otherwise has one of these marks.
#define OUT      // A result.
#define INOUT    // An operand that is updated in place, and is a result too.
#define SCRATCH  // Memory that only this dispatch uses.

// A size that is computed once, before the dispatch.
#define LET(name, value) Size name
// An axis of the grid, with `count` workgroups. The first axis runs fastest.
#define GRID(index, count) Size index
// The number of the worker that runs this workgroup.
#define WORKER(name) Size name
// 1 if the worker will not go on with the next workgroup on the first axis, whose weights it then need not prefetch.
// The executor takes the microkernels with this parameter for matmuls.
#define LAST_OF_RUN(name) Size name
// A number that is fixed when the module is rendered, so that the code for other values is dropped.
#define MODULE_CONSTANT(name) Size name
// A function of ops/callbacks.mlir, to be called through `apply`.
#define ELEMENTWISE(name) Elementwise* name
#endif

// Replaces the first operand with the result. `choice` selects among several functions, if there are several.
typedef void Elementwise(f32x16* operands, Size choice);

INLINE f32x16 apply(Elementwise* function, f32x16 values) {
  _Alignas(CACHE_LINE) f32x16 operand = values;
  function(&operand, 0);
  return operand;
}

INLINE f32x32 apply_32(Elementwise* function, f32x32 values) {
  return joined(apply(function, values.lo), apply(function, values.hi));
}

INLINE float apply_1(Elementwise* function, float value) { return apply(function, value)[0]; }

// Turns a loaded id into an index that is safe to use. A negative id also becomes `last`.
INLINE Size clamped(int64_t id, Size last) { return (uint64_t)id < (uint64_t)last ? id : last; }

// Loops `index` over a workgroup's share of `total` items, if every workgroup takes `each`.
#define FOR_SHARE(index, workgroup, each, total) \
  ROLLED for (Size index = (workgroup) * (each); index < min(((workgroup) + 1) * (each), total); ++index)
