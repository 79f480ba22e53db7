// Learned sparse attention: each token rates all the index keys that it sees, and lists its best.
//
// A key's rating is the sum over the heads of weight * relu(query . key). All keys get an estimate of it in 8 bits.
// Those whose estimates rank near the cutoff are then rated in f32, so that rounding does not decide among them.
#pragma once
#include "shared/cutoff.h"
#include "shared/entries.h"
#include "shared/softmax.h"
#include "shared/transpose.h"

#define RATED_HEADS 4  // In one tile.
// So many ranks on either side of the cutoff are rated again. Estimates are off by a quarter of that.
#define DOUBTFUL_RANKS(most) max(most / 8, 64)
// A head's query as `quantize_index_queries` writes it: its codes, its factor, and what its dot products start from.
#define INDEX_QUERY_WORDS(D) (D / 4 + 2)

enum { WIDEST_INDEX_KEY = 512, KEY_VECTORS = REGISTERS > 16 ? 4 : 2 };

// Rounds `D` values to bytes, each plus `bias`. Returns what one step stands for.
INLINE float round_to_codes(const float* values, Size D, const int bias, int8_t* codes) {
  i32x16 peaks = 0x05000000;  // 2^-117, whose step is still a normal number. As integers, NaN ranks highest.
  for (Size at = 0; at < D; at += 16)
    peaks = __builtin_elementwise_max(peaks, BITS_AS(i32x16, load_16(values + at)) & INT32_MAX);
  const float peak = BITS_AS(float, __builtin_reduce_max(peaks));
  for (Size at = 0; at < D; at += 16)
    *(i8x16*)(codes + at) = CONVERT(i8x16, BITS_AS(i32x16, FMA(load_16(values + at), 127 / peak, ROUNDER + bias)));
  return peak * (1.0f / 127);
}

INLINE void widen_entry(const uint16_t* entry, Size bits, Size D, float* values) {
  for (Size at = 0; at < D; at += 16) store_16(values + at, from_cached(bits, *(const u16x16*)(entry + at)));
}

// Heads that only fill up a tile get a factor of zero.
MICROKERNEL(quantize_index_queries, Size T, Size H, Size D, const float queries[T][H][D], const float weights[T][H],
            OUT int32_t quantized[T][round_up(H, RATED_HEADS)][INDEX_QUERY_WORDS(D)], GRID(token, T)) {
  ROLLED for (Size head = 0; head < round_up(H, RATED_HEADS); ++head) {
    int32_t* own = quantized[token][head];
    const float step = round_to_codes(queries[token][min(head, H - 1)], D, 0, (int8_t*)own);
    i32x16 sums = 0;
    for (Size at = 0; at < D / 4; at += 4) sums += CONVERT(i32x16, *(const i8x16*)(own + at));
    own[D / 4] = BITS_AS(int32_t, head < H ? step * weights[token][head] : 0.0f);
    own[D / 4 + 1] = -BYTE_BIAS * __builtin_reduce_add(sums);
  }
}

// BLOCK keys in bytes. A lane holds four channels of one key.
typedef struct {
  _Alignas(CACHE_LINE) uint32_t quads[WIDEST_INDEX_KEY / 4][BLOCK];
  float steps[BLOCK];
} IndexKeys;

// Quantizes the keys from `first` on, of which the last repeats past `count`. Those from `later` on will follow.
static void quantize_index_keys(const Entries* entries, Size bits, Size first, Size later, Size count,
                                IndexKeys* keys) {
  const Size D = entries->channels;
  _Alignas(CACHE_LINE) uint32_t codes[LANES][WIDEST_INDEX_KEY / 4];
  ROLLED for (int at = 0; at < BLOCK; at += LANES) {
    ROLLED for (int n = 0; n < LANES; ++n) {
      _Alignas(CACHE_LINE) float values[WIDEST_INDEX_KEY];
      const uint16_t* next = entry_at(entries, min(later + at + n, count - 1));
      ROLLED for (Size channel = 0; channel < D; channel += CACHE_LINE / 2)
        prefetch(next + channel, 1);
      widen_entry(entry_at(entries, min(first + at + n, count - 1)), bits, D, values);
      ROLLED for (Size quad = D / 4; quad % LANES; ++quad)
        codes[n][quad] = 0;
      keys->steps[at + n] = round_to_codes(values, D, BYTE_BIAS, (int8_t*)codes[n]);
    }
    ROLLED for (Size quad = 0; quad < D / 4; quad += LANES) {
      u32v square[LANES];
      UNROLL for (int n = 0; n < LANES; ++n)
        square[n] = *(const u32v*)&codes[n][quad];
      transpose_words(square);
      UNROLL for (int i = 0; i < LANES; ++i)
        *(u32v*)&keys->quads[quad + i][at] = square[i];
    }
  }
}

