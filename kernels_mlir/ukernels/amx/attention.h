// Attention's two products on bf16 tiles, for pages of any type.
//
// Where 16 bits are allowed, each factor is one term in bf16. Otherwise it is the sum of two, and three of
// the four products are made, which leaves an error of about 2^-16. A lane holds a pair: entries i and i + 16
// of a group of 32.
#pragma once
#include "amx/softmax.h"
#include "amx/tiles.h"
#include "shared/float_attention.h"

enum { SLAB_STEPS = SLAB / 32, TILE_PAIR = 2 * TILE_WIDTH, MOST_TERMS = 2 };
enum { ROW_WORDS = SLAB / 2 };

// Some rows, and 32 columns, of at most a slab's depth.
typedef struct {
  _Alignas(CACHE_LINE) uint32_t rows[MOST_QUERIES][ROW_WORDS];
  uint32_t columns[SLAB_STEPS][2][TILE_HEIGHT][TILE_WIDTH];
} Term;

INLINE int attention_suits_tiles(const Queries* all) {
  return all->count >= fewest_for_tiles.attention_rows && (all->depth | all->width) % 32 == 0;
}

// Beside tiles, vectors multiply at half their rate. So a single term of a page is cut as it is, and the
// scores' scale and the weights make up for the three bits that f16 then loses.
INLINE float page_excess(int bits, int terms) { return bits == 16 && terms == 1 ? 1 + 0.61f / 256 : 1; }

// `bits` tell what the floats were made from. What a single term loses is left to the caller.
INLINE u32v single_term(const int bits, f32v low, f32v high) {
  if (bits != BF16_PAGES) return cut_to_pairs(low, high);
  return __builtin_bit_cast(u32v, low) >> 16 | __builtin_bit_cast(u32v, high);  // The shifts cancel.
}

// `at` is in the first term.
INLINE void store_terms(const int bits, const int terms, uint32_t* at, f32v low, f32v high) {
  if (terms == 1) return (void)(*(u32v*)at = single_term(bits, low, high));
  const u32v first = *(u32v*)at = cut_to_pairs(low * BEFORE_CUTTING, high * BEFORE_CUTTING);
  low -= as_floats(first << 16), high -= as_floats(first & 0xFFFF0000u);
  *(u32v*)(at + sizeof(Term) / 4) = cut_to_pairs(low * BEFORE_CUTTING, high * BEFORE_CUTTING);
}

// The channels from `from` on, to rows that are `stride` words apart.
INLINE void split_queries(const int terms, const Queries* all, int64_t from, int64_t channels, uint32_t* to,
                          int64_t stride) {
  const float excess = terms == 1 ? BEFORE_CUTTING : 1;
  ROLLED for (int r = 0; r < all->count; ++r, to += stride) {
    ROLLED for (int64_t at = 0; at < channels; at += 32) {
      const float* group = all->query[r] + from + at;
      UNROLL for (int i = 0; i < TILE_WIDTH; i += LANES) {
        store_terms(32, terms, to + at / 2 + i, load(group + i) * excess, load(group + TILE_WIDTH + i) * excess);
      }
    }
  }
}

// Turns the scores into weights, as the rows of `to`.
INLINE void weigh(int bits, const int terms, Queries* all, float* shrinks, Term* to) {
  f32v lanes[MOST_QUERIES];
  raise_maxima(all, lanes, shrinks);
  const float excess = page_excess(bits, terms) * (terms == 1 ? BEFORE_CUTTING : 1);
  ROLLED for (int r = 0; r < all->count; ++r) {
    f32v weights[BLOCK_VECTORS], sums;
    const f32v maximum = all->maxima[r];
    UNROLL for (int v = 0; v < BLOCK_VECTORS; ++v) {
      weights[v] = exp2_times(excess, terms == 1 ? 3 : 6, load(all->scores[r] + v * LANES) - maximum);
      sums = v ? sums + weights[v] : weights[v];
    }
    lanes[r] = sums;
    UNROLL for (int at = 0; at < BLOCK / 2; at += LANES) {
      const int low = at + at / TILE_WIDTH * TILE_WIDTH;
      store_terms(32, terms, to->rows[r] + at, weights[low / LANES], weights[(low + TILE_WIDTH) / LANES]);
    }
  }
  add_to_totals(all, lanes, excess, shrinks);
}

