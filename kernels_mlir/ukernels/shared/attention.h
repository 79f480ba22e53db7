// One step of online softmax: folds one cache block into the running state of some query rows.
//
// Blocks begin at fixed positions and a row reads only the tokens that it may see, so its bits are
// the same in prefill and decode, and stale cache contents never reach it.
#pragma once
#include "shared/float_attention.h"
#ifdef WORD_ADD
#include "shared/word_attention.h"
#endif
#ifdef __AMX_TILE__
#include "amx/attention.h"
#endif

static void attend_to_page(int bits, Queries* all, const uint16_t* own, const uint16_t* next, int64_t size,
                           int on_tiles, int is_first) {
  Page page;
  OUTLINE open_page(&page, bits, all, own, next, size);
#ifdef __AMX_TILE__
  OUTLINE if (on_tiles)
    return attend_on_tiles(bits, all, &page, is_first);
#endif
  OUTLINE attend_in_floats(bits, all, &page);
}

// Query r is row rows[r] of `queries` and of `sums`, and sees the last `sight` of lengths[r] tokens.
typedef struct {
  const float* queries;
  const int32_t *rows, *lengths;
  Size count, depth, width, sight;
  float scale;  // It includes log2(e).
  float *maxima, *totals, *sums;
  int32_t* rounded;    // Keeps the queries in 16 bits, from their first page on.
  Size rounded_width;  // With 0, the products must be more exact than that.
} QueryTile;

// The page holds the tokens from position `start` on. If it has only keys, their first channels are the
// values.
INLINE void attend_to_block(QueryTile tile, Size bits, const uint16_t* page, const uint16_t* next_page, Size page_size,
                            Size start, bool is_first) {
  Queries all;
  all.count = tile.count, all.depth = tile.depth, all.width = tile.width;
  all.maxima = tile.maxima, all.totals = tile.totals, all.scale = tile.scale;
  all.rounded = tile.rounded, all.rounded_width = tile.rounded_width;
  ROLLED for (int r = 0; r < all.count || r % ATTENTION_ROWS; ++r) {
    const int own = min(r, all.count - 1);
    const Size seen = tile.lengths[own] - start;
    all.query[r] = tile.queries + tile.rows[own] * tile.depth;
    all.result[r] = tile.sums + tile.rows[own] * tile.width;
    all.weights[r] = all.scores[own];
    all.expired[r] = seen < tile.sight ? 0 : min(seen - tile.sight, BLOCK);
    all.visible[r] = seen < 0 ? 0 : min(seen, BLOCK);
  }
#ifdef __AMX_TILE__
  const int on_tiles = attention_suits_tiles(&all);
#else
  const int on_tiles = 0;
#endif
  ROLLED for (int r = 0; r < all.count && !on_tiles; ++r) {
    UNROLL for (int v = 0; v < BLOCK_VECTORS; ++v)
      store(all.scores[r] + v * LANES, 0);
  }
#ifdef WORD_ADD
  if (tile.rounded_width && !on_tiles) {
    OUTLINE attend_in_words(bits == BF16_PAGES, &all, page, next_page, page_size, is_first);
    return;
  }
#endif
  OUTLINE attend_to_page(bits, &all, page, next_page, page_size, on_tiles, is_first);
}
