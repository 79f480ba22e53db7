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

typedef float WideKeys[LANES][WIDEST_INDEX_KEY + 16];

// Returns a query's products with LANES keys.
INLINE f32v multiply_exactly(const float* query, Size D, const WideKeys keys) {
  f32v dots[LANES] = {};
  ROLLED for (Size at = 0; at < D; at += LANES) {
    const f32v factors = load(query + at);
    UNROLL for (int n = 0; n < LANES; ++n)
      dots[n] = multiply_add(factors, load(keys[n] + at), dots[n]);
  }
  return reduce_each(true, dots);
}

// One token's query, with the keys that it rates.
typedef struct {
  Entries entries;
  const float *queries, *weights;
  Size heads, bits;
} Rater;

// Returns the ratings in f32 of LANES keys.
static f32v rate_exactly(const Rater* rater, const WideKeys keys) {
  const Size D = rater->entries.channels;
  f32v totals = 0;
  ROLLED for (Size head = 0; head < rater->heads; ++head) {
    const f32v sums = multiply_exactly(rater->queries + head * D, D, keys);
    totals = multiply_add(LARGER(sums, 0), rater->weights[head], totals);
  }
  return totals;
}

// Lists the `most` best of so many `blocks` in ascending order. A block has `size` entries, and the rating of its best.
// One whose estimate is INT32_MIN stays last.
INLINE void keep_best(const Rater* rater, const int32_t* estimates, Size blocks, Size size, Size most,
                      int64_t* candidates, int32_t* ratings, int64_t* selected) {
  const Size count = min(blocks, most + DOUBTFUL_RANKS(most)), certain = most - DOUBTFUL_RANKS(most);
  OUTLINE list_highest(estimates, blocks, count, candidates);
  ROLLED for (Size i = 0; i < round_up(count, 16); ++i)
    ratings[i] = i < count ? estimates[candidates[i]] : INT32_MIN;
  int32_t beyond_doubt = INT32_MAX;
  OUTLINE if (certain > 0)
    beyond_doubt = find_cutoff(ratings, 0, count, certain);
  ROLLED for (Size next = 0; next < count * size;) {
    _Alignas(CACHE_LINE) WideKeys keys;
    Size places[LANES], taken = 0;
    ROLLED for (; next < count * size && taken < LANES; ++next) {
      const int32_t estimate = estimates[candidates[next / size]];
      if (estimate <= beyond_doubt && estimate != INT32_MIN) places[taken++] = next;
      if (next % size == 0) ratings[next / size] = estimate > beyond_doubt ? INT32_MAX : INT32_MIN;
    }
    if (!taken) break;
    ROLLED for (int n = 0; n < LANES; ++n) {
      const Size place = places[min(n, taken - 1)], entry = candidates[place / size] * size + place % size;
      widen_entry(entry_at(&rater->entries, entry), rater->bits, rater->entries.channels, keys[n]);
    }
    f32v exact;
    OUTLINE exact = rate_exactly(rater, keys);
    ROLLED for (Size n = 0; n < taken; ++n)
      ratings[places[n] / size] = max(ratings[places[n] / size], sort_key(exact[n]));
  }
  OUTLINE list_highest(ratings, count, most, selected);
  ROLLED for (Size i = 0; i < most; ++i)
    selected[i] = candidates[selected[i]];
}

// The parameters of a choice among the results of `rate_entries`, and the token's `Rater` in its body.
#define CHOOSING                                                                                             \
  Size T, Size capacity, const int32_t estimates[T][capacity], Size H, Size D, const float queries[T][H][D], \
      const float weights[T][H], PAGES(const), Size bits, Size layer, BATCH(T), Size pool, Size most,        \
      LET(room, round_up(most + DOUBTFUL_RANKS(most), 16)), OUT int64_t selected[T][most],                   \
      SCRATCH int64_t candidates[T][room], SCRATCH int32_t ratings[T][room], GRID(token, T)
#define OWN_RATER \
  (Rater) { OWN_ENTRIES(sequence_of(OWN_BATCH, token), 0), *queries[token], weights[token], H, bits }

// Lists the `most` entries that each token rates best, or all that it sees, in ascending order.
MICROKERNEL(keep_best_entries, CHOOSING) {
  const Size seen = (position_of(OWN_BATCH, token) + 1) / pool;
  ROLLED for (Size entry = 0; seen <= most && entry < seen; ++entry)
    selected[token][entry] = entry;
  if (seen > most)
    keep_best(&OWN_RATER, estimates[token], seen, 1, most, candidates[token], ratings[token], selected[token]);
}

// Lists the `most` best blocks of `size` entries before each token's newest block, if it has more than that.
MICROKERNEL(keep_candidate_blocks, CHOOSING, Size size, SCRATCH int32_t peaks[T][round_up(capacity / size, 16)]) {
  const Size count = ((position_of(OWN_BATCH, token) + 1) / pool - 1) / size;
  if (count <= most) return;
  ROLLED for (Size block = 0; block < round_up(count, 16); ++block) {
    int32_t peak = INT32_MIN;
    for (Size i = 0; i < size && block < count; ++i) peak = max(peak, estimates[token][block * size + i]);
    peaks[token][block] = peak;
  }
  keep_best(&OWN_RATER, peaks[token], count, size, most, candidates[token], ratings[token], selected[token]);
}

// Gives the lowest estimate to the entries in the blocks that `keep_candidate_blocks` did not keep.
MICROKERNEL(hide_other_blocks, Size T, Size capacity, INOUT int32_t estimates[T][capacity], Size most,
            const int64_t kept[T][most], const int64_t positions[T], Size pool, Size size, GRID(token, T)) {
  const Size count = (min((clamped(positions[token], INT32_MAX) + 1) / pool, capacity) - 1) / size;
  ROLLED for (Size block = 0, next = 0; block < count && count > most; ++block) {
    const bool is_kept = next < most && kept[token][next] == block;
    for (Size i = 0; i < size && !is_kept; ++i) estimates[token][block * size + i] = INT32_MIN;
    next += is_kept;
  }
}