// Of 32 tokens from `token` on, the channels from `from` on.
INLINE void split_keys(const int bits, const int terms, Side keys, int64_t from, int64_t steps, int token, Term* to,
                       const char** ahead) {
  const int size = bits >= 16 ? 2 : 1, row_bytes = BLOCK * size, high_row = bits == 4 ? 0 : TILE_HEIGHT;
  ROLLED for (int64_t step = 0, group = from / 32; step < steps; ++step, ++group) {
    const uint8_t* codes = keys.codes + group * (TILE_HEIGHT + high_row) * row_bytes + token * size;
    f32v scales[TILE_PAIR / LANES];
    UNROLL for (int i = 0; i < TILE_PAIR; i += LANES)
      scales[i / LANES] = bits < 16 ? load(keys.scales + group * BLOCK + token + i) : 1;
    _Pragma("unroll 4") for (int k = 0; k < TILE_HEIGHT; ++k, codes += row_bytes) {
      keep_ahead(bits, 2 * TILE_PAIR, ahead);
      UNROLL for (int i = 0; i < TILE_PAIR; i += LANES) {
        const f32v low = read_levels(bits, codes + i * size, 0),
                   high = read_levels(bits, codes + high_row * row_bytes + i * size, 1);
        store_terms(bits, terms, &to->columns[step][i / TILE_WIDTH][k][i % TILE_WIDTH], low * scales[i / LANES],
                    high * scales[i / LANES]);
      }
    }
  }
}

INLINE f32v value_levels(const int bits, Side values, int64_t group, int token, const int channel) {
  const uint8_t* codes = values.codes + (token * values.width + 32 * group) * (bits & ~1) / 8;
  const f32v levels = read_levels(bits, codes + (bits == 4 ? channel % 16 : channel * (bits & ~1) / 8), channel / 16);
  return bits < 16 ? levels * values.scales[group * BLOCK + token] : levels;
}

// One group of channels of all tokens.
INLINE void split_values(const int bits, const int terms, Side values, int64_t group, Term* to, const char** ahead) {
  ROLLED for (int step = 0; step < BLOCK / 32; ++step) {
    _Pragma("unroll 4") for (int k = 0; k < TILE_HEIGHT; ++k) {
      keep_ahead(bits, 2 * TILE_PAIR, ahead);
      UNROLL for (int i = 0; i < TILE_PAIR; i += LANES) {
        store_terms(bits, terms, &to->columns[step][i / TILE_WIDTH][k][i % TILE_WIDTH],
                    value_levels(bits, values, group, 32 * step + k, i),
                    value_levels(bits, values, group, 32 * step + TILE_HEIGHT + k, i));
      }
    }
  }
}

// The same from 16-bit keys, whose channels have the tokens innermost.
INLINE void split_keys_as_values(const int bits, Side keys, int64_t group, Term* to) {
  ROLLED for (int part = 0; part < BLOCK / 2 * TILE_PAIR / LANES / LANES; ++part) {
    const int channel = part * LANES % TILE_PAIR, pair = part * LANES / TILE_PAIR * LANES;
    const uint16_t* codes =
        (const uint16_t*)keys.codes + (32 * group + channel) * BLOCK + pair + pair / TILE_HEIGHT * TILE_HEIGHT;
    u32v square[LANES];
    UNROLL for (int i = 0; i < LANES; ++i, codes += BLOCK) {
      square[i] =
          single_term(bits, widen_page(bits == BF16_PAGES, codes), widen_page(bits == BF16_PAGES, codes + TILE_HEIGHT));
    }
    transpose_words(square);
    uint32_t* at = &to->columns[pair / TILE_HEIGHT][channel / TILE_WIDTH][pair % TILE_HEIGHT][channel % TILE_WIDTH];
    UNROLL for (int i = 0; i < LANES; ++i)
      *(u32v*)(at + i * TILE_WIDTH) = square[i];
  }
}

// Their weights are zero, but they may hold NaN.
INLINE void clear_stale_values(int terms, int visible, Term* to) {
  ROLLED for (int token = visible; token < BLOCK; ++token) {
    ROLLED for (int i = 0; i < terms * TILE_PAIR; i += LANES) {
      uint32_t* at = &to[i / TILE_PAIR].columns[token / 32][i / TILE_WIDTH % 2][token % TILE_HEIGHT][i % TILE_WIDTH];
      *(u32v*)at &= token % 32 < TILE_HEIGHT ? 0xFFFF0000u : 0xFFFFu;
    }
  }
}

// The rows of a product: their first term, with the words from one to the next.
typedef struct {
  const uint32_t* words;
  int64_t stride, count;
} Left;

