// A cache of entries holds one row of 16-bit floats for each `pool` tokens, in the page of the last of them. Attention
// reads pages that are gathered from such rows.
#pragma once
#include "shared/paging.h"

// One sequence's entries, in one layer and KV head. Each has `channels`, and a block has `block_size` words.
typedef struct {
  Batch batch;
  const uint16_t* first_block;
  Size sequence, pool, channels, block_size;
} Entries;

// The `Entries` of a microkernel that has the parameters `PAGES`, `BATCH`, `layer` and `pool`.
#define OWN_ENTRIES(sequence, kv_head)                                                                          \
  (Entries) {                                                                                                   \
    OWN_BATCH, pages[layer][0][kv_head], sequence, pool, page_size / ceil_div(BLOCK, pool), kv_heads* page_size \
  }

INLINE const uint16_t* entry_at(const Entries* all, Size entry) {
  const uint64_t last_token = (entry + 1) * all->pool - 1;
  return all->first_block + block_of(all->batch, all->sequence, last_token / BLOCK) * all->block_size +
         (uint32_t)(last_token % BLOCK) / (uint32_t)all->pool * all->channels;
}

// The entries that a token attends to, of those `seen`. Each of its `selected` indices stands for `span` entries, and
// the entries after the last whole span are always taken. With a `span` of 0, it takes all.
typedef struct {
  const int64_t* selected;
  Size most, span, seen;
} Selection;

// The most pages that one token's selection fills, with a block table of `M` pages.
#define SELECTED_PAGES(most, span, M, pool) \
  min(choose(span, ceil_div((most + 1) * span - 1, BLOCK), M), ceil_div(M, pool))

INLINE Size selected_count(Selection s) { return s.seen - (s.span ? max(s.seen / s.span - s.most, 0) * s.span : 0); }

INLINE Size selected_entry(Selection s, Size rank) {
  if (!s.span) return rank;
  const Size spans = s.seen / s.span, choice = rank / s.span;
  const Size first = choice < min(spans, s.most) ? clamped(s.selected[choice], spans) : spans;
  return min(first * s.span + rank % s.span, s.seen - 1);
}

// Copies eight entries to the places from `place` on in a page, whose keys have their tokens innermost. Meanwhile it
// prefetches the next eight.
INLINE void copy_eight_entries(const uint16_t* const entries[16], Size D, Size V, Size place, uint16_t* page) {
  ROLLED for (int i = 0; i < 8; ++i) {
    uint16_t* value = page + D * BLOCK + (place + i) * V;
    for (Size at = 0; at < V; at += 16) *(u16x16*)(value + at) = *(const u16x16*)(entries[i] + D + at);
  }
  ROLLED for (Size channel = 0; channel < D; channel += 8) {
    u16x8 square[8], next[8];
    UNROLL for (int i = 0; i < 2; ++i)
      prefetch(entries[8 + channel / 4 % 8 + i] + channel / 32 * 32, 1);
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

// Fills page `number` of a selection, whose keys have `D` channels. The last entry fills up the rest of its page.
static void gather_page(const Entries* all, const Selection* selection, Size number, Size D, uint16_t* page) {
  const Size count = selected_count(*selection);
  if (number * BLOCK >= count) return;
  const uint16_t* entries[BLOCK + 8];
  ROLLED for (int i = 0; i < BLOCK + 8; ++i)
    entries[i] = entry_at(all, selected_entry(*selection, min(number * BLOCK + i, count - 1)));
  ROLLED for (Size place = 0; place < BLOCK; place += 8)
    copy_eight_entries(entries + place, D, all->channels - D, place, page);
}