static void estimate_keys(const int32_t* query, Size heads, Size D, const IndexKeys* keys, float* estimates) {
  const Size stride = INDEX_QUERY_WORDS(D);
  ROLLED for (int at = 0; at < BLOCK; at += KEY_VECTORS * LANES) {
    f32v totals[KEY_VECTORS] = {};
    ROLLED for (const int32_t* own = query; own < query + heads * stride; own += RATED_HEADS * stride) {
      i32v dots[RATED_HEADS][KEY_VECTORS];
      UNROLL for (int i = 0; i < RATED_HEADS * KEY_VECTORS; ++i)
        dots[i / KEY_VECTORS][i % KEY_VECTORS] = own[i / KEY_VECTORS * stride + D / 4 + 1];
      _Pragma("unroll 2") for (Size quad = 0; quad < D / 16 * 4; ++quad) {
        u32v columns[KEY_VECTORS];
        UNROLL for (int v = 0; v < KEY_VECTORS; ++v)
          columns[v] = *(const u32v*)&keys->quads[quad][at + v * LANES];
        UNROLL for (int h = 0; h < RATED_HEADS; ++h) {
          const i32v factors = own[h * stride + quad];
          UNROLL for (int v = 0; v < KEY_VECTORS; ++v) {
            dots[h][v] = dot_add(8, dots[h][v], columns[v], factors);
            IN_ORDER(dots[h][v]);
          }
        }
      }
      UNROLL for (int h = 0; h < RATED_HEADS; ++h) {
        const f32v factor = BITS_AS(float, own[h * stride + D / 4]);
        UNROLL for (int v = 0; v < KEY_VECTORS; ++v)
          totals[v] = multiply_add(to_floats(__builtin_elementwise_max(dots[h][v], (i32v)0)), factor, totals[v]);
      }
    }
    UNROLL for (int v = 0; v < KEY_VECTORS; ++v)
      store(estimates + at + v * LANES, totals[v] * load(keys->steps + at + v * LANES));
  }
}

// Gives the sort key of each entry's estimate, for the tokens that see more than `most`. A workgroup takes a tile of
// tokens through every `splits`-th run of BLOCK entries.
MICROKERNEL(rate_entries, Size T, Size heads, Size words, const int32_t queries[T][heads][words], PAGES(const),
            Size bits, Size layer, BATCH(T), Size pool, Size most, LET(runs, ceil_div(M, pool)),
            LET(tile, min(ceil_div(T, B), 32)), LET(tiles, ceil_div(T, tile)),
            LET(splits, min(ceil_div(256, tiles), runs)),
            OUT int32_t ratings[T][runs * BLOCK], GRID(own_tile, tiles), GRID(split, splits)) {
  const Batch batch = OWN_BATCH;
  const Size end = min((own_tile + 1) * tile, T);
  ROLLED for (Size first = own_tile * tile, last; first < end; first = last) {
    Size count = 0;
    ROLLED for (last = first; last < end && sequences[last] == sequences[first]; ++last)
      count = max(count, (position_of(batch, last) + 1) / pool);
    const Entries entries = OWN_ENTRIES(sequence_of(batch, first), 0);
    ROLLED for (Size run = split * BLOCK; count > most && run < count; run += splits * BLOCK) {
      IndexKeys keys;
      OUTLINE quantize_index_keys(&entries, bits, run, run + splits * BLOCK, count, &keys);
      ROLLED for (Size token = first; token < last; ++token) {
        const int32_t seen = (position_of(batch, token) + 1) / pool;
        if (seen <= most || seen <= run) continue;
        _Alignas(CACHE_LINE) float estimates[BLOCK];
        OUTLINE estimate_keys(*queries[token], heads, entries.channels, &keys, estimates);
        UNROLL for (int at = 0; at < BLOCK; at += 16) {
          const i32x16 is_seen = LANE_NUMBERS + at < seen - (int32_t)run;
          *(i32x16*)&ratings[token][run + at] = is_seen ? sort_keys(load_16(estimates + at)) : INT32_MIN;
        }
      }
    }
  }
}

