// Attention by online softmax. A query is one (token, head) pair. A head group is the heads that share both a
// KV head and a list of pages. A workgroup takes a tile of one head group's queries through its pages, so
// that it reads each page once for all of them.
//
// Pages fall into segments, which begin at fixed positions, are summed on their own, and are folded in order.
// With many tiles, each workgroup folds its segments as it goes. With few, the segments are split among
// workgroups, and `join` folds them. So prefill and decoding give the same bits.
#pragma once
#include "shared/attention.h"
#include "shared/encode.h"
#include "shared/segments.h"
#include "shared/shards.h"

#define MOST_SPLIT_QUERIES 32        // In a tile, when there are only a few tokens.
#define ENOUGH_WORKGROUPS 128        // With so many tiles, segments are not split.
#define MOST_SPLIT_FLOATS 134217728  // 2^27, as in ktiree/engine/scratch.py.
#define FEWEST_ROUNDING_HEADS 4      // Rounding a page to 16 bits pays only if several heads read it.
#ifdef __AMX_TILE__
#define SPARE_QUERIES 15  // AMX loads whole tiles of rounded queries, and so reads past the last.
#else
#define SPARE_QUERIES 0
#endif

static const float LOG2_E = 1.44269504089f, LN_2 = 0.69314718056f;

// The pages that a head group reads. The list's last item stands for itself and all pages after it.
typedef struct {
  const int64_t* listed;
  Size last_item, table_width;
} PageList;

// Nothing is visible in a page beyond the table.
INLINE Size page_at(PageList list, Size item) {
  return clamped(list.listed[min(item, list.last_item)], list.table_width) + max(item - list.last_item, 0);
}

// Gives each query's partial softmaxes, in `slots`: a weighted sum, and the maximum and total behind it, in
// base 2. A query's extent is how many of its slots remain to be folded. ops/attention.mlir explains the
// operands. Products are in 16-bit integers, where the target can, for caches from `rounded_bits` on.
MICROKERNEL(attend, Size T, Size H, Size depth, const float queries[T][H][depth], PAGES(const), Size bits, Size layer,
            BATCH(T), Size selections, Size streams, Size items, const int64_t chosen[selections][streams][items],
            Size reach, Size window, float scale, Size V, Size rounded_bits, LET(width, round_up(V, 16)),
            LET(head_groups, max(kv_heads, streams)),
            // Few tokens are likely from different sequences, so they get tiles of their own.
            LET(tile, min(ceil_div(T, 8) * (H / head_groups), choose(T <= 8, MOST_SPLIT_QUERIES, MOST_QUERIES))),
            LET(tiles, ceil_div(T * (H / head_groups), tile)), LET(segments, MOST_SEGMENTS(reach, window)),
            // The table may be far wider than the sequences, so beyond a point a workgroup takes several
            // segments in turn.
            LET(splits, choose(segments * T * H * width <= MOST_SPLIT_FLOATS,
                               min(segments, ceil_div(ENOUGH_WORKGROUPS, tiles* head_groups)), 1)),
            LET(slots, choose(splits == 1, min(segments, 2), segments)),
            LET(rounded_width, choose(depth % 32 == 0 && width % 32 == 0 && bits >= rounded_bits &&
                                          H / kv_heads >= FEWEST_ROUNDING_HEADS,
                                      depth / 2 + ceil_div(depth, 512) * 16, 0)),
            OUT float sums[slots][T * H][width], OUT float states[slots][T * H][2], OUT int32_t extents[T][H],
            SCRATCH int32_t rounded[splits][T * H + SPARE_QUERIES][max(rounded_width, 1)], GRID(own_tile, tiles),
            GRID(own_split, head_groups * splits), WORKER(worker)) {
  const Batch batch = OWN_BATCH;
  const Piece piece = claim_row(pages, own_tile, tiles, own_split, head_groups * splits, worker);
  const Size head_group = piece.y / splits, split = piece.y % splits, heads = H / head_groups;
  const Size kv_head = head_group * kv_heads / head_groups, stream = head_group * streams / head_groups;
  const Size end = min((piece.x + 1) * tile, T * heads), sight = window ? window : INT32_MAX;

  // Each pass takes the next queries that share a sequence.
  ROLLED for (Size first = piece.x * tile, count; first < end; first += count) {
    int32_t rows[MOST_QUERIES], lengths[MOST_QUERIES];
    Size longest = 0;
    ROLLED for (count = 0; first + count < end && sequences[(first + count) / heads] == sequences[first / heads];
                ++count) {
      const Size token = (first + count) / heads;
      rows[count] = token * H + head_group * heads + (first + count) % heads;
      lengths[count] = max(min(positions[token], M * BLOCK - 1) + 1, 0);  // A negative position sees nothing.
      longest = max(longest, lengths[count]);
    }
    const Size sequence = sequence_of(batch, first / heads);
    const PageList list = {chosen[min(sequence, selections - 1)][stream], items - 1, M};
    const Size item_count = list.last_item + max(ceil_div(longest, BLOCK) - page_at(list, list.last_item), 0);
    const Segments cut = {window, max(lengths[0] - sight, 0) / BLOCK};
    const Size used = min(segment_count(cut, item_count), segments);

    float maxima[MOST_QUERIES], totals[MOST_QUERIES];
    QueryTile own = {.queries = **queries,
                     .rows = rows,
                     .lengths = lengths,
                     .count = count,
                     .depth = depth,
                     .width = width,
                     .sight = sight,
                     .scale = scale * LOG2_E,
                     .maxima = maxima,
                     .totals = totals,
                     .rounded = rounded[split][head_group * T * heads + first],
                     .rounded_width = rounded_width};
    ROLLED for (Size segment = split; segment < used; segment += splits) {
      const Size slot = min(segment, slots - 1);
      ROLLED for (Size i = 0; i < count; ++i) {
        maxima[i] = -3e38f, totals[i] = 0;
        for (Size at = 0; at < width; at += 16) store_16(&sums[slot][rows[i]][at], 0);
      }
      own.sums = *sums[slot];
      const Size segment_end = min(segment_start(cut, segment + 1), item_count);
      ROLLED for (Size item = segment_start(cut, segment); item < segment_end; ++item) {
        const Size next_item =
            min(item + 1 < segment_end ? item + 1 : segment_start(cut, segment + splits), item_count - 1);
        const Size page = page_at(list, item), next_page = page_at(list, next_item);
        attend_to_block(own, bits, pages[layer][block_of(batch, sequence, min(page, M - 1))][kv_head],
                        pages[layer][block_of(batch, sequence, min(next_page, M - 1))][kv_head], page_size,
                        page * BLOCK, item == segment_start(cut, split));
      }
      ROLLED for (Size i = 0; i < count; ++i) {
        const float state[2] = {maxima[i], totals[i]};
        if (splits == 1 && segment > 0) {
          fold_segment(states[0][rows[i]], sums[0][rows[i]], state, sums[slot][rows[i]], width);
        } else {
          states[slot][rows[i]][0] = state[0], states[slot][rows[i]][1] = state[1];
        }
      }
    }
    ROLLED for (Size i = 0; split == 0 && i < count; ++i)
      extents[rows[i] / H][rows[i] % H] = splits == 1 ? 1 : used;
  }
}

