// Attention's two products on bf16 tiles, for pages of any type.
//
// Where 16 bits are allowed, each factor is one term in bf16. Otherwise it is the sum of two, and three of
// the four products are made, which leaves an error of about 2^-16. A lane holds a pair: entries i and i + 16
// of a group of 32.
#pragma once
#include "amx/tiles.h"
#include "shared/float_attention.h"

enum { SLAB_STEPS = SLAB / 32, TILE_PAIR = 2 * TILE_WIDTH, MOST_TERMS = 2 };

// Some rows, and 32 columns, of at most a slab's depth.
typedef struct {
  _Alignas(CACHE_LINE) uint32_t rows[MOST_QUERIES][SLAB_STEPS][TILE_WIDTH];
  uint32_t columns[SLAB_STEPS][2][TILE_HEIGHT][TILE_WIDTH];
} Term;

INLINE int attention_suits_tiles(const Queries* all) {
  return all->count >= fewest_for_tiles.attention_rows && (all->depth | all->width) % 32 == 0;
}

// `at` is in the first term, and `bits` tell what the floats were made from.
INLINE void store_terms(const int bits, const int terms, uint32_t* at, f32v low, f32v high) {
  if (bits == BF16_PAGES) return (void)(*(u32v*)at = cut_to_pairs(low, high));
  const u32v first = cut_to_pairs(low * BEFORE_CUTTING, high * BEFORE_CUTTING);
  *(u32v*)at = first;
  if (terms == 1) return;
  low -= as_floats(first << 16), high -= as_floats(first & 0xFFFF0000u);
  *(u32v*)(at + sizeof(Term) / 4) = cut_to_pairs(low * BEFORE_CUTTING, high * BEFORE_CUTTING);
}

INLINE void split_rows(const int terms, const float* const* rows, int count, int64_t from, int64_t steps,
                       Term* to) {
  ROLLED for (int r = 0; r < count; ++r) {
    const float* row = rows[r] + from;
    ROLLED for (int64_t step = 0; step < steps; ++step, row += 32) {
      UNROLL for (int i = 0; i < TILE_WIDTH; i += LANES) {
        store_terms(32, terms, to->rows[r][step] + i, load(row + i), load(row + TILE_WIDTH + i));
      }
    }
  }
}

// Of 32 tokens from `token` on, the channels from `from` on.
INLINE void split_keys(const int bits, const int terms, Side keys, int64_t from, int64_t steps, int token,
                       Term* to, const char** ahead) {
  const int size = bits >= 16 ? 2 : 1, row_bytes = BLOCK * size, high_row = bits == 4 ? 0 : TILE_HEIGHT;
  ROLLED for (int64_t step = 0, group = from / 32; step < steps; ++step, ++group) {
    const uint8_t* codes = keys.codes + group * (TILE_HEIGHT + high_row) * row_bytes + token * size;
    f32v scales[TILE_PAIR / LANES];
    UNROLL for (int i = 0; i < TILE_PAIR; i += LANES) scales[i / LANES] =
        bits < 16 ? load(keys.scales + group * BLOCK + token + i) : 1;
    _Pragma("unroll 4") for (int k = 0; k < TILE_HEIGHT; ++k, codes += row_bytes) {
      keep_ahead(bits, 2 * TILE_PAIR, ahead);
      UNROLL for (int i = 0; i < TILE_PAIR; i += LANES) {
        const f32v low = read_levels(bits, codes + i * size, 0),
                   high = read_levels(bits, codes + high_row * row_bytes + i * size, 1);
        store_terms(bits, terms, &to->columns[step][i / TILE_WIDTH][k][i % TILE_WIDTH],
                    low * scales[i / LANES], high * scales[i / LANES]);
      }
    }
  }
}

INLINE f32v value_levels(const int bits, Side values, int64_t group, int token, const int channel) {
  const uint8_t* codes = values.codes + (token * values.width + 32 * group) * (bits & ~1) / 8;
  const f32v levels =
      read_levels(bits, codes + (bits == 4 ? channel % 16 : channel * (bits & ~1) / 8), channel / 16);
  return bits < 16 ? levels * values.scales[group * BLOCK + token] : levels;
}

