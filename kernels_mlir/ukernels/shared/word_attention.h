// Attention's two products in 16-bit integers. An ISA that defines WORD_ADD multiplies those straight from a paired
// page, and most multiply twice as many of them as of floats.
//
// Each token's key and value are rounded under their largest magnitude, and each row of queries or weights under its
// length. So a row still depends only on what it sees, sums cannot overflow, and the error is about f16's.
#pragma once
#include "shared/pairing.h"
#include "shared/queries.h"

enum {
  // With LARGEST_WORD, these keep sums below 2^31, whatever rounding adds.
  QUERY_MAGNITUDES = 262000,  // The sum of a slab's magnitudes.
  WEIGHTS_LENGTH = 32700,     // The root of the sum of a page's squares.
  WORD_ROWS = 4,
  WORD_VECTORS = REGISTERS > 16 ? 4 : 2,
  WORD_QUERIES = 48,  // So many meet the keys before any meets the values, which keeps each in the first-level cache.
};

// With a step for each group, q8_0's codes stay exact.
INLINE Size slab_of(const QueryRows* rows) { return rows->is_precise ? 32 : KEY_SLAB; }

// A rounded query is its pairs, and then each slab's step.
INLINE void round_query(const QueryRows* rows, const float* query, int32_t* pairs) {
  float* step = (float*)(pairs + rows->depth / 2);
  ROLLED for (Size first = 0, slab = slab_of(rows); first < rows->depth; first += slab, ++step) {
    const Size end = min(first + slab, rows->depth);
    f32v sums = 1e-30f, peaks = 0;
    ROLLED for (Size at = first; at < end; at += LANES) {
      const f32v sizes = __builtin_elementwise_abs(load(query + at));
      sums += sizes, peaks = LARGER(peaks, sizes);
    }
    const float by_sum = sum_of_lanes(sums) * (1.0f / QUERY_MAGNITUDES), by_peak = largest_lane(peaks) * (1.0f / 32767);
    const float own = by_sum < INFINITY ? LARGER(by_sum, by_peak) : __builtin_nanf(""), inverse = 1 / own;
    ROLLED for (Size at = first; at < end; at += 32) {
      UNROLL for (int i = 0; i < 16; i += LANES)
        *(u32v*)(pairs + at / 2 + i) = rounded_pairs(load(query + at + i), inverse, load(query + at + 16 + i), inverse);
    }
    *step = own * rows->scale;
  }
}

// What will be multiplied next, of which each step of a product prefetches `pace` bytes.
typedef struct {
  const char* at;
  Size pace;
} Lookahead;

// dots[r][v] = the sum of rows[r][k] * pairs[k][v], over `depth` pairs.
INLINE void word_tile(const int vectors, const int32_t* rows, Size row_stride, const uint32_t* pairs, Size stride,
                      Size depth, Lookahead* ahead, f32v dots[WORD_ROWS][WORD_VECTORS]) {
  i32v sums[WORD_ROWS][WORD_VECTORS] = {};
  const char* next = ahead->at;
  const Size pace = ahead->pace;
  ROLLED for (const int32_t* end = rows + depth; rows < end; rows += 2, next += 2 * pace) {
    if (pace <= CACHE_LINE / 2) prefetch(next, CACHE_LINE);
    ROLLED for (Size at = 0; pace > CACHE_LINE / 2 && at < 2 * pace; at += CACHE_LINE)
      prefetch_for_soon(next + at);
    UNROLL for (int k = 0; k < 2; ++k, pairs += stride) {
      u32v words[WORD_VECTORS];
      UNROLL for (int v = 0; v < vectors; ++v)
        words[v] = *(const u32v*)(pairs + v * LANES);
      UNROLL for (int r = 0; r < WORD_ROWS; ++r) {
        const i32v factors = rows[r * row_stride + k];
        UNROLL for (int v = 0; v < vectors; ++v)
          WORD_ADD(sums[r][v], words[v], factors);
      }
    }
  }
  ahead->at = next;
  UNROLL for (int r = 0; r < WORD_ROWS; ++r) {
    UNROLL for (int v = 0; v < vectors; ++v)
      dots[r][v] = to_floats(sums[r][v]);
  }
}

