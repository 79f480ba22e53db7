// Attention's two products on bf16 tiles.
//
// A span of pages is converted once, and then meets the queries in blocks of 32. While the vector units turn one
// block's scores into weights, the tiles add the values of the block before and score the block after.
#pragma once
#include "amx/pages.h"

enum {
  BLOCK_ROWS = 2 * TILE_HEIGHT,
  SCORES_STRIDE = SPAN_PAGES * BLOCK + 16,  // The padding keeps a tile's rows from falling into the same cache sets.
};

// A block's scores. A page's weights replace its scores: the first term in the first half, and any second after it.
typedef float Scores[BLOCK_ROWS][SCORES_STRIDE];

// A split query is its first term, and then any second. It has the scale's sign.
INLINE void split_query(const QueryRows* rows, const float* query, uint32_t* to) {
  const float sign = rows->scale < 0 ? -1 : 1;
  ROLLED for (Size at = 0; at < rows->depth; at += 32) {
    UNROLL for (int i = 0; i < 16; i += LANES) {
      store_terms(to + at / 2 + i, rows->is_precise * rows->depth / 2, load(query + at + i) * sign,
                  load(query + at + 16 + i) * sign);
    }
  }
}

// The rows whose softmax is spread over the steps of other blocks' products.
typedef struct {
  QueryTile* tile;
  const PageSpan* span;
  bool is_masked;
  Size first, next, count;  // The block's first query, and its rows that are done and in all.
  float (*scores)[SCORES_STRIDE];
  Size credit, steps;     // Each step earns `count`, and a row costs `steps`.
  const PageSpan* ahead;  // Each row prefetches its share of these pages.
  Size fetched, share;
} Weighing;

INLINE void weigh_row_in(const bool is_precise, Weighing* w) {
  QueryTile* tile = w->tile;
  const Size r = w->first + w->next, end = w->span->count * BLOCK;
  float* scores = w->scores[w->next++];
  const float scale = LARGER(__builtin_fabsf(tile->rows.scale), 1e-30f);
  ROLLED for (Size i = 0; w->is_masked && i < w->span->count; ++i)
    mask_scores(scores + i * BLOCK, sight_of(tile, r, w->span->starts[i]));
  f32v peaks[BLOCK_VECTORS];
  UNROLL for (int v = 0; v < BLOCK_VECTORS; ++v)
    peaks[v] = -INFINITY;
  ROLLED for (Size at = 0; at < end; at += BLOCK) {
    UNROLL for (int v = 0; v < BLOCK_VECTORS; ++v)
      peaks[v] = LARGER(peaks[v], load(scores + at + v * LANES));
  }
  const f32v lowered = -maximum_for(tile, r, page_peaks((const float*)peaks) * scale);
  const float excess = is_precise ? 1 : BEFORE_CUTTING;
  f32v sum = 0;
  ROLLED for (Size at = 0; at < end; at += BLOCK) {
    f32v weights[BLOCK_VECTORS], own;
    UNROLL for (int v = 0; v < BLOCK_VECTORS; ++v) {
      weights[v] = exp2_times(excess, is_precise, multiply_add(load(scores + at + v * LANES), scale, lowered));
      own = v ? own + weights[v] : weights[v];
    }
    sum += own;
    UNROLL for (int pair = 0; pair < BLOCK / 2; pair += LANES) {
      const f32v low = weights[(pair + pair / 16 * 16) / LANES], high = weights[(pair + pair / 16 * 16 + 16) / LANES];
      uint32_t* to = (uint32_t*)scores + at + pair;
      is_precise ? store_terms(to, BLOCK / 2, low, high) : (void)(*(u32v*)to = cut_to_pairs(low, high));
    }
  }
  *totals_of(tile, r) = multiply_add(sum, 1 / excess, *totals_of(tile, r));
}

static void weigh_row(Weighing* w) {
  ROLLED for (Size i = 0; i < w->ahead->count; ++i) {
    ROLLED for (Size at = w->fetched; at < w->fetched + w->share; at += CACHE_LINE)
      prefetch((const char*)w->ahead->pages[i] + at, 1);
  }
  w->fetched += w->share;
  w->tile->rows.is_precise ? weigh_row_in(true, w) : weigh_row_in(false, w);
}

// One product of a block of rows: sums[rows][0 ... 32) = left * right, or that is added to them.
typedef struct {
  const uint32_t* left;
  Size rows, left_stride, left_second;  // The words to a row's second term, or 0.
  Size left_pitch;                      // The words from one pair of steps to the next.
  const Columns* right;                 // [steps]
  Size steps, right_second;
  float* sums;
  Size sums_stride;
  bool adds;
} BlockProduct;

