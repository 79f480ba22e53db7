// The clock, and how a worker waits for a number to grow: it spins at first, and then sleeps.
#pragma once
#include "shared/system_calls.h"

enum { FUTEX_WAIT_PRIVATE = 128, FUTEX_WAKE_PRIVATE = 129 };

#ifdef __aarch64__
INLINE uint64_t ticks(void) { return __builtin_arm_rsr64("cntvct_el0"); }
INLINE uint64_t ticks_in(uint64_t microseconds) { return __builtin_arm_rsr64("cntfrq_el0") * microseconds / 1000000; }
INLINE void relax(void) { __builtin_arm_yield(); }
#else
INLINE uint64_t ticks(void) { return __builtin_ia32_rdtsc(); }
INLINE uint64_t ticks_in(uint64_t microseconds) { return 2500 * microseconds; }  // Near enough.
INLINE void relax(void) { __builtin_ia32_pause(); }
#endif

INLINE void futex(uint32_t* word, int64_t operation, int64_t value) { system_call(FUTEX, word, operation, value); }

// A number that only grows. Its lowest bit is set while somebody sleeps on it.
typedef uint32_t Signal;

INLINE Size signalled(const Signal* signal) { return __atomic_load_n(signal, __ATOMIC_ACQUIRE) >> 1; }

INLINE void signal_value(Signal* signal, Size value) {
  if (__atomic_exchange_n(signal, value << 1, __ATOMIC_RELEASE) & 1) futex(signal, FUTEX_WAKE_PRIVATE, INT32_MAX);
}

// Tells whether the signal exceeds `value` within so many microseconds.
INLINE bool spin_until_above(const Signal* signal, Size value, uint64_t microseconds) {
  ROLLED for (const uint64_t start = ticks(); signalled(signal) <= value; relax()) {
    if (ticks() - start > ticks_in(microseconds)) return false;
  }
  return true;
}

INLINE void sleep_until_above(Signal* signal, Size value) {
  ROLLED for (Signal seen; (seen = __atomic_load_n(signal, __ATOMIC_RELAXED)) >> 1 <= value;) {
    if (seen & 1 || __atomic_compare_exchange_n(signal, &seen, seen | 1, 0, __ATOMIC_RELAXED, __ATOMIC_RELAXED))
      futex(signal, FUTEX_WAIT_PRIVATE, seen | 1);
  }
}