// scores[r] = the rows from `first` on, times paired keys and the scale. It fills whole tiles of rows.
static void score_in_words(const QueryRows* rows, Size first, Size count, const Side* keys, Lookahead* ahead,
                           float scores[][BLOCK]) {
  const Size stride = rows->stride, depth = rows->depth, slab = slab_of(rows);
  const Size needed_pairs = depth / 2 - (max(rows->padding - 16, 0) & ~1);  // A pair is channels i and i + 16.
  ROLLED for (Size at = 0, number = 0; at < depth; at += slab, ++number) {
    ROLLED for (Size done = 0; done < count; done += WORD_ROWS) {
      const int32_t* own = rows->words + (first + done) * stride;
      const float* row_steps = (const float*)own + depth / 2 + number;
      ROLLED for (int token = 0; token < BLOCK; token += WORD_VECTORS * LANES) {
        f32v dots[WORD_ROWS][WORD_VECTORS];
        word_tile(WORD_VECTORS, own + at / 2, stride, (const uint32_t*)keys->codes + at / 2 * BLOCK + token, BLOCK,
                  min(needed_pairs - at / 2, slab / 2), ahead, dots);
        UNROLL for (int v = 0; v < WORD_VECTORS; ++v) {
          const f32v steps = load(keys->scales + number * BLOCK + token + v * LANES);
          UNROLL for (int r = 0; r < WORD_ROWS; ++r)
            dots[r][v] *= steps;
        }
#define FOR_EACH_DOT(value)                             \
  UNROLL for (int r = 0; r < WORD_ROWS; ++r) {          \
    UNROLL for (int v = 0; v < WORD_VECTORS; ++v) {     \
      float* to = &scores[done + r][token + v * LANES]; \
      store(to, value);                                 \
    }                                                   \
  }
        if (at == 0) FOR_EACH_DOT(dots[r][v] * row_steps[r * stride])
        if (at != 0) FOR_EACH_DOT(multiply_add(dots[r][v], row_steps[r * stride], load(to)))
#undef FOR_EACH_DOT
      }
    }
  }
}

// Turns the scores of up to LANES queries from `first` on into rounded weights, which include the values' steps.
static void weigh_in_words(QueryTile* tile, Size first, Size count, Size start, const float* value_steps,
                           float scores[][BLOCK], int32_t weights[][HALF_BLOCK], float* weight_steps) {
  f32v squares[LANES];
  ROLLED for (Size r = sees_all(tile, start) ? count : 0; r < count; ++r)
    mask_scores(scores[r], sight_of(tile, first + r, start));
  ROLLED for (Size r = count; r < LANES; ++r)
    squares[r] = 0;
  const Size stride = SUMS_STRIDE(tile->width);
  float* totals = (float*)totals_of(tile, first);
  ROLLED for (Size r = 0; r < count; ++r, totals += stride) {
    const f32v maximum = maximum_for(tile, first + r, page_peaks(scores[r]));
    f32v sum, square = 1e-35f;  // More than what can underflow.
    UNROLL for (int at = 0; at < BLOCK; at += LANES) {
      const f32v weight = exp2_times(1, false, load(scores[r] + at) - maximum);
      const f32v scaled = weight == 0 ? 0 : weight * load(value_steps + at);  // A hidden token's step may be anything.
      sum = at ? sum + weight : weight, square = multiply_add(scaled, scaled, square);
      store(scores[r] + at, scaled);
    }
    store(totals, load(totals) + sum), squares[r] = square;
  }
  const f32v steps = __builtin_elementwise_sqrt(reduce_each(true, squares)) * (1.0f / WEIGHTS_LENGTH);
  _Alignas(CACHE_LINE) float inverses[LANES];
  store(weight_steps, steps), store(inverses, 1 / steps);
  ROLLED for (Size r = 0; r < count; ++r) {
    UNROLL for (int pair = 0; pair < HALF_BLOCK; pair += LANES) {
      const float* low = scores[r] + pair + pair / 16 * 16;
      *(u32v*)(weights[r] + pair) = rounded_pairs(load(low), inverses[r], load(low + 16), inverses[r]);
    }
  }
}

