// Attention's two products in f32, on pages of any type, which are widened in registers.
#pragma once
#include "shared/pages.h"
#include "shared/queries.h"

enum {
  NARROW = 16 / LANES,  // Values are padded to a whole multiple of this many vectors.
  WIDEST = 4,
  FLOAT_QUERIES = 48,  // So many meet the keys before any meets the values.
};

INLINE void add_outer_product(const int rows, const int vectors, f32v sum[][WIDEST], const f32v* column,
                              const float* const* a, int64_t k, const int group_stride) {
  UNROLL for (int r = 0; r < rows; ++r) {
    f32v factor;
    UNROLL for (int v = 0; v < vectors; ++v) {
      if (!v || (group_stride && v * LANES % 32 == 0)) factor = a[r][k + v * LANES / 32 * group_stride];
      sum[r][v] = multiply_add(column[v], factor, sum[r][v]);
      IN_ORDER(sum[r][v]);
    }
  }
}

// scores[r][at ...] += queries[r][k] * keys[k][at ...]. A group is scaled once, after it has been summed.
INLINE void key_tile(const int bits, const int rows, const int vectors, const float* const* queries, Side keys,
                     int64_t depth, float* const* scores, int64_t at, const char** ahead) {
  const int size = bits >= 16 ? 2 : 1, per_code = bits == 4 ? 2 : 1;
  const int64_t span = bits >= 16 ? depth : 32;
  const float* row[ATTENTION_ROWS];
  UNROLL for (int r = 0; r < rows; ++r)
    row[r] = queries[r];
  const uint8_t* codes = keys.codes + at * size;
  ROLLED for (int64_t first = 0; first < depth; first += span) {
    f32v sum[ATTENTION_ROWS][WIDEST] = {};
    ROLLED for (int64_t k = first; k < first + span / per_code; ++k, codes += BLOCK * size) {
      keep_ahead(bits, vectors * LANES * per_code, ahead);
      UNROLL for (int is_high = 0; is_high < per_code; ++is_high) {
        f32v column[WIDEST];
        UNROLL for (int v = 0; v < vectors; ++v)
          column[v] = read_levels(bits, codes + v * LANES * size, is_high);
        add_outer_product(rows, vectors, sum, column, row, k + 16 * is_high, 0);
      }
    }
    UNROLL for (int v = 0; v < vectors; ++v) {
      const int64_t token = at + v * LANES;
      // Repeated rows share their scores, so all are read before any is written.
      UNROLL for (int r = 0; r < rows && bits < 16; ++r) {
        sum[r][v] = multiply_add(sum[r][v], load(keys.scales + first / 32 * BLOCK + token), load(scores[r] + token));
      }
      UNROLL for (int r = 0; r < rows; ++r)
        store(scores[r] + token, sum[r][v]);
    }
  }
}

// out[r][at ...] += weights[r][k] * values[k][at ...] for k from `first` up to `last`. The scales go into the
// weights.
INLINE void value_tile(const int bits, const int rows, const int vectors, const float* const* weights, Side values,
                       int64_t first, int64_t last, float* const* out, int64_t at, const char** ahead) {
  _Alignas(CACHE_LINE) float scaled[ATTENTION_ROWS][(WIDEST * LANES + 31) / 32 * BLOCK];
  f32v sum[ATTENTION_ROWS][WIDEST];
  const float* row[ATTENTION_ROWS];
  UNROLL for (int r = 0; r < rows; ++r)
    row[r] = bits >= 16 ? weights[r] : scaled[r];
  ROLLED for (int i = 0; bits < 16 && i < (vectors * LANES + 31) / 32 * BLOCK; i += LANES) {
    const f32v scales = load(values.scales + at / 32 * BLOCK + i);
    UNROLL for (int r = 0; r < rows; ++r)
      store(scaled[r] + i, load(weights[r] + i % BLOCK) * scales);
  }
  UNROLL for (int r = 0; r < rows; ++r) {
    UNROLL for (int v = 0; v < vectors; ++v)
      sum[r][v] = load(out[r] + at + v * LANES);
  }
  const int64_t stride = values.width * (bits & ~1) / 8;
  const uint8_t* codes = values.codes + first * stride;
  ROLLED for (int64_t k = first; k < last; ++k, codes += stride) {
    keep_ahead(bits, vectors * LANES, ahead);
    f32v column[WIDEST];
    UNROLL for (int v = 0; v < vectors; ++v) {
      const uint64_t channel = (vectors * LANES < 32 || bits > 4 ? at : at / 32 * 32) + v * LANES;
      column[v] = read_levels(bits, codes + (bits == 4 ? channel / 32 * 16 + channel % 16 : channel * (bits & ~1) / 8),
                              channel & 16);
    }
    add_outer_product(rows, vectors, sum, column, row, k, bits >= 16 ? 0 : BLOCK);
  }
  UNROLL for (int r = 0; r < rows; ++r) {
    UNROLL for (int v = 0; v < vectors; ++v)
      store(out[r] + at + v * LANES, sum[r][v]);
  }
}

