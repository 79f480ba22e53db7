// A place where workers spin until all have finished a phase. Otherwise IREE would put them to sleep after 10
// us, and wake them one by one. Each device loads its own copy of the state.
#pragma once
#include "shared/vector.h"

enum { PHASES_SKIPPED = 64 };  // After a wait in vain, as the missing worker may have lost its core.

// At the start of a step, IREE wakes the workers in turn, which takes about 5 us for each.
INLINE uint64_t patience_microseconds(uint64_t workers) { return 300 + 10 * workers; }

#ifdef __aarch64__
INLINE uint64_t ticks(void) { return __builtin_arm_rsr64("cntvct_el0"); }
INLINE uint64_t ticks_per_second(void) { return __builtin_arm_rsr64("cntfrq_el0"); }
INLINE void relax(void) { __builtin_arm_yield(); }
#else
INLINE uint64_t ticks(void) { return __builtin_ia32_rdtsc(); }
INLINE uint64_t ticks_per_second(void) { return 2500000000; }  // Near enough.
INLINE void relax(void) { __builtin_ia32_pause(); }
#endif

static struct {
  _Alignas(2 * CACHE_LINE) uint64_t arrivals;
  _Alignas(2 * CACHE_LINE) uint64_t first_unfinished, first_awaited;  // Phases, counted from the first call.
} meeting;

// Each phase ends with one call for each of the `workers`. No result depends on whether they meet.
int ktiree_rendezvous(int64_t workers) {
  const uint64_t ticket = __atomic_fetch_add(&meeting.arrivals, 1, __ATOMIC_RELAXED), phase = ticket / workers;
  if (ticket % workers == workers - 1) __atomic_store_n(&meeting.first_unfinished, phase + 1, __ATOMIC_RELAXED);
  const uint64_t start = ticks(), patience = ticks_per_second() * patience_microseconds(workers) / 1000000;
  while (__atomic_load_n(&meeting.first_unfinished, __ATOMIC_RELAXED) <= phase &&
         __atomic_load_n(&meeting.first_awaited, __ATOMIC_RELAXED) <= phase) {
    if (ticks() - start > patience) __atomic_store_n(&meeting.first_awaited, phase + PHASES_SKIPPED, __ATOMIC_RELAXED);
    relax();
  }
  return 0;
}
