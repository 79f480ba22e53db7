// Stores the entries that shared/entries.h describes.
#pragma once
#include "shared/entries.h"

// A token that completes its pool stores its key and, if it `has_values`, its value after that.
MICROKERNEL(store_entries, PAGES(INOUT), Size bits, Size T, Size D, const float keys[T][kv_heads][D], Size V,
            const float values[T][kv_heads][V], bool has_values, Size pool, Size layer, BATCH(T),
            GRID(kv_head, kv_heads), GRID(token, T)) {
  const Size position = position_of(OWN_BATCH, token);
  if ((position + 1) % pool) return;
  const Entries entries = OWN_ENTRIES(sequence_of(OWN_BATCH, token), kv_head);
  uint16_t* entry = (uint16_t*)entry_at(&entries, position / pool);
  ROLLED for (Size at = 0; at < D + has_values * V; at += 16) {
    *(u16x16*)(entry + at) =
        to_cached(bits, load_16(at < D ? &keys[token][kv_head][at] : &values[token][kv_head][at - D]));
  }
}