INLINE void product_tile(const int bits, const int is_keys, const int rows, const int vectors, const float* const* a,
                         Side b, int64_t first, int64_t last, float* const* c, int64_t at, const char** ahead) {
  if (is_keys) return key_tile(bits, rows, vectors, a, b, last, c, at, ahead);
  value_tile(bits, rows, vectors, a, b, first, last, c, at, ahead);
}

#ifdef __aarch64__
#include "neon/q8_pages.h"
enum { Q8_IN_BYTES = 1 };
#else
enum { Q8_IN_BYTES = 0 };
#endif

INLINE void product_row_of_tiles(const int bits, const int is_keys, const int rows, const float* const* a, Side b,
                                 int64_t first, int64_t last, float* const* c, const char* ahead) {
#ifdef __aarch64__
  if (bits == 8) return is_keys ? byte_keys(rows, a, b, last, c, ahead) : byte_values(rows, a, b, c, ahead);
#endif
  // As wide as the registers allow, to have enough independent sums in flight.
  const int wide = (rows + 2) * WIDEST <= REGISTERS ? WIDEST : 2, narrow = bits >= 16 ? NARROW : 2;
  const int64_t width = is_keys ? BLOCK : b.width;
  int64_t at = 0;
  ROLLED for (; at + wide * LANES <= width; at += wide * LANES) {
    product_tile(bits, is_keys, rows, wide, a, b, first, last, c, at, &ahead);
  }
  ROLLED for (; !is_keys && narrow < wide && at < width; at += narrow * LANES) {
    product_tile(bits, is_keys, rows, narrow, a, b, first, last, c, at, &ahead);
  }
}

// There are tiles of only a few heights, which keeps compiling quick. Rows past `rows` must repeat the last.
#define DEFINE_PRODUCT(name, bits, is_keys)                                                               \
  static void name(int rows, const float* const* a, Side b, int64_t first, int64_t last, float* const* c, \
                   const void* ahead) {                                                                   \
    if (rows == 1) return product_row_of_tiles(bits, is_keys, 1, a, b, first, last, c, ahead);            \
    if (rows == 2) return product_row_of_tiles(bits, is_keys, 2, a, b, first, last, c, ahead);            \
    if (rows <= 4) return product_row_of_tiles(bits, is_keys, 4, a, b, first, last, c, ahead);            \
    product_row_of_tiles(bits, is_keys, ATTENTION_ROWS, a, b, first, last, c, ahead);                     \
  }
DEFINE_PRODUCT(times_f16, 16, 0)
DEFINE_PRODUCT(times_bf16, BF16_PAGES, 0)
#ifndef WORD_ADD
DEFINE_PRODUCT(times_q8_keys, 8, 1)
DEFINE_PRODUCT(times_q8_values, 8, 0)
#endif
DEFINE_PRODUCT(times_q4_keys, 4, 1)
DEFINE_PRODUCT(times_q4_values, 4, 0)

INLINE void product(int bits, const int is_keys, int rows, const float* const* a, Side b, int64_t first, int64_t last,
                    float* const* c, const void* ahead) {
  OUTLINE if (bits == 16) {
    times_f16(rows, a, b, first, last, c, ahead);
  } else if (bits == BF16_PAGES) {
    times_bf16(rows, a, b, first, last, c, ahead);
#ifndef WORD_ADD
  } else if (bits == 8) {
    is_keys ? times_q8_keys(rows, a, b, first, last, c, ahead) : times_q8_values(rows, a, b, first, last, c, ahead);
#endif
  } else {
    is_keys ? times_q4_keys(rows, a, b, first, last, c, ahead) : times_q4_values(rows, a, b, first, last, c, ahead);
  }
}

