// One step of online softmax: folds one cache block into the running state of some query rows.
//
// Blocks begin at fixed positions and a row reads only the tokens that it may see, so its bits are
// the same in prefill and decode, and stale cache contents never reach it.
#pragma once
#include "shared/vector.h"

enum {
  BLOCK = 64,
  NARROW = 16 / LANES,  // Values are padded to a whole multiple of this many vectors.
  WIDEST = 4,
  MOST_SCALES = BLOCK * 1024 / 32,  // A quantized cache has at most 1,024 channels.
};

// 2^x for x <= 0, to 2e-7 and exactly 1 at 0. It is 0 below -126, and keeps a NaN.
INLINE f32v exp2_nonpositive(f32v x) {
  const float rounder = 0x1.8p23f;  // Adding it leaves round(x) in the low bits.
  const f32v shifted = x + rounder, fraction = x - (shifted - rounder);
  static const float taylor[] = {1.3333558e-3f, 9.6181291e-3f, 5.5504109e-2f,
                                 2.4022651e-1f, 6.9314718e-1f, 1};
  f32v power = 1.5403530e-4f;
  UNROLL for (int i = 0; i < 6; ++i) power = multiply_add(power, fraction, taylor[i]);
  power *= as_floats((__builtin_bit_cast(u32v, shifted) + 127) << 23);
  return x < -126.0f ? 0.0f : power;
}

// The keys or the values of a page, as docs/cache.md draws them. A key's row is a channel, and a value's a
// token.
typedef struct {
  const uint8_t* codes;
  const float* scales;
  int64_t width;
} Side;

typedef int8_t i8v __attribute__((ext_vector_type(LANES), aligned(1), may_alias));

INLINE f32v read_side(const int bits, const int is_keys, Side side, int64_t row, int64_t at) {
  const uint64_t width = is_keys ? BLOCK : side.width;
  if (bits == 16) return widen_f16(*(const u16v*)((const uint16_t*)side.codes + row * width + at));
  // A group's first 16 channels are the low nibbles, and its others the high ones.
  const uint64_t channel = is_keys ? row : at, group = channel / 32, pair = group * 16 + channel % 16;
  const int64_t byte = bits == 8 ? row * width + at : is_keys ? pair * BLOCK + at : row * (width / 2) + pair;
  i32v levels = __builtin_convertvector(*(const i8v*)(side.codes + byte), i32v);
  if (bits == 4) levels = (levels >> (int32_t)(channel & 16) / 4 & 15) - 8;
  const f32v scales =
      is_keys ? load(side.scales + group * BLOCK + at) : side.scales[row * (width / 32) + group];
  return to_floats(levels) * scales;
}

// c[r][at ...] += a[r][k] * b[k][at ...] for k from `first` up to `last`.
// Each step also prefetches as many bytes from *ahead as it reads.
INLINE void product_tile(const int bits, const int is_keys, const int rows, const int vectors,
                         const float* const* a, Side b, int64_t first, int64_t last, float* const* c,
                         int64_t at, const char** ahead) {
  const int bytes = (vectors * LANES * (bits == 16 ? 32 : 2 * bits + 1) + 15) / 16;
  f32v sum[ATTENTION_ROWS][WIDEST];
  const float* row[ATTENTION_ROWS];
  UNROLL for (int r = 0; r < rows; ++r) {
    row[r] = a[r];
    UNROLL for (int v = 0; v < vectors; ++v) sum[r][v] = load(c[r] + at + v * LANES);
  }
  ROLLED for (int64_t k = first; k < last; ++k, *ahead += bytes) {
    prefetch(*ahead, bytes);
    f32v column[WIDEST];
    UNROLL for (int v = 0; v < vectors; ++v) column[v] = read_side(bits, is_keys, b, k, at + v * LANES);
    UNROLL for (int r = 0; r < rows; ++r) {
      const f32v factor = row[r][k];
      UNROLL for (int v = 0; v < vectors; ++v) {
        sum[r][v] = multiply_add(column[v], factor, sum[r][v]);
        IN_ORDER(sum[r][v]);
      }
    }
  }
  UNROLL for (int r = 0; r < rows; ++r) {
    UNROLL for (int v = 0; v < vectors; ++v) store(c[r] + at + v * LANES, sum[r][v]);
  }
}

