// Attention's two products in 16-bit integers, for f16 and bf16 pages. An ISA that defines WORD_ADD
// multiplies twice as many of those as floats.
//
// Each token's key and value are rounded under their largest magnitude, and each row of queries or weights
// under its length. So a row still depends only on what it sees, sums cannot overflow, and the error is a few
// times f16's. A lane holds a pair: entry i of the first half of what is summed, and entry i of the second.
#pragma once
#include "shared/transpose.h"

enum {
  ROW_LENGTH = 32700,  // Below 2^15 by what rounding may add.
  KEY_PEAK = 5790,     // With ROW_LENGTH and the root of SLAB, below 2^31.
  VALUE_PEAK = 8191,   // The same with the root of BLOCK.
  HALF_BLOCK = BLOCK / 2,
  WORD_VECTORS = 2,
  ROUNDS_IN_REGISTERS = REGISTERS > 16,
};

typedef int16_t Halves __attribute__((ext_vector_type(2 * LANES), aligned(2), may_alias));

// What one unit of each token's words stands for, and its inverse.
typedef struct {
  _Alignas(CACHE_LINE) float step[BLOCK], inverse[BLOCK];
} Steps;

INLINE u32v rounded_pairs(f32v low, f32v low_inverse, f32v high, f32v high_inverse) {
  const f32v rounder = 0x1.8p23f;  // Adding it leaves an integer in the low bits.
  return (__builtin_bit_cast(u32v, multiply_add(low, low_inverse, rounder)) & 0xFFFF) |
         __builtin_bit_cast(u32v, multiply_add(high, high_inverse, rounder)) << 16;
}

// Returns the row's step.
INLINE float round_row(const float* row, int64_t count, int32_t* pairs) {
  f32v squares = 1e-35f;  // More than what can underflow.
  for (int64_t at = 0; at < count; at += LANES) squares = multiply_add(load(row + at), load(row + at), squares);
  const float step = __builtin_elementwise_sqrt(sum_of_lanes(squares)) * (1.0f / ROW_LENGTH), inverse = 1 / step;
  for (int64_t at = 0; at < count / 2; at += LANES) {
    *(u32v*)(pairs + at) = rounded_pairs(load(row + at), inverse, load(row + count / 2 + at), inverse);
  }
  return step;
}

// As integers, NaN ranks highest, and so reaches the step.
INLINE Halves larger_halves(Halves peaks, const uint16_t* at) {
  return __builtin_elementwise_max(peaks, *(const Halves*)at & 0x7FFF);
}

INLINE void find_steps(const int is_bf16, const uint16_t* peaks, float largest_word, Steps* steps) {
  UNROLL for (int at = 0; at < BLOCK; at += LANES) {
    const f32v peak = widen_page(is_bf16, peaks + at) + 1e-30f;
    store(steps->step + at, peak * (1 / largest_word)), store(steps->inverse + at, largest_word / peak);
  }
}

INLINE void key_steps(const int is_bf16, const uint16_t* keys, int64_t channels, float largest_word, Steps* steps) {
  Halves peaks[BLOCK_VECTORS / 2] = {};
  _Pragma("unroll 2") for (int64_t k = 0; k < channels; ++k) {
    UNROLL for (int v = 0; v < BLOCK_VECTORS / 2; ++v)
      peaks[v] = larger_halves(peaks[v], keys + k * BLOCK + 2 * v * LANES);
  }
  uint16_t listed[BLOCK];
  __builtin_memcpy(listed, peaks, sizeof listed);
  find_steps(is_bf16, listed, largest_word, steps);
}

INLINE void value_steps(const int is_bf16, const uint16_t* values, int64_t width, Steps* steps) {
  uint16_t peaks[BLOCK];
  ROLLED for (int token = 0; token < BLOCK; token += 4) {
    Halves own[4] = {};
    ROLLED for (int64_t at = 0; at < width; at += 2 * LANES) {
      UNROLL for (int i = 0; i < 4; ++i)
        own[i] = larger_halves(own[i], values + (token + i) * width + at);
    }
    UNROLL for (int i = 0; i < 4; ++i)
      peaks[token + i] = __builtin_reduce_max(own[i]);
  }
  find_steps(is_bf16, peaks, VALUE_PEAK, steps);
}

