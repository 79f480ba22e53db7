// The steps of attention by online softmax, whichever method multiplies.
//
// Pages begin at fixed positions and a row reads only the tokens that it may see, so its bits are the same in prefill
// and decoding, and stale cache contents never reach it.
#pragma once
#include "shared/float_attention.h"
#ifdef WORD_ADD
#include "shared/word_attention.h"
#endif
#ifdef __AMX_TILE__
#include "amx/attention.h"
#endif

static const float LOG2_E = 1.44269504089f, LN_2 = 0.69314718056f;

enum { FEWEST_PAIRING_HEADS = 4 };  // Converting a page of floats to integers pays only if several heads read it.

// Chooses how `count` queries multiply pages of a type, if `heads` of a token share a page. The choice depends on
// `count` only between AMX's tiles and vectors.
INLINE Method method_for(Size bits, bool is_precise, Size count, Size heads, Size depth, Size width) {
  if ((depth | width) % 32) return IN_FLOATS;
#ifdef __AMX_TILE__
  if (count >= fewest_for_tiles.attention_rows) return ON_TILES;
#endif
#ifdef WORD_ADD
  if (bits >= PAIRED_PAGES || bits == 8 || (!is_precise && heads >= FEWEST_PAIRING_HEADS)) return IN_WORDS;
#endif
  return IN_FLOATS;
}

// Returns rows that are yet to be set. `words` has ROWS_BYTES, and `room` ROOM_BYTES.
INLINE QueryRows new_rows(Method method, bool is_precise, Size count, Size depth, float scale, void* words,
                          void* room) {
  const Size used = method == IN_FLOATS || is_precise ? round_up(depth, 16) : depth / 2 + ceil_div(depth, 4096) * 16;
  return (QueryRows){method, is_precise, count, depth, used | 16, words, scale, room};
}

static void set_row(const QueryRows* rows, Size r, const float* values) {
  int32_t* to = rows->words + r * rows->stride;
#ifdef __AMX_TILE__
  if (rows->method == ON_TILES) return split_query(rows, values, (uint32_t*)to);
#endif
#ifdef WORD_ADD
  if (rows->method == IN_WORDS) return round_query(rows, values, to);
#endif
  ROLLED for (Size at = 0; at < rows->depth; at += 16)
    store_16((float*)to + at, load_16_within(values + at, rows->depth - at, 0));
}

// The products of a method lie between these two.
INLINE void begin_products(Method method) {
#ifdef __AMX_TILE__
  if (method == ON_TILES) configure_tiles(TILE_HEIGHT);
#endif
}

INLINE void end_products(Method method) {
#ifdef __AMX_TILE__
  if (method == ON_TILES) _tile_release();
#endif
}

// Starts every query's softmax anew.
INLINE void begin_segment(QueryTile* tile) {
  tile->shortest = INT32_MAX, tile->longest = tile->latest_first = 0;
  ROLLED for (Size r = 0; r < tile->rows.count; ++r) {
    tile->shortest = min(tile->shortest, tile->lengths[r]), tile->longest = max(tile->longest, tile->lengths[r]);
    tile->latest_first = max(tile->latest_first, tile->firsts[r]), tile->maxima[r] = NO_MAXIMUM;
    ROLLED for (Size at = 0; at < SUMS_STRIDE(tile->width); at += 16)
      store_16(sums_of(tile, r) + at, 0);
  }
}

// Folds some pages into the running softmaxes, and prefetches the `next`.
static void attend_to_span(QueryTile* tile, const PageSpan* span, const PageSpan* next) {
#ifdef __AMX_TILE__
  OUTLINE if (tile->rows.method == ON_TILES)
    return attend_on_tiles(tile, span, next);
#endif
  ROLLED for (Size i = 0; i < span->count; ++i) {
    Page page;
    const uint16_t* following = i + 1 < span->count ? span->pages[i + 1] : next->pages[0];
    OUTLINE open_page(&page, span->bits, tile->rows.depth, tile->width, span->pages[i], following, span->page_size);
#ifdef WORD_ADD
    OUTLINE if (tile->rows.method == IN_WORDS)
      attend_in_words(tile, span->bits, &page, span->page_size, span->starts[i]);
#endif
    OUTLINE if (tile->rows.method == IN_FLOATS)
      attend_in_floats(tile, span->bits, &page, span->starts[i]);
  }
}

// products[r] = row r times the first channels of each key of a page. They have room for whole multiples of 32 rows,
// whose scale must be 1.
static void multiply_keys(const QueryRows* rows, int bits, const Page* page, float products[][BLOCK]) {
#ifdef __AMX_TILE__
  OUTLINE if (rows->method == ON_TILES)
    return multiply_keys_on_tiles(rows, bits, page, products);
#endif
#ifdef WORD_ADD
  if (rows->method == IN_WORDS) {
    Lookahead ahead = {(const char*)page->next_keys, 8};
    const Size slab = slab_of(rows);
    uint32_t* pairs = room_for_pairs(rows);
    Side keys;
    OUTLINE keys = paired_keys(bits, page, rows->depth, slab, pairs, rows->room);
    OUTLINE return score_in_words(rows, 0, rows->count, &keys, &ahead, products);
  }
#endif
  OUTLINE score_in_floats(rows, 0, rows->count, bits, page, products);
}