INLINE void product_row_of_tiles(const int bits, const int is_keys, const int rows, const float* const* a,
                                 Side b, int64_t first, int64_t last, float* const* c, const char* ahead) {
  // As wide as the registers allow, to have enough independent sums in flight.
  const int wide = (rows + 2) * WIDEST <= REGISTERS ? WIDEST : 2, narrow = bits == 16 ? NARROW : 2;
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
DEFINE_PRODUCT(times_q8_keys, 8, 1)
DEFINE_PRODUCT(times_q8_values, 8, 0)
DEFINE_PRODUCT(times_q4_keys, 4, 1)
DEFINE_PRODUCT(times_q4_values, 4, 0)

INLINE void product(int bits, const int is_keys, int rows, const float* const* a, Side b, int64_t first,
                    int64_t last, float* const* c, const void* ahead) {
  OUTLINE if (bits == 16) {
    times_f16(rows, a, b, first, last, c, ahead);
  } else if (bits == 8) {
    is_keys ? times_q8_keys(rows, a, b, first, last, c, ahead)
            : times_q8_values(rows, a, b, first, last, c, ahead);
  } else {
    is_keys ? times_q4_keys(rows, a, b, first, last, c, ahead)
            : times_q4_values(rows, a, b, first, last, c, ahead);
  }
}

// Turns a row's scores into weights under its new maximum, and rescales what it has summed so far.
INLINE void soften(float* scores, int visible, float scale, float* maximum, float* total, float* out,
                   int64_t width) {
  f32v* score = (f32v*)scores;
  UNROLL for (int v = 0; v < BLOCK / LANES; ++v) score[v] *= scale;
  for (int token = visible; token < BLOCK; ++token) scores[token] = -__builtin_inff();
  f32v peaks = *maximum;
  UNROLL for (int v = 0; v < BLOCK / LANES; ++v) peaks = score[v] > peaks ? score[v] : peaks;
  const float peak = __builtin_reduce_max(peaks);

  f32v sums = 0;
  UNROLL for (int v = 0; v < BLOCK / LANES; ++v) sums += score[v] = exp2_nonpositive(score[v] - peak);
  if (peak != *maximum) {
    const f32v shrink = exp2_nonpositive(*maximum - peak);
    for (int64_t at = 0; at < width; at += LANES) store(out + at, load(out + at) * shrink);
    *total *= shrink[0];
    *maximum = peak;
  }
  UNROLL for (int span = LANES / 2; span; span /= 2) {
    UNROLL for (int lane = 0; lane < span; ++lane) sums[lane] += sums[lane + span];
  }
  *total += sums[0];
}

INLINE void widen_scales(const uint16_t* halves, int64_t channels, float* scales) {
  const int64_t count = min(channels / 32 * BLOCK, MOST_SCALES);
  ROLLED for (int64_t at = 0; at < count; at += LANES)
      store(scales + at, widen_f16(*(const u16v*)(halves + at)));
}

// Row r is row heads[r] of `queries` and of `out`, and sees lengths[r] tokens. The page holds those from
// position `start` on. `scale` includes log2(e).
int ktiree_attend_block(const float* queries, int64_t queries_at, const uint16_t* page, int64_t page_at,
                        const uint16_t* next_page, int64_t next_page_at, const int32_t* heads,
                        int64_t heads_at, const int32_t* lengths, int64_t lengths_at, float* maxima,
                        int64_t maxima_at, float* totals, int64_t totals_at, float* out, int64_t out_at,
                        int64_t rows, int64_t depth, int64_t width, int64_t bits, int64_t start,
                        float scale) {
  page += page_at, next_page += next_page_at;
  const int64_t halves = BLOCK * bits / 16, values_at = depth * (halves + (bits == 16 ? 0 : BLOCK / 32));
  _Alignas(CACHE_LINE) float key_scales[MOST_SCALES], value_scales[MOST_SCALES];
  if (bits < 16) {
    widen_scales(page + depth * halves, depth, key_scales);
    widen_scales(page + values_at + width * halves, width, value_scales);
  }
  const Side keys = {(const uint8_t*)page, key_scales, BLOCK};
  const Side values = {(const uint8_t*)(page + values_at), value_scales, width};
  for (int64_t first = 0; first < rows; first += ATTENTION_ROWS) {
    const int count = min(rows - first, ATTENTION_ROWS);
    _Alignas(CACHE_LINE) float scores[ATTENTION_ROWS][BLOCK];
    const float* query[ATTENTION_ROWS];
    float *weights[ATTENTION_ROWS], *result[ATTENTION_ROWS];
    int visible[ATTENTION_ROWS], visible_to_all = BLOCK;
    ROLLED for (int r = 0; r < ATTENTION_ROWS; ++r) {
      const int own = min(r, count - 1);
      const int64_t head = heads[heads_at + first + own], seen = lengths[lengths_at + first + own] - start;
      query[r] = queries + queries_at + head * depth;
      result[r] = out + out_at + head * width;
      weights[r] = scores[own];
      visible[r] = seen < 0 ? 0 : min(seen, BLOCK);
      visible_to_all = min(visible_to_all, visible[r]);
      UNROLL for (int v = 0; v < BLOCK / LANES; ++v) store(scores[own] + v * LANES, 0);
    }

    product(bits, 1, count, query, keys, 0, depth, weights, next_page);
    for (int r = 0; r < count; ++r) {
      soften(scores[r], visible[r], scale, &maxima[maxima_at + first + r], &totals[totals_at + first + r],
             result[r], width);
    }
    const float* const* weighing = (const float* const*)weights;
    product(bits, 0, count, weighing, values, 0, visible_to_all, result, next_page + values_at);
    for (int r = 0; r < count; ++r) {
      if (visible[r] == visible_to_all) continue;
      product(bits, 0, 1, weighing + r, values, visible_to_all, visible[r], result + r, page);
    }
  }
  return 0;
}