// Rounding a slab fetches half as many bytes of the next page, and its first tiles the other half.
INLINE void fetch_next(const char** ahead, const int bytes) {
  prefetch(*ahead, bytes);
  *ahead += bytes;
}

// To pairs[channels / 2][BLOCK].
INLINE void round_keys(const int is_bf16, const uint16_t* keys, int64_t channels, const Steps* steps, uint32_t* pairs,
                       const char** ahead) {
  ROLLED for (int64_t k = 0; k < channels / 2; ++k, keys += BLOCK, pairs += BLOCK) {
    fetch_next(ahead, 2 * BLOCK);
    UNROLL for (int at = 0; at < BLOCK; at += LANES) {
      const f32v inverse = load(steps->inverse + at);
      *(u32v*)(pairs + at) = rounded_pairs(widen_page(is_bf16, keys + at), inverse,
                                           widen_page(is_bf16, keys + channels / 2 * BLOCK + at), inverse);
    }
  }
}

// From rows of `width` channels to pairs[HALF_BLOCK][channels].
INLINE void round_values(const int is_bf16, const uint16_t* values, int64_t width, int64_t channels, const Steps* steps,
                         uint32_t* pairs, const char** ahead) {
  ROLLED for (int token = 0; token < HALF_BLOCK; ++token, values += width, pairs += channels) {
    const f32v low = steps->inverse[token], high = steps->inverse[HALF_BLOCK + token];
    ROLLED for (int64_t first = 0; first < channels; first += 32) {
      fetch_next(ahead, CACHE_LINE);
      UNROLL for (int i = 0; i < 32; i += LANES) {
        const uint16_t* at = values + first + i;
        *(u32v*)(pairs + first + i) =
            rounded_pairs(widen_page(is_bf16, at), low, widen_page(is_bf16, at + HALF_BLOCK * width), high);
      }
    }
  }
}

INLINE void round_keys_as_values(const int is_bf16, const uint16_t* keys, int64_t channels, const Steps* steps,
                                 uint32_t* pairs) {
  ROLLED for (int token = 0; token < HALF_BLOCK; token += LANES) {
    const f32v low = load(steps->inverse + token), high = load(steps->inverse + HALF_BLOCK + token);
    ROLLED for (int64_t first = 0; first < channels; first += 4) {
      bytes square[4];
      UNROLL for (int i = 0; i < 4; ++i) {
        const uint16_t* at = keys + (first + i) * BLOCK + token;
        square[i] = (bytes)rounded_pairs(widen_page(is_bf16, at), low, widen_page(is_bf16, at + HALF_BLOCK), high);
      }
      store_transposed(4, square, (uint8_t*)(pairs + token * channels + first), 4 * channels);
    }
  }
}

// A single tile of rows rounds the page in its registers.
typedef enum { PAIRS, KEYS, VALUES, BF16_KEYS, BF16_VALUES } Source;

// out[r][column] += row_steps[r] * the sum of rows[r][k] * pairs[k][column], and for keys times the column's
// step.
typedef struct {
  const int32_t* rows[ATTENTION_ROWS];
  float row_steps[ATTENTION_ROWS], *out[ATTENTION_ROWS];
  const uint32_t* pairs;
  const uint16_t* page;  // What the pairs come from, in rows of `page_stride`.
  const Steps* steps;
  int64_t is_keys, depth, columns, page_stride;
  const char* ahead;
} WordProduct;

