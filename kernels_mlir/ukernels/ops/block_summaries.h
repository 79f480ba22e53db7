// What sparse attention knows of a block without reading it: the importance of its tokens, and its anchors.
#pragma once
#include "ops/block_selection.h"

// The parameters of the tokens' importance, for each query head. `access` is const or INOUT.
#define IMPORTANCE(access) \
  Size rated_blocks, Size rated_heads, access float importance[][rated_blocks][rated_heads][BLOCK]

// In the order of ktiree/kvcache/selection.py. The first two are means of some keys.
enum { EVENLY_SPACED_KEYS, IMPORTANT_KEYS, EXTREMES };

INLINE float largest_64(f32x64 values) {
  const f32x32 half = LARGER(values.hi, values.lo);
  return largest_16(LARGER(half.hi, half.lo));
}

// Returns each key's rank. An anchor is the mean of those that rank below `count`.
INLINE i32x64 key_ranks(Size kind, Size count, const float* importance) {
  i32x64 places, ranks = 0;
  UNROLL for (int place = 0; place < BLOCK; ++place)
    places[place] = place;
  if (kind != IMPORTANT_KEYS) {
    const int32_t spacing = BLOCK / count;
    ROLLED for (int rank = 0; rank < count; ++rank)
      ranks |= places == rank * spacing;
    return ranks ? 0 : (i32x64)BLOCK;
  }
  const f32x64 own = *(const f32x64*)importance;
  ROLLED for (int other = 0; other < BLOCK; ++other)
    ranks -= importance[other] > own || (importance[other] == own && other < places);
  return ranks;
}

// Makes the anchors of the (layer, block) pairs in `stale`. Extremes are each channel's maximum and, given a
// second row, its minimum.
MICROKERNEL(summarize, ANCHORS(INOUT), PAGES(const), Size bits, Size depth, IMPORTANCE(const), Size S,
            const int64_t stale[S][2], Size kind, Size count, GRID(head, N), GRID(item, S)) {
  const Size layer = clamped(stale[item][0], layers - 1), block = clamped(stale[item][1], blocks - 1);
  const uint16_t* page = pages[layer][block][head * kv_heads / N];
  const i32x64 is_taken =
      kind == EXTREMES ? 0 : key_ranks(kind, count, importance[layer][block][head]) < (int32_t)count;
  ROLLED for (Size channel = 0; channel < depth; ++channel) {
    const f32x64 keys = key_channel(page, page_size, bits, depth, channel), terms = is_taken ? keys : 0;
    if (kind == EXTREMES) anchors[layer][block][head][R - 1][channel] = -largest_64(-keys);
    anchors[layer][block][head][0][channel] =
        kind == EXTREMES ? largest_64(keys) : sum_32(terms.lo + terms.hi) / (int32_t)count;
  }
}

// A workgroup takes one head of the first `most` queries, in order. Each adds the attention that it gave to
// the block before its own, so a block's importance is final once the next block is full.
MICROKERNEL(add_importance, IMPORTANCE(INOUT), Size T, Size H, Size depth, const float queries[T][H][depth],
            const float lse[T][H], PAGES(const), Size bits, Size layer, BATCH(T), float scale, Size most,
            ELEMENTWISE(exp), GRID(head, H)) {
  const Batch batch = OWN_BATCH;
  ROLLED for (Size token = 0; token < min(most, T); ++token) {
    const Size own_page = position_of(batch, token) / BLOCK;
    if (own_page == 0) continue;
    const Size block = block_of(batch, sequence_of(batch, token), own_page - 1);
    f32x64 scores = -lse[token][head];
    ROLLED for (Size channel = 0; channel < depth; ++channel) {
      scores = FMA(key_channel(pages[layer][block][head * kv_heads / H], page_size, bits, depth, channel),
                   queries[token][head][channel] * scale, scores);
    }
    f32x32* totals = (f32x32*)importance[layer][block][head];
    totals[0] += apply_32(exp, scores.lo), totals[1] += apply_32(exp, scores.hi);
  }
}
