// Has Linux read the chosen experts from the disk, all at once. The matmuls' page faults would wait for one page
// after another.
#pragma once
#include "shared/layouts.h"
#include "shared/system_calls.h"

enum { MADV_WILLNEED = 3 };
enum { ADVISED_BYTES = 1 << 17 };  // Linux cuts longer advice short at the disk's read-ahead limit, by default this.

static void advise_reading(const void* array, Size expert, Size bytes_each) {
  const uintptr_t start = (uintptr_t)array + expert * bytes_each, end = start + bytes_each;
#ifdef __aarch64__
  const uintptr_t page = 1 << 16;  // The largest that ARM has.
#else
  const uintptr_t page = 4096;
#endif
  ROLLED for (uintptr_t at = start & -page; at < end; at += ADVISED_BYTES)
    system_call(MADVISE, (const void*)at, min(end - at, ADVISED_BYTES), MADV_WILLNEED);
}

#define READ_AHEAD(w)                                     \
  advise_reading(w##_scales, expert, sizeof *w##_scales); \
  advise_reading(w##_codes, expert, sizeof *w##_codes)

// Leaves `ids` as they are; updating them only puts this before the matmuls. Unless the weights are paged, it has no
// workgroups. With few routes, a workgroup takes one of them, and otherwise an expert that may have some.
MICROKERNEL(read_ahead, Size T, Size k, INOUT int64_t ids[T][k], WEIGHT(gate), WEIGHT(up), WEIGHT(down), Size is_paged,
            GRID(place, is_paged * min(T * k, up_experts))) {
  const Size routes = T * k, expert = routes <= up_experts ? clamped((*ids)[place], up_experts - 1) : place;
  bool is_chosen = false;
  ROLLED for (Size route = 0; route < routes && !is_chosen; ++route)
    is_chosen = (*ids)[route] == expert;
  if (!is_chosen) return;
  READ_AHEAD(gate);
  READ_AHEAD(up);
  READ_AHEAD(down);
}
