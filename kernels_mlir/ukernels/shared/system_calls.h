// Calls Linux directly, since a module has no C library. The fourth argument is 0, and the result is dropped.
#pragma once
#include "ktiree.h"

#ifdef __aarch64__
enum { FUTEX = 98, MADVISE = 233 };
INLINE void system_call(int64_t which, const void* first, int64_t second, int64_t third) {
  register int64_t number __asm__("x8") = which, x0 __asm__("x0") = (int64_t)first, x1 __asm__("x1") = second,
                          x2 __asm__("x2") = third, x3 __asm__("x3") = 0;
  __asm__ volatile("svc 0" : "+r"(x0) : "r"(number), "r"(x1), "r"(x2), "r"(x3) : "memory");
}
#else
enum { FUTEX = 202, MADVISE = 28 };
INLINE void system_call(int64_t which, const void* first, int64_t second, int64_t third) {
  register int64_t fourth __asm__("r10") = 0;
  __asm__ volatile("syscall" : "+a"(which) : "D"(first), "S"(second), "d"(third), "r"(fourth) : "rcx", "r11", "memory");
}
#endif
