// Learned sparse attention: each token rates all the index keys that it sees, and lists its best.
#pragma once
#include "shared/cutoff.h"
#include "shared/paging.h"

enum {
  KEYS_AT_ONCE = LANES == 16 ? 8 : 4,  // Enough sums to hide the latency of an fma.
  WIDEST_INDEX_KEY = 512,
};

// Gives the sort key of each entry's sum of weight * relu(query . key) over the heads. A token's `queries`
// have their heads innermost, and their last row holds the heads' weights. A workgroup takes every
// `splits`-th run of 64 entries.
MICROKERNEL(rate_entries, Size T, Size query_rows, Size H, const float queries[T][query_rows][H], PAGES(const),
            Size bits, Size layer, BATCH(T), Size pool, Size most, LET(runs, ceil_div(M, pool)),
            LET(splits, min(ceil_div(256, T), runs)), OUT int32_t ratings[T][runs * BLOCK], GRID(token, T),
            GRID(split, splits)) {
  const Batch batch = OWN_BATCH;
  const Size D = query_rows - 1, sequence = sequence_of(batch, token), seen = (position_of(batch, token) + 1) / pool;
  ROLLED for (Size run = split * BLOCK; seen > most && run < seen; run += splits * BLOCK) {
    ROLLED for (Size first = run; first < run + BLOCK; first += KEYS_AT_ONCE) {
      _Alignas(CACHE_LINE) float keys[KEYS_AT_ONCE][WIDEST_INDEX_KEY];
      ROLLED for (int n = 0; n < KEYS_AT_ONCE; ++n) {
        const uint16_t* key =
            pages[layer][0][0] + entry_offset(batch, sequence, min(first + n, seen - 1), pool, D, kv_heads * page_size);
        for (Size at = 0; at < D; at += 16) store_16(&keys[n][at], from_cached(bits, *(const u16x16*)(key + at)));
      }
      f32x16 totals[KEYS_AT_ONCE] = {};
      ROLLED for (Size head = 0; head < H; head += 16) {
        f32x16 dots[KEYS_AT_ONCE] = {};
        ROLLED for (Size channel = 0; channel < D; ++channel) {
          const f32x16 query = load_16(&queries[token][channel][head]);
          UNROLL for (int n = 0; n < KEYS_AT_ONCE; ++n)
            dots[n] = FMA(query, keys[n][channel], dots[n]);
        }
        const f32x16 weights = load_16(&queries[token][D][head]);
        UNROLL for (int n = 0; n < KEYS_AT_ONCE; ++n)
          totals[n] = FMA(LARGER(dots[n], 0), weights, totals[n]);
      }
      UNROLL for (int n = 0; n < KEYS_AT_ONCE; ++n)
        ratings[token][first + n] = first + n < seen ? sort_key(sum_16(totals[n])) : INT32_MIN;
    }
  }
}

// Lists the `most` entries that each token rates best, or all that it sees, in ascending order.
MICROKERNEL(keep_best_entries, Size T, Size capacity, const int32_t ratings[T][capacity], const int64_t positions[T],
            Size pool, Size most, OUT int64_t selected[T][most], GRID(token, T)) {
  const Size seen = (clamped(positions[token], capacity * pool - 1) + 1) / pool;
  if (seen > most) return list_highest(ratings[token], seen, most, selected[token]);
  ROLLED for (Size entry = 0; entry < seen; ++entry)
    selected[token][entry] = entry;
}