INLINE void add_word_columns(const int vectors, const QueryTile* tile, Size first, Size count, Size at,
                             const int32_t weights[][HALF_BLOCK], const float* weight_steps, const Side* values,
                             Lookahead* ahead) {
  const Size stride = SUMS_STRIDE(tile->width);
  float* sums = sums_of(tile, first) + at;
  ROLLED for (Size done = 0; done < count; done += WORD_ROWS) {
    f32v dots[WORD_ROWS][WORD_VECTORS];
    word_tile(vectors, weights[done], HALF_BLOCK, (const uint32_t*)values->codes + at, values->width, HALF_BLOCK, ahead,
              dots);
    UNROLL for (int r = 0; r < WORD_ROWS; ++r, sums += stride) {
      const f32v step = weight_steps[done + r];
      UNROLL for (int v = 0; v < vectors; ++v)
        store(sums + v * LANES, multiply_add(dots[r][v], step, load(sums + v * LANES)));
    }
  }
}

// Adds weighted paired values to the sums of the queries from `first` on.
static void add_in_words(const QueryTile* tile, Size first, Size count, const int32_t weights[][HALF_BLOCK],
                         const float* weight_steps, const Side* values, Lookahead* ahead) {
  const Size width = round_up(tile->width - tile->rows.padding, LANES);
  Size at = 0;
  ROLLED for (; at + WORD_VECTORS * LANES <= width; at += WORD_VECTORS * LANES)
    add_word_columns(WORD_VECTORS, tile, first, count, at, weights, weight_steps, values, ahead);
  if (WORD_VECTORS * LANES > 32 && at + 32 <= width)
    add_word_columns(GROUP_VECTORS, tile, first, count, at, weights, weight_steps, values, ahead), at += 32;
  ROLLED for (; at < width; at += LANES)
    add_word_columns(1, tile, first, count, at, weights, weight_steps, values, ahead);
}

// The steps of converted keys and values take the start of the room, and their pairs follow.
INLINE uint32_t* room_for_pairs(const QueryRows* rows) { return (uint32_t*)rows->room + (MOST_GROUPS + 1) * BLOCK; }

static void attend_in_words(QueryTile* tile, int bits, Page* page, Size page_size, Size start) {
  const QueryRows* rows = &tile->rows;
  const Size slab = slab_of(rows), row_tiles = ceil_div(rows->count, WORD_ROWS);
  const uint32_t steps = row_tiles * (rows->depth + tile->width) * HALF_BLOCK / (WORD_VECTORS * LANES);
  // Few queries wait for memory. They prefetch only half a page ahead, which the first-level cache can hold.
  const bool is_streamed = bits >= PAIRED_PAGES && rows->count <= WORD_QUERIES;
  const uint32_t bytes = 2 * (is_streamed ? paired_steps_at(rows->depth, tile->width) : page_size);
  Lookahead ahead = {is_streamed ? (const char*)page->values.codes : (const char*)page->next_keys,
                     min((bytes - 1) / steps + 1, WORD_VECTORS * LANES * 4)};
  _Alignas(CACHE_LINE) float scores[WORD_QUERIES][BLOCK], weight_steps[WORD_QUERIES];
  _Alignas(CACHE_LINE) int32_t weights[WORD_QUERIES][HALF_BLOCK];
  uint32_t* pairs = room_for_pairs(rows);
  Side keys, values = {};
  OUTLINE keys = paired_keys(bits, page, rows->depth, slab, pairs, (float*)rows->room + BLOCK);
  if (rows->count > WORD_QUERIES) pairs += rows->depth / 2 * BLOCK;  // Otherwise the values can replace the keys.

  ROLLED for (Size first = 0; first < rows->count; first += WORD_QUERIES) {
    const Size count = min(rows->count - first, WORD_QUERIES);
    if (!sees_any(tile, first, first + count, start)) continue;
    OUTLINE score_in_words(rows, first, count, &keys, &ahead, scores);
    OUTLINE if (!values.codes)
      values = paired_values(bits, page, pairs, rows->room);
    ROLLED for (Size r = 0; r < count; r += LANES) {
      const Size own = min(count - r, LANES);
      OUTLINE weigh_in_words(tile, first + r, own, start, values.scales, scores + r, weights + r, weight_steps + r);
    }
    if (is_streamed) ahead.at = (const char*)page->next_keys;
    OUTLINE add_in_words(tile, first, count, weights, weight_steps, &values, &ahead);
  }
}