INLINE void word_product_tile(const Source source, const int rows, const WordProduct* p, int64_t column,
                              const char** ahead) {
  const int is_bf16 = source >= BF16_KEYS, rounds_keys = source == KEYS || source == BF16_KEYS;
  const int32_t* row[ATTENTION_ROWS];
  UNROLL for (int r = 0; r < rows; ++r)
    row[r] = p->rows[r];
  const int64_t depth = p->depth, columns = p->columns, page_stride = p->page_stride;
  const uint32_t* pairs = p->pairs + column;
  const uint16_t* page = p->page + column;
  const float* inverse = p->steps->inverse;
  f32v low[WORD_VECTORS], high[WORD_VECTORS];
  UNROLL for (int v = 0; v < WORD_VECTORS && rounds_keys; ++v)
    low[v] = high[v] = load(inverse + column + v * LANES);
  i32v dot[ATTENTION_ROWS][WORD_VECTORS] = {};
  ROLLED for (int64_t k = 0; k < depth; ++k, pairs += columns, page += page_stride) {
    fetch_next(ahead, (source == PAIRS ? 2 : 4) * WORD_VECTORS * LANES);
    u32v words[WORD_VECTORS];
    UNROLL for (int v = 0; v < WORD_VECTORS; ++v) {
      if (source != PAIRS && !rounds_keys)
        low[v] = v ? low[0] : inverse[k], high[v] = v ? high[0] : inverse[HALF_BLOCK + k];
      words[v] = source == PAIRS ? *(const u32v*)(pairs + v * LANES)
                                 : rounded_pairs(widen_page(is_bf16, page + v * LANES), low[v],
                                                 widen_page(is_bf16, page + depth * page_stride + v * LANES), high[v]);
    }
    UNROLL for (int r = 0; r < rows; ++r) {
      const i32v factors = row[r][k];
      UNROLL for (int v = 0; v < WORD_VECTORS; ++v)
        WORD_ADD(dot[r][v], words[v], factors);
    }
  }
  UNROLL for (int v = 0; v < WORD_VECTORS; ++v) {
    const int64_t at = column + v * LANES;
    f32v sum[ATTENTION_ROWS];
    UNROLL for (int r = 0; r < rows; ++r)
      sum[r] = to_floats(dot[r][v]);
    if (source == PAIRS ? p->is_keys : rounds_keys) {
      UNROLL for (int r = 0; r < rows; ++r)
        sum[r] *= load(p->steps->step + at);
    }
    // Repeated rows share their results, so all are read before any is written.
    UNROLL for (int r = 0; r < rows; ++r)
      sum[r] = multiply_add(sum[r], p->row_steps[r], load(p->out[r] + at));
    UNROLL for (int r = 0; r < rows; ++r)
      store(p->out[r] + at, sum[r]);
  }
}

INLINE void word_product_tiles(const Source source, const int rows, const WordProduct* p) {
  const char* ahead = p->ahead;
  ROLLED for (int64_t at = 0; at < p->columns; at += WORD_VECTORS * LANES)
    word_product_tile(source, rows, p, at, &ahead);
}

static void word_product(Source source, int rows, const WordProduct* p) {
#define CALL_TILES_FOR(each) \
  if (source == each) return rows <= 4 ? word_product_tiles(each, 4, p) : word_product_tiles(each, ATTENTION_ROWS, p)
  CALL_TILES_FOR(PAIRS);
  if (!ROUNDS_IN_REGISTERS) return;
  CALL_TILES_FOR(KEYS);
  CALL_TILES_FOR(VALUES);
  CALL_TILES_FOR(BF16_KEYS);
  CALL_TILES_FOR(BF16_VALUES);
}

// A rounded query is its pairs, slab by slab, and then each slab's step.
INLINE void round_queries(const Queries* all) {
  ROLLED for (int r = 0; r < all->count; ++r) {
    int32_t* pairs = all->rounded + r * all->rounded_width;
    float* steps = (float*)(pairs + all->depth / 2);
    ROLLED for (int64_t at = 0; at < all->depth; at += SLAB) {
      steps[at / SLAB] = round_row(all->query[r] + at, min(all->depth - at, SLAB), pairs + at / 2);
    }
  }
}