// One group of channels of all tokens.
INLINE void split_values(const int bits, const int terms, Side values, int64_t group, Term* to,
                         const char** ahead) {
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

// Their weights are zero, but they may hold NaN.
INLINE void clear_stale_values(int terms, int visible, Term* to) {
  ROLLED for (int token = visible; token < BLOCK; ++token) {
    ROLLED for (int i = 0; i < terms * TILE_PAIR; i += LANES) {
      uint32_t* at =
          &to[i / TILE_PAIR].columns[token / 32][i / TILE_WIDTH % 2][token % TILE_HEIGHT][i % TILE_WIDTH];
      *(u32v*)at &= token % 32 < TILE_HEIGHT ? 0xFFFF0000u : 0xFFFFu;
    }
  }
}

// sums[r][0 ... 32) = rows[r] * columns, or that is added to them. They have room for whole tiles, BLOCK
// apart.
static void term_products(const Term* factors, int terms, int rows, int64_t steps, int adds, float* sums) {
  ROLLED for (int first = 0; first < rows; first += 2 * TILE_HEIGHT) {
    const int two = first + TILE_HEIGHT < rows, second = first + two * TILE_HEIGHT;
    float *upper = sums + first * BLOCK, *lower = sums + second * BLOCK;
    adds ? load_sums(two, upper, lower, 4 * BLOCK) : zero_sums(two);
    ROLLED for (int product = 0; product < 2 * terms - 1; ++product) {
      const Term *left = factors + product % 2, *right = factors + product / 2;
      ROLLED for (int64_t step = 0; step < steps; ++step) {
        ADD_PRODUCTS(_tile_dpbf16ps, _tile_loadd, two, left->rows[first][step], left->rows[second][step],
                     sizeof left->rows[0], right->columns[step][0], right->columns[step][1]);
      }
    }
    store_sums(two, upper, lower, 4 * BLOCK);
  }
}

INLINE void score_on_tiles(const int bits, const int terms, Queries* all, const Page* page, Term* factors) {
  const char* ahead = (const char*)page->next_keys;
  ROLLED for (int64_t at = 0; at < all->depth; at += SLAB) {
    const int64_t steps = min(all->depth - at, SLAB) / 32;
    split_rows(terms, all->query, all->count, at, steps, factors);
    ROLLED for (int token = 0; token < BLOCK; token += TILE_PAIR) {
      split_keys(bits, terms, page->keys, at, steps, token, factors, &ahead);
      OUTLINE term_products(factors, terms, all->count, steps, at != 0, all->scores[0] + token);
    }
  }
}

INLINE void add_values_on_tiles(const int bits, const int terms, Queries* all, Page* page, Term* factors) {
  split_rows(terms, (const float* const*)all->weights, all->count, 0, BLOCK / 32, factors);
  float* sums = all->scores[0];  // The weights have moved out.
  ROLLED for (int64_t at = 0; at < all->width; at += page->has_values ? all->width : SLAB) {
    const Side values = values_from(page, bits, at);
    const char* ahead = values_ahead(page);
    ROLLED for (int64_t group = 0; group < values.width / 32; ++group) {
      split_values(bits, terms, values, group, factors, &ahead);
      clear_stale_values(terms, all->visible[0], factors);
      OUTLINE term_products(factors, terms, all->count, BLOCK / 32, 0, sums);
      ROLLED for (int r = 0; r < all->count; ++r) {
        float* home = all->result[r] + at + 32 * group;
        UNROLL for (int i = 0; i < TILE_PAIR; i += LANES)
            store(home + i, load(home + i) + load(sums + r * BLOCK + i));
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

static void attend_on_tiles(int bits, Queries* all, Page* page, int terms) {
  Term factors[MOST_TERMS];
  configure_tiles(TILE_HEIGHT);
  FOR_PAGE_TYPE(score_on_tiles, all, page, factors);
  int see_the_same = 1;
  ROLLED for (int r = 0; r < all->count; ++r) {
    update_row(all, r);
    see_the_same &= all->visible[r] == all->visible[0];
  }
  if (see_the_same) FOR_PAGE_TYPE(add_values_on_tiles, all, page, factors);
  _tile_release();
  // On tiles, a NaN in a later token would reach the rows before it.
  OUTLINE if (!see_the_same)
    add_page_values(bits, all, page);
}