// scores[r] = the rows from `first` on, times a page's keys. They have not been scaled.
static void score_in_floats(const QueryRows* rows, Size first, Size count, int bits, const Page* page,
                            float scores[][BLOCK]) {
  ROLLED for (Size done = 0; done < count; done += ATTENTION_ROWS) {
    const float* queries[ATTENTION_ROWS];
    float* out[ATTENTION_ROWS];
    ROLLED for (int r = 0; r < ATTENTION_ROWS; ++r) {
      const Size own = min(done + r, count - 1);
      queries[r] = (const float*)rows->words + (first + own) * rows->stride, out[r] = scores[own];
      UNROLL for (int at = 0; at < BLOCK; at += LANES)
        store(out[r] + at, 0);
    }
    product(bits, 1, min(count - done, ATTENTION_ROWS), queries, page->keys, 0, rows->depth, out,
            first + done ? (const void*)page->keys.codes : page->next_keys);
  }
}

// Turns the scores of query r into weights.
INLINE void weigh_in_floats(QueryTile* tile, Size r, Size start, float* scores) {
  UNROLL for (int at = 0; at < BLOCK; at += LANES)
    store(scores + at, load(scores + at) * tile->rows.scale);
  if (!sees_all(tile, start)) mask_scores(scores, sight_of(tile, r, start));
  const float peak = maximum_for(tile, r, page_peaks(scores));
  f32v sums = 0;
  UNROLL for (int at = 0; at < BLOCK; at += LANES)
    sums += *(f32v*)(scores + at) = exp2_times(1, true, load(scores + at) - peak);
  *totals_of(tile, r) += sums;
}

// Adds the weighted values to the sums of the queries from `first` on, from their channel `at` on.
static void add_values(const QueryTile* tile, Size first, Size count, Size start, const float weights[][BLOCK],
                       int bits, Side values, Size at, const void* ahead) {
  ROLLED for (Size done = 0; done < count; done += ATTENTION_ROWS) {
    const float* factors[ATTENTION_ROWS];
    float* sums[ATTENTION_ROWS];
    int visible[ATTENTION_ROWS], visible_to_all = BLOCK;
    ROLLED for (int r = 0; r < ATTENTION_ROWS; ++r) {
      const Size own = min(done + r, count - 1);
      factors[r] = weights[own], sums[r] = sums_of(tile, first + own) + at;
      visible[r] = sight_of(tile, first + own, start).visible, visible_to_all = min(visible_to_all, visible[r]);
    }
    const int rows = min(count - done, ATTENTION_ROWS);
    product(bits, 0, rows, factors, values, 0, visible_to_all, sums, first + done ? values.codes : ahead);
    ROLLED for (int r = 0; r < rows && !(Q8_IN_BYTES && bits == 8); ++r) {
      if (visible[r] == visible_to_all) continue;
      product(bits, 0, 1, factors + r, values, visible_to_all, visible[r], sums + r, values.codes);
    }
  }
}

static void attend_in_floats(QueryTile* tile, int bits, Page* page, Size start) {
  _Alignas(CACHE_LINE) float scores[FLOAT_QUERIES][BLOCK];
  ROLLED for (Size first = 0; first < tile->rows.count; first += FLOAT_QUERIES) {
    const Size count = min(tile->rows.count - first, FLOAT_QUERIES);
    if (!sees_any(tile, first, first + count, start)) continue;
    OUTLINE score_in_floats(&tile->rows, first, count, bits, page, scores);
    ROLLED for (Size r = 0; r < count; ++r)
      weigh_in_floats(tile, first + r, start, scores[r]);
    ROLLED for (Size at = 0; at < tile->width; at += page->has_values ? tile->width : SLAB) {
      const Side values = values_from(page, bits, at);
      const void* ahead = values_ahead(page);
      OUTLINE add_values(tile, first, count, start, scores, bits, values, at, ahead);
    }
  }
}
