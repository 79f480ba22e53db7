// How a token finds its recurrent state.
//
// A token reads the state in the first of its two slots, and leaves the next state in the second, which may
// be the same. So a step can keep a snapshot after any token at no cost, and a token's arithmetic is the same
// wherever steps begin and end.
#pragma once
#include "ktiree.h"

// The parameters of a scan. Its part of each slot begins at `offset`, and sequence b has the tokens from
// starts[b] up to starts[b + 1].
#define STATES                                                                                                       \
  Size slot_count, Size slot_size, INOUT float states[slot_count][slot_size], Size offset, const int64_t slots[][2], \
      Size start_count, const int64_t starts[start_count]
// The axis of a scan's grid that gives each sequence a workgroup.
#define EACH_SEQUENCE GRID(sequence, start_count - 1)

// These three are for the body of a microkernel with those parameters.
#define FOR_OWN_TOKENS(token, T)                                                                         \
  ROLLED for (Size token = clamped(starts[sequence], T), token##_end = clamped(starts[sequence + 1], T); \
              token < token##_end; ++token)
#define OLD_STATE(token) (states[clamped(slots[token][0], slot_count - 1)] + offset)
#define NEW_STATE(token) (states[clamped(slots[token][1], slot_count - 1)] + offset)