INLINE void multiply_block(BlockProduct p, Weighing* w) {
  const int two = p.rows > TILE_HEIGHT;
  float* lower = p.sums + two * TILE_HEIGHT * p.sums_stride;
  p.adds ? load_sums(two, p.sums, lower, 4 * p.sums_stride) : zero_sums(two);
  ROLLED for (int product = 0; product < (p.left_second ? 3 : 1); ++product) {
    const Columns* right = p.right + product / 2 * p.right_second / COLUMNS_WORDS;
    ROLLED for (Size step = 0; step < p.steps; ++step) {
      const uint32_t* upper = p.left + product % 2 * p.left_second + step / 2 * p.left_pitch + step % 2 * TILE_WIDTH;
      ADD_PRODUCTS(_tile_dpbf16ps, _tile_loadd, two, upper, upper + two * TILE_HEIGHT * p.left_stride,
                   4 * p.left_stride, right[step][0], right[step][1]);
      if (!w) continue;
      OUTLINE for (w->credit += w->count; w->credit >= w->steps && w->next < w->count; w->credit -= w->steps)
        weigh_row(w);
    }
  }
  store_sums(two, p.sums, lower, 4 * p.sums_stride);
}

// Multiplies the block of rows from `first` on by keys[tokens / 32][depth / 32].
static void score_block(const QueryRows* rows, Size first, const Columns* keys, Size second, Size tokens, float* scores,
                        Size stride, Weighing* w) {
  const Size groups = rows->depth / 32;
  ROLLED for (Size at = 0; at < tokens; at += 32, keys += groups) {
    multiply_block((BlockProduct){(const uint32_t*)rows->words + first * rows->stride, rows->count - first,
                                  rows->stride, rows->is_precise * rows->depth / 2, 2 * TILE_WIDTH, keys, groups,
                                  second, scores + at, stride, false},
                   w);
  }
}

static void add_block(const QueryTile* tile, Size first, const float* weights, const Columns* values, Size second,
                      Size tokens, Weighing* w) {
  ROLLED for (Size at = 0; at < tile->width; at += 32, values += SPAN_PAGES * PAGE_STEPS) {
    multiply_block((BlockProduct){(const uint32_t*)weights, tile->rows.count - first, SCORES_STRIDE,
                                  tile->rows.is_precise * BLOCK / 2, BLOCK, values, tokens / 32, second,
                                  sums_of(tile, first) + at, SUMS_STRIDE(tile->width), true},
                   w);
  }
}

static void split_span(const QueryTile* tile, const PageSpan* span, Columns* keys, Columns* values, Size second) {
  const Size depth = tile->rows.depth, groups = depth / 32;
  ROLLED for (Size i = 0; i < span->count; ++i, keys += PAGE_STEPS * groups, values += PAGE_STEPS) {
    Page page;
    OUTLINE open_page(&page, span->bits, depth, tile->width, span->pages[i], span->pages[i], span->page_size);
    OUTLINE split_keys(span->bits, &page, groups, keys, second);
    OUTLINE split_values(span->bits, &page, values, second);
    if (sees_all(tile, span->starts[i])) continue;
    OUTLINE quarantine_values(keys, groups, values, tile->width / 32, second);
  }
}

static void attend_on_tiles(QueryTile* tile, const PageSpan* span, const PageSpan* next) {
  const QueryRows* rows = &tile->rows;
  const Size tokens = span->count * BLOCK, groups = (rows->depth + tile->width) / 32;
  const Size second = rows->is_precise * SPAN_PAGES * PAGE_STEPS * groups * COLUMNS_WORDS;
  Scores* scores = rows->room;
  Columns *keys = (Columns*)(scores + 2), *values = keys + SPAN_PAGES * PAGE_STEPS * rows->depth / 32;
  OUTLINE split_span(tile, span, keys, values, second);

  Weighing w = {tile, span, .ahead = next, .share = round_up(ceil_div(2 * span->page_size, rows->count), CACHE_LINE)};
  w.steps = tokens / 32 * groups * (rows->is_precise ? 3 : 1);
  ROLLED for (Size i = 0; i < span->count; ++i)
    w.is_masked |= !sees_all(tile, span->starts[i]);
  ROLLED for (Size first = -BLOCK_ROWS, turn = 1; first < rows->count + BLOCK_ROWS; first += BLOCK_ROWS, turn ^= 1) {
    w.first = first, w.scores = scores[turn], w.next = w.credit = 0;
    w.count = first < 0 ? 0 : max(min(rows->count - first, BLOCK_ROWS), 0);
    float* other = *scores[turn ^ 1];
    OUTLINE if (first > 0)
      add_block(tile, first - BLOCK_ROWS, other, values, second, tokens, &w);
    OUTLINE if (first + BLOCK_ROWS < rows->count)
      score_block(rows, first + BLOCK_ROWS, keys, second, tokens, other, SCORES_STRIDE, &w);
    OUTLINE while (w.next < w.count)
      weigh_row(&w);
  }
}

static void multiply_keys_on_tiles(const QueryRows* rows, int bits, const Page* page, float products[][BLOCK]) {
  OUTLINE split_keys(bits, page, rows->depth / 32, rows->room, 0);
  OUTLINE for (Size first = 0; first < rows->count; first += BLOCK_ROWS)
    score_block(rows, first, rows->room, 0, BLOCK, products[first], BLOCK, 0);
}
