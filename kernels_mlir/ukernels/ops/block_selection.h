// Picks the blocks whose anchors suit a sequence's queries best. Heads that pick together are a stream.
//
// A row of `spans` is a sequence's first query, its number of queries, and the page at which its tail begins.
// Of the pages before the tail, `kept` are chosen: the first `initial`, and the best of the others.
//
// Every score is linear in the anchor, since max(q M, q m) = max(q, 0) M + min(q, 0) m. So queries are first
// summed into probes that are laid out like anchors, and a stream's score is one dot product.
#pragma once
#include "shared/cutoff.h"
#include "shared/paging.h"

// The parameters of the anchors, of which a block has `N`. Each is `R` rows of `W` channels. `access` is
// const or INOUT.
#define ANCHORS(access)                                           \
  Size anchor_layers, Size anchor_blocks, Size N, Size R, Size W, \
      access _Float16 anchors[anchor_layers][anchor_blocks][N][R][W]

INLINE Size tail_page(const int64_t span[3], Size table_width, Size kept) {
  return max(clamped(span[2], table_width), kept);
}

// A workgroup makes one of a sequence's `P` probes, for the heads that share both a stream and an anchor.
MICROKERNEL(sum_probes, Size T, Size H, Size depth, const float queries[T][H][depth], const int64_t spans[][3], Size B,
            Size P, Size R, Size W, OUT float probes[B][P][R][W], GRID(part, P), GRID(sequence, B)) {
  const Size first = clamped(spans[sequence][0], T), end = first + clamped(spans[sequence][1], T - first);
  ROLLED for (Size at = 0; at < W; at += 16) {
    f32x16 positive = 0, negative = 0;
    FOR_SHARE(head, part, H / P, H) {
      f32x16 query = 0;
      ROLLED for (Size token = first; token < end; ++token)
        query += load_16_within(&queries[token][head][at], depth - at, 0);
      positive += LARGER(query, 0), negative += SMALLER(query, 0);
    }
    store_16(&probes[sequence][part][R - 1][at], negative);
    store_16(&probes[sequence][part][0][at], R == 1 ? positive + negative : positive);
  }
}

// A workgroup scores 64 pages for all streams, as sort keys.
MICROKERNEL(score_blocks, ANCHORS(const), Size B, Size P, const float probes[B][P][R][W], Size M,
            const int64_t tables[B][M], const int64_t spans[B][3], Size layer, Size streams, Size initial, Size kept,
            LET(chunks, ceil_div(max(M, kept), 64)), OUT int32_t keys[B][streams][chunks * 64], GRID(chunk, chunks),
            GRID(sequence, B)) {
  const Size tail = tail_page(spans[sequence], M, kept), length = R * W * P / streams, ranges = N * R * W / length;
  FOR_SHARE(page, chunk, 64, chunks * 64) {
    ROLLED for (Size stream = 0; stream < streams; ++stream) {
      keys[sequence][stream][page] = page < tail ? INT32_MAX : INT32_MIN;
      if (page >= tail || page < initial || tail == kept) continue;
      const Size block = clamped(tables[sequence][page], anchor_blocks - 1);
      const _Float16* anchor = (const _Float16*)anchors[layer][block] + stream * ranges / streams * length;
      const float* probe = (const float*)probes[sequence] + stream * length;
      f32x16 sums = 0;
      ROLLED for (Size at = 0; at < length; at += 16)
        sums = FMA(from_f16(*(const u16x16*)(anchor + at)), load_16(probe + at), sums);
      keys[sequence][stream][page] = sort_key(sum_16(sums));
    }
  }
}

// Lists each stream's chosen pages, and then the first page of the tail.
MICROKERNEL(choose_blocks, Size B, Size streams, Size K, const int32_t keys[B][streams][K], const int64_t spans[B][3],
            Size M, Size kept, OUT int64_t chosen[B][streams][kept + 1], GRID(stream, streams), GRID(sequence, B)) {
  const Size tail = tail_page(spans[sequence], M, kept);
  list_highest(keys[sequence][stream], tail, kept, chosen[sequence][stream]);
  chosen[sequence][stream][kept] = tail;
}