// Returns the ratings in f32 of LANES keys.
static f32v rate_exactly(const float* queries, const float* weights, Size H, Size D,
                         const float keys[LANES][WIDEST_INDEX_KEY + 16]) {
  f32v totals = 0;
  ROLLED for (Size head = 0; head < H; ++head) {
    f32v dots[LANES] = {};
    ROLLED for (Size at = 0; at < D; at += LANES) {
      const f32v query = load(queries + head * D + at);
      UNROLL for (int n = 0; n < LANES; ++n)
        dots[n] = multiply_add(query, load(keys[n] + at), dots[n]);
    }
    const f32v sums = reduce_each(true, dots);
    totals = multiply_add(LARGER(sums, 0), weights[head], totals);
  }
  return totals;
}

// Lists the `most` entries that each token rates best, or all that it sees, in ascending order.
MICROKERNEL(keep_best_entries, Size T, Size capacity, const int32_t estimates[T][capacity], Size H, Size D,
            const float queries[T][H][D], const float weights[T][H], PAGES(const), Size bits, Size layer, BATCH(T),
            Size pool, Size most, LET(room, round_up(most + DOUBTFUL_RANKS(most), 16)), OUT int64_t selected[T][most],
            SCRATCH int64_t candidates[T][room], SCRATCH int32_t ratings[T][room], GRID(token, T)) {
  const Size seen = (position_of(OWN_BATCH, token) + 1) / pool, count = min(seen, most + DOUBTFUL_RANKS(most));
  ROLLED for (Size entry = 0; seen <= most && entry < seen; ++entry)
    selected[token][entry] = entry;
  if (seen <= most) return;

  OUTLINE list_highest(estimates[token], seen, count, candidates[token]);
  int32_t *own = ratings[token], beyond_doubt = INT32_MAX;
  ROLLED for (Size i = 0; i < room; ++i)
    own[i] = i < count ? estimates[token][candidates[token][i]] : INT32_MIN;
  const Size certain = most - DOUBTFUL_RANKS(most);
  OUTLINE if (certain > 0)
    beyond_doubt = find_cutoff(own, 0, count, certain);
  const Entries entries = OWN_ENTRIES(sequence_of(OWN_BATCH, token), 0);
  ROLLED for (Size next = 0; next < count;) {
    _Alignas(CACHE_LINE) float keys[LANES][WIDEST_INDEX_KEY + 16];
    Size places[LANES], taken = 0;
    ROLLED for (; next < count && taken < LANES; ++next) {
      if (own[next] <= beyond_doubt) places[taken++] = next;
      own[next] = INT32_MAX;
    }
    if (!taken) break;
    ROLLED for (int n = 0; n < LANES; ++n)
      widen_entry(entry_at(&entries, candidates[token][places[min(n, taken - 1)]]), bits, D, keys[n]);
    f32v exact;
    OUTLINE exact = rate_exactly(*queries[token], weights[token], H, D, keys);
    ROLLED for (Size n = 0; n < taken; ++n)
      own[places[n]] = sort_key(exact[n]);
  }
  OUTLINE list_highest(own, count, most, selected[token]);
  ROLLED for (Size i = 0; i < most; ++i)
    selected[token][i] = candidates[token][selected[token][i]];
}