// Both sizes are multiples of 32. The queries are rounded at the first of the pages that they meet.
static void attend_in_words(int is_bf16, Queries* all, const uint16_t* page, const uint16_t* next_page,
                            int64_t page_size, int is_first) {
  const int64_t depth = all->depth, width = all->width;
  const uint16_t* values = page + depth * BLOCK;
  const int has_values = page_size > depth * BLOCK;
  _Alignas(CACHE_LINE) uint32_t pairs[HALF_BLOCK * SLAB];
  Steps steps;
  WordProduct p;
  p.pairs = pairs, p.steps = &steps;
  const int is_one_tile = ROUNDS_IN_REGISTERS && all->count <= ATTENTION_ROWS;
  if (is_first) round_queries(all);
#define FOR_TYPE(function, ...) (is_bf16 ? function(1, __VA_ARGS__) : function(0, __VA_ARGS__))

  ROLLED for (int64_t at = 0; at < depth; at += SLAB) {
    const int64_t channels = min(depth - at, SLAB);
    const char* ahead = (const char*)(next_page + at * BLOCK);
    FOR_TYPE(key_steps, page + at * BLOCK, channels, KEY_PEAK, &steps);
    const Source source = !is_one_tile ? PAIRS : is_bf16 ? BF16_KEYS : KEYS;
    if (source == PAIRS) FOR_TYPE(round_keys, page + at * BLOCK, channels, &steps, pairs, &ahead);
    p.is_keys = 1, p.depth = channels / 2, p.columns = p.page_stride = BLOCK, p.page = page + at * BLOCK;
    ROLLED for (int first = 0; first < all->count; first += ATTENTION_ROWS) {
      UNROLL for (int r = 0; r < ATTENTION_ROWS; ++r) {
        const int32_t* query = all->rounded + min(first + r, all->count - 1) * all->rounded_width;
        p.rows[r] = query + at / 2, p.out[r] = all->weights[first + r];
        p.row_steps[r] = ((const float*)query)[depth / 2 + at / SLAB];
      }
      p.ahead = first ? (const char*)pairs : ahead;
      OUTLINE word_product(source, all->count - first, &p);
    }
  }

  has_values ? FOR_TYPE(value_steps, values, width, &steps) : FOR_TYPE(key_steps, page, width, VALUE_PEAK, &steps);
  _Alignas(CACHE_LINE) int32_t weights[MOST_QUERIES][HALF_BLOCK];
  float weight_steps[MOST_QUERIES];
  ROLLED for (int r = 0; r < all->count; ++r)
    update_row(all, r);
  ROLLED for (int r = 0; r < all->count; ++r) {
    float scaled[BLOCK];
    UNROLL for (int at = 0; at < BLOCK; at += LANES) {
      const f32v weight = load(all->scores[r] + at);  // Without any, a token's step may be anything.
      store(scaled + at, weight == 0 ? 0 : weight * load(steps.step + at));
    }
    weight_steps[r] = round_row(scaled, BLOCK, weights[r]);
  }

  ROLLED for (int64_t at = 0; at < width; at += SLAB) {
    const int64_t channels = min(width - at, SLAB);
    const char* ahead = has_values ? (const char*)(next_page + (depth + at) * BLOCK) : (const char*)pairs;
    const Source source = !(is_one_tile && has_values) ? PAIRS : is_bf16 ? BF16_VALUES : VALUES;
    if (!has_values) FOR_TYPE(round_keys_as_values, page + at * BLOCK, channels, &steps, pairs);
    if (has_values && source == PAIRS) FOR_TYPE(round_values, values + at, width, channels, &steps, pairs, &ahead);
    p.is_keys = 0, p.depth = HALF_BLOCK, p.columns = channels, p.page_stride = width, p.page = values + at;
    ROLLED for (int first = 0; first < all->count; first += ATTENTION_ROWS) {
      UNROLL for (int r = 0; r < ATTENTION_ROWS; ++r) {
        const int own = min(first + r, all->count - 1);
        p.rows[r] = weights[own], p.row_steps[r] = weight_steps[own], p.out[r] = all->result[own] + at;
      }
      p.ahead = first ? (const char*)pairs : ahead;
      OUTLINE word_product(source, all->count - first, &p);
    }
  }
#undef FOR_TYPE
}