enum { WIDEST_VALUE = 4096 };

// Folds a query's slots into `folded`. Returns their softmax's total, and sets `peak` to its largest score,
// in base e.
INLINE float fold_slots(const float* sums, const float* states, Size extent, Size rows, Size width, float* folded,
                        float* peak) {
  float state[2] = {states[0], states[1]};
  for (Size at = 0; at < width; at += 16) store_16(folded + at, load_16(sums + at));
  ROLLED for (Size slot = 1; slot < extent; ++slot)
    fold_segment(state, folded, states + slot * rows * 2, sums + slot * rows * width, width);
  *peak = state[0] * LN_2;
  return state[1];
}

// The parameters of a join, which takes the results of `attend`. Its first result is each query's
// log-sum-exp. A sink is one more score for each head, which has no value. A workgroup takes `each` queries.
#define JOINING                                                                                                        \
  Size rows, Size width, const float sums[][rows][width], const float states[][rows][2], Size T, Size H,               \
      const int32_t extents[T][H], Size V, const float sinks[], bool has_sinks, OUT float lse[T][H], ELEMENTWISE(exp), \
      ELEMENTWISE(log), LET(each, ceil_div(rows, 512)), GRID(workgroup, ceil_div(rows, each))

// Writes a query's log-sum-exp, and returns the factor that turns its sums into means. If a sink's term
// overflows, all weights are rightly zero.
INLINE float finish_softmax(float total, float peak, const float* sink, bool has_sink, Elementwise* exp,
                            Elementwise* log, float* lse) {
  *lse = total == 0 ? -INFINITY : apply_1(log, total) + peak;
  return 1 / (has_sink ? total + apply_1(exp, *sink - peak) : total == 0 ? 1 : total);
}

MICROKERNEL(join, JOINING, OUT float y[T][H][V]) {
  FOR_SHARE(row, workgroup, each, rows) {
    const Size token = row / H, head = row % H;
    _Alignas(CACHE_LINE) float folded[WIDEST_VALUE], peak;
    const float total = fold_slots(sums[0][row], states[0][row], extents[token][head], rows, width, folded, &peak);
    const float share = finish_softmax(total, peak, sinks + head, has_sinks, exp, log, &lse[token][head]);
    ROLLED for (Size at = 0; at < V; at += 16)
      store_16_within(&y[token][head][at], V - at, load_16(folded + at) * share);
  }
}

// For heads of whole groups, which are encoded for the matmul that follows.
MICROKERNEL(join_and_encode, JOINING, Size encoded_width, OUT int32_t encoded[T][ROW_STRIDE(H * V, encoded_width)]) {
  FOR_SHARE(row, workgroup, each, rows) {
    const Size token = row / H, head = row % H;
    _Alignas(CACHE_LINE) float folded[WIDEST_VALUE], peak;
    const float total = fold_slots(sums[0][row], states[0][row], extents[token][head], rows, width, folded, &peak);
    const float share = finish_softmax(total, peak, sinks + head, has_sinks, exp, log, &lse[token][head]);
    ROLLED for (Size at = 0; at < V; at += GROUP)
      encode_group(load_32(folded + at) * share, encoded[token], (head * V + at) / GROUP, encoded_width);
  }
}
