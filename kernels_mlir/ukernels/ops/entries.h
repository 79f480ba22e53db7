// Stores entries, and gathers them into pages that attention can read. shared/paging.h says what an entry is.
#pragma once
#include "shared/paging.h"

// A token that completes its pool stores its key and, if it `has_values`, its value after that.
MICROKERNEL(store_entries, PAGES(INOUT), Size bits, Size T, Size D, const float keys[T][kv_heads][D], Size V,
            const float values[T][kv_heads][V], bool has_values, Size pool, Size layer, BATCH(T),
            GRID(kv_head, kv_heads), GRID(token, T)) {
  const Batch batch = OWN_BATCH;
  const Size position = position_of(batch, token), channels = D + has_values * V;
  if ((position + 1) % pool) return;
  uint16_t* entry = pages[layer][0][kv_head] + entry_offset(batch, sequence_of(batch, token), position / pool, pool,
                                                            channels, kv_heads * page_size);
  ROLLED for (Size at = 0; at < channels; at += 16) {
    *(u16x16*)(entry + at) =
        to_cached(bits, load_16(at < D ? &keys[token][kv_head][at] : &values[token][kv_head][at - D]));
  }
}

// Copies eight entries to the places from `place` on in a page, whose keys have their tokens innermost.
static void copy_eight_entries(const uint16_t* const entries[8], Size D, Size V, Size place, uint16_t* page) {
  ROLLED for (int i = 0; i < 8; ++i) {
    uint16_t* value = page + D * BLOCK + (place + i) * V;
    for (Size at = 0; at < V; at += 16) *(u16x16*)(value + at) = *(const u16x16*)(entries[i] + D + at);
  }
  ROLLED for (Size channel = 0; channel < D; channel += 8) {
    u16x8 square[8], next[8];
    UNROLL for (int i = 0; i < 8; ++i)
      square[i] = *(const u16x8*)(entries[i] + channel);
    UNROLL for (int round = 0; round < 3; ++round) {  // Three perfect shuffles are a transposition.
      UNROLL for (int i = 0; i < 4; ++i) {
        next[2 * i] = __builtin_shufflevector(square[i], square[i + 4], 0, 8, 1, 9, 2, 10, 3, 11);
        next[2 * i + 1] = __builtin_shufflevector(square[i], square[i + 4], 4, 12, 5, 13, 6, 14, 7, 15);
      }
      UNROLL for (int i = 0; i < 8; ++i)
        square[i] = next[i];
    }
    UNROLL for (int i = 0; i < 8; ++i)
      *(u16x8*)(page + (channel + i) * BLOCK + place) = square[i];
  }
}

// The parameters of a gather, from entries with `D` channels of a key and `V` of a value. Its results are a
// cache of one layer, in which each of the `owners` has `P` pages, and a batch for that cache. A workgroup
// fills one head of one page. The last entry fills up the rest of its page.
#define GATHERING(owners, most_pages)                                                                    \
  PAGES(const), Size layer, Size T, BATCH(T), Size pool, Size D, Size V, LET(P, most_pages),             \
      OUT uint16_t gathered[1][owners * P][kv_heads][(D + V) * BLOCK], OUT int64_t own_sequences[T],     \
      OUT int64_t own_positions[T], OUT int64_t own_tables[owners][P], GRID(page_and_head, P* kv_heads), \
      GRID(owner, owners)

// Each token owns the entries that it selected. A choice stands for `span` entries, and the entries after the
// last whole span are always taken.
MICROKERNEL(gather_selected, Size most, const int64_t selected[][most], Size span,
            GATHERING(T, min(ceil_div((most + 1) * span - 1, BLOCK), ceil_div(M, pool)))) {
  const Batch batch = OWN_BATCH;
  const Size page = page_and_head / kv_heads, kv_head = page_and_head % kv_heads, sequence = sequence_of(batch, owner);
  const Size seen = (position_of(batch, owner) + 1) / pool, spans = seen / span, kept = min(spans, most);
  const Size count = seen - (spans - kept) * span;
  own_tables[owner][page] = owner * P + page;
  if (page_and_head == 0) own_sequences[owner] = owner, own_positions[owner] = count - 1;
  ROLLED for (Size place = 0; place < BLOCK && page * BLOCK < count; place += 8) {
    const uint16_t* entries[8];
    ROLLED for (int i = 0; i < 8; ++i) {
      const Size rank = min(page * BLOCK + place + i, count - 1), choice = rank / span;
      const Size entry = (choice < kept ? clamped(selected[owner][choice], spans) : spans) * span + rank % span;
      entries[i] = pages[layer][0][kv_head] +
                   entry_offset(batch, sequence, min(entry, seen - 1), pool, D + V, kv_heads * page_size);
    }
    copy_eight_entries(entries, D, V, place, gathered[0][owner * P + page][kv_head]);
  }
}

// Each sequence owns all its entries. Sequence b has the tokens from starts[b] up to starts[b + 1].
MICROKERNEL(gather_all, const int64_t starts[], GATHERING(B, ceil_div(M, pool))) {
  const Batch batch = OWN_BATCH;
  const Size page = page_and_head / kv_heads, kv_head = page_and_head % kv_heads;
  const Size last_token = max(clamped(starts[owner + 1], T), 1) - 1, sequence = sequence_of(batch, last_token);
  const Size last_position = position_of(batch, last_token), count = (last_position + 1) / pool;
  own_tables[owner][page] = owner * P + page;
  ROLLED for (Size token = clamped(starts[owner], T); page_and_head == 0 && token <= last_token; ++token) {
    own_sequences[token] = owner, own_positions[token] = (clamped(positions[token], last_position) + 1) / pool - 1;
  }
  ROLLED for (Size place = 0; place < BLOCK && page * BLOCK < count; place += 8) {
    const uint16_t* entries[8];
    ROLLED for (int i = 0; i < 8; ++i) {
      const Size entry = min(page * BLOCK + place + i, count - 1);
      entries[i] = pages[layer][0][kv_head] + entry_offset(batch, sequence, entry, pool, D + V, kv_heads * page_size);
    }
    copy_eight_entries(entries, D, V, place, gathered[0][owner * P + page][kv_head]);
  }
}
