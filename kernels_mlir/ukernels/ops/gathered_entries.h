// For the generic target, whose attention in linalg reads only whole pages.
#pragma once
#include "shared/entries.h"

// Gathers each token's selection of entries, whose keys have `D` channels. The results are a cache of one layer, in
// which each token has `P` pages of its own, and a batch for that cache. A workgroup fills one head of one page.
MICROKERNEL(gather_entries, PAGES(const), Size layer, Size T, BATCH(T), Size selections, Size streams, Size most,
            const int64_t chosen[selections][streams][most], Size span, Size pool, Size D,
            LET(P, SELECTED_PAGES(most, span, M, pool)),
            OUT uint16_t gathered[1][T * P][kv_heads][page_size / ceil_div(BLOCK, pool) * BLOCK],
            OUT int64_t own_sequences[T], OUT int64_t own_positions[T], OUT int64_t own_tables[T][P],
            GRID(page_and_head, kv_heads * P), GRID(token, T)) {
  const Size page = page_and_head / kv_heads, kv_head = page_and_head % kv_heads;
  const Entries entries = OWN_ENTRIES(sequence_of(OWN_BATCH, token), kv_head);
  const Selection selection = {*chosen[min(token, selections - 1)], most, span,
                               (position_of(OWN_BATCH, token) + 1) / pool};
  own_tables[token][page] = token * P + page;
  if (page_and_head == 0) own_sequences[token] = token, own_positions[token] = selected_count(selection) - 1;
  gather_page(&entries, &selection, page, D, gathered[0][token * P + page][kv_head]);
}
