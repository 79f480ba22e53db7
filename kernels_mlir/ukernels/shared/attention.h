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

// Row r is row heads[r] of `queries` and `out`, and sees the last `window` of lengths[r] tokens.
// The page holds those from position `start` on. `scale` includes log2(e). If the page has only keys, their
// first channels are the values. With a `rounded_width`, the products may be in 16 bits, and `rounded` keeps
// the queries from their first page on.
int ktiree_attend_block(const float* queries, int64_t queries_at, const uint16_t* page, int64_t page_at,
                        const uint16_t* next_page, int64_t next_page_at, const int32_t* heads,
                        int64_t heads_at, const int32_t* lengths, int64_t lengths_at, float* maxima,
                        int64_t maxima_at, float* totals, int64_t totals_at, float* out, int64_t out_at,
                        int32_t* rounded, int64_t rounded_at, int64_t rounded_width, int64_t is_first,
                        int64_t rows, int64_t depth, int64_t width, int64_t bits, int64_t page_size,
                        int64_t start, int64_t window, float scale) {
  Queries all;
  all.count = min(rows, MOST_QUERIES), all.depth = depth, all.width = width;
  all.maxima = maxima + maxima_at, all.totals = totals + totals_at, all.scale = scale;
  all.rounded = rounded + rounded_at, all.rounded_width = rounded_width;
  ROLLED for (int r = 0; r < all.count || r % ATTENTION_ROWS; ++r) {
    const int own = min(r, all.count - 1);
    const int64_t head = heads[heads_at + own], seen = lengths[lengths_at + own] - start;
    all.query[r] = queries + queries_at + head * depth;
    all.result[r] = out + out_at + head * width;
    all.weights[r] = all.scores[own];
    all.expired[r] = seen < window ? 0 : min(seen - window, BLOCK);
    all.visible[r] = seen < 0 ? 0 : min(seen, BLOCK);
  }
  page += page_at, next_page += next_page_at;
#ifdef __AMX_TILE__
  const int on_tiles = attention_suits_tiles(&all);
#else
  const int on_tiles = 0;
#endif
  ROLLED for (int r = 0; r < all.count && !on_tiles; ++r) {
    UNROLL for (int v = 0; v < BLOCK_VECTORS; ++v) store(all.scores[r] + v * LANES, 0);
  }
#ifdef WORD_ADD
  if (rounded_width && !on_tiles) {
    OUTLINE attend_in_words(bits == BF16_PAGES, &all, page, next_page, page_size, is_first);
    return 0;
  }
#endif
  OUTLINE attend_to_page(bits, &all, page, next_page, page_size, on_tiles, is_first);
  return 0;
}
