// Records what each worker runs, and when, for ktiree/runtime/profiler.py.
#pragma once
#include "executor/commands.h"
#include "executor/waiting.h"

#define RECORDED_BINDINGS 8
#define SPAN_WORDS 18

// Consecutive workgroups of one command. A worker's first span holds only the `count` of all its spans.
typedef struct {
  const char* name;
  const Phase* phase;
  const Command* command;
  Size is_serial, width, workgroups, first, count, start, end;
  const uint8_t* bindings[RECORDED_BINDINGS];
} TimedSpan;
_Static_assert(sizeof(TimedSpan) == SPAN_WORDS * sizeof(int64_t), "its size is wrong");

static struct {
  TimedSpan* spans;  // [workers][capacity]
  Size workers, capacity;
} timeline;

// Records all later calls in `spans` or, if each worker has room for only its count, stops. The first `start` gets the
// time, by which the caller can turn ticks into seconds.
MICROKERNEL(note_timeline, Size workers, Size capacity, INOUT int64_t spans[workers][capacity][SPAN_WORDS]) {
  timeline.spans = (TimedSpan*)spans, timeline.capacity = capacity, timeline.workers = capacity > 1 ? workers : 0;
  timeline.spans->start = ticks();
}

INLINE bool is_recorded(Size worker) { return worker < timeline.workers; }

// Spans beyond the capacity are only counted.
static void record_span(Size worker, const Phase* phase, const Dispatch* dispatch, bool is_serial, Size first,
                        Size count, Size start) {
  TimedSpan *own = timeline.spans + worker * timeline.capacity, *span = own + min(own->count, timeline.capacity - 1);
  if (span->command == dispatch->command && (span->first + span->count == first || first + count == span->first)) {
    span->first = min(span->first, first), span->count += count, span->end = ticks();
    return;
  }
  const DispatchState* state = &dispatch->state;
  span = own + min(++own->count, timeline.capacity - 1);
  span->name = dispatch->name, span->phase = phase, span->command = dispatch->command, span->is_serial = is_serial;
  span->width = state->count_x, span->workgroups = span->width * state->count_y * state->count_z;
  span->first = first, span->count = count, span->start = start, span->end = ticks();
  ROLLED for (Size i = 0; i < RECORDED_BINDINGS; ++i)
    span->bindings[i] = i < state->binding_count ? dispatch->bindings[i] : 0;
}