// sums[r][0 ... 32) = left[r] * columns, or that is added to them. They have room for whole tiles, BLOCK
// apart.
static void term_products(const Left* left, const Term* factors, int terms, int64_t steps, int adds, float* sums) {
  ROLLED for (int first = 0; first < left->count; first += 2 * TILE_HEIGHT) {
    const int two = first + TILE_HEIGHT < left->count, second = first + two * TILE_HEIGHT;
    float *upper = sums + first * BLOCK, *lower = sums + second * BLOCK;
    adds ? load_sums(two, upper, lower, 4 * BLOCK) : zero_sums(two);
    ROLLED for (int product = 0; product < 2 * terms - 1; ++product) {
      const uint32_t* rows = left->words + product % 2 * sizeof(Term) / 4;
      const Term* right = factors + product / 2;
      ROLLED for (int64_t step = 0; step < steps; ++step, rows += TILE_WIDTH) {
        ADD_PRODUCTS(_tile_dpbf16ps, _tile_loadd, two, rows + first * left->stride, rows + second * left->stride,
                     4 * left->stride, right->columns[step][0], right->columns[step][1]);
      }
    }
    store_sums(two, upper, lower, 4 * BLOCK);
  }
}

INLINE void score_on_tiles(const int bits, const int terms, Queries* all, const Page* page, Term* factors) {
  const char* ahead = (const char*)page->next_keys;
  ROLLED for (int64_t at = 0; at < all->depth; at += SLAB) {
    const int64_t channels = min(all->depth - at, SLAB);
    Left queries = {(const uint32_t*)all->rounded + at / 2, all->rounded_width, all->count};
    if (!all->rounded_width) {
      split_queries(terms, all, at, channels, factors->rows[0], ROW_WORDS);
      queries = (Left){factors->rows[0], ROW_WORDS, all->count};
    }
    ROLLED for (int token = 0; token < BLOCK; token += TILE_PAIR) {
      split_keys(bits, terms, page->keys, at, channels / 32, token, factors, &ahead);
      OUTLINE term_products(&queries, factors, terms, channels / 32, at != 0, all->scores[0] + token);
    }
  }
}

INLINE void add_values_on_tiles(const int bits, const int terms, Queries* all, Page* page, Term* factors,
                                const float* shrinks) {
  const Left weights = {factors->rows[0], ROW_WORDS, all->count};
  const int reads_keys = terms == 1 && !page->has_values;
  const int64_t slab = page->has_values || reads_keys ? all->width : SLAB;
  float* sums = all->scores[0];  // The weights have moved out.
  ROLLED for (int64_t at = 0; at < all->width; at += slab) {
    const Side values = reads_keys ? page->values : values_from(page, bits, at);
    const char* ahead = values_ahead(page);
    ROLLED for (int64_t group = 0; group < values.width / 32; ++group) {
      reads_keys ? split_keys_as_values(bits, page->keys, group, factors)
                 : split_values(bits, terms, values, group, factors, &ahead);
      clear_stale_values(terms, all->visible[0], factors);
      OUTLINE term_products(&weights, factors, terms, BLOCK / 32, 0, sums);
      ROLLED for (int r = 0; r < weights.count; ++r) {
        float* home = all->result[r] + at + 32 * group;
        const float shrink = shrinks[r];
        UNROLL for (int i = 0; i < TILE_PAIR; i += LANES)
          store(home + i, multiply_add(load(home + i), shrink, load(sums + r * BLOCK + i)));
      }
    }
  }
}

// Pages in bf16 always come with one term, and quantized ones never.
#define FOR_PAGE_TYPE(function, ...)                                                         \
  (bits == 4    ? function(4, 2, __VA_ARGS__)                                                \
   : bits == 8  ? function(8, 2, __VA_ARGS__)                                                \
   : bits == 16 ? (terms == 1 ? function(16, 1, __VA_ARGS__) : function(16, 2, __VA_ARGS__)) \
                : function(BF16_PAGES, 1, __VA_ARGS__))

static void attend_on_tiles(int bits, Queries* all, Page* page, int is_first) {
  const int terms = all->rounded_width || bits == BF16_PAGES ? 1 : 2;
  if (all->rounded_width && is_first) split_queries(1, all, 0, all->depth, (uint32_t*)all->rounded, all->rounded_width);
  all->scale *= page_excess(bits, terms);
  Term factors[MOST_TERMS];
  configure_tiles(TILE_HEIGHT);
  FOR_PAGE_TYPE(score_on_tiles, all, page, factors);
  int see_the_same = 1;
  ROLLED for (int r = 0; r < all->count; ++r)
    see_the_same &= all->visible[r] == all->visible[0];
  if (see_the_same) {
    float shrinks[MOST_QUERIES];
    terms == 1 ? weigh(bits, 1, all, shrinks, factors) : weigh(bits, 2, all, shrinks, factors);
    FOR_PAGE_TYPE(add_values_on_tiles, all, page, factors, shrinks);
  }
  _tile_release();
  if (see_the_same) return;
  // On tiles, a NaN in a later token would reach the rows before it.
  ROLLED for (int r = 0; r < all->count; ++r)
    update_row(all, r);
  OUTLINE add_page_values(bits, all, page);
}
