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
#include "shared/entries.h"
#include "shared/segments.h"
#include "shared/workspace.h"

#define FEW_TOKENS 32                // A step this small has too few tiles, whatever their size.
#define ENOUGH_WORKGROUPS 128        // With so many tiles, segments are never split.
#define MOST_SPLIT_FLOATS 134217728  // 2^27, as in ktiree/engine/scratch.py.
#ifdef __AMX_TILE__
#define MOST_SPLIT_TILE 128  // The most queries in a tile of few tokens.
#else
#define MOST_SPLIT_TILE 64
#endif

// The pages that a pass reads: those of a list, whose last item stands for itself and all pages after it, or else
// those that it gathers from `entries`.
typedef struct {
  Entries entries;  // With a pool of 0, this only locates the sequence's pages.
  Selection selection;
  const int64_t* listed;
  Size last_item, bits, page_size, depth;
  uint16_t* gathered;
} PageList;

// Nothing is visible in a page beyond the table.
INLINE Size page_at(const PageList* list, Size item) {
  if (list->entries.pool) return item;
  return clamped(list->listed[min(item, list->last_item)], list->entries.batch.table_width) +
         max(item - list->last_item, 0);
}

// Returns the items from `first` up to `end`, or to the next multiple of SPAN_PAGES. Gathered ones are not filled yet.
INLINE PageSpan span_of(const PageList* list, Size first, Size end) {
  const Entries* own = &list->entries;
  PageSpan span = {list->bits, list->page_size, min(end - first, SPAN_PAGES - first % SPAN_PAGES)};
  ROLLED for (Size i = 0; i < span.count; ++i) {
    const Size page = page_at(list, first + i), within = min(page, own->batch.table_width - 1);
    span.starts[i] = page * BLOCK;
    span.pages[i] = own->pool ? list->gathered + i * list->page_size
                              : own->first_block + block_of(own->batch, own->sequence, within) * own->block_size;
  }
  return span;
}

// Folds the items from `first` up to `end` into a tile's softmaxes. Those from `later` up to `last` will follow.
INLINE void attend_to_items(QueryTile* tile, const PageList* list, Size first, Size end, Size later, Size last) {
  if (first >= end) return;
  ROLLED for (PageSpan span = span_of(list, first, end), next; first < end; span = next) {
    ROLLED for (Size i = 0; i < span.count && list->entries.pool; ++i) {
      OUTLINE gather_page(&list->entries, &list->selection, first + i, list->depth, (uint16_t*)span.pages[i]);
    }
    first += span.count;
    next = first < end    ? span_of(list, first, end)
           : later < last ? span_of(list, later, last)
                          : (PageSpan){.pages = {*span.pages}};
    OUTLINE attend_to_span(tile, &span, &next);
  }
}

// Gives each query's partial softmaxes, in `slots`: a weighted sum, and the maximum and total behind it, in base 2. A
// query's extent is how many of its slots remain to be folded. ops/attention.mlir explains the operands.
MICROKERNEL(
    attend, Size T, Size H, Size depth, const float queries[T][H][depth], PAGES(const), Size bits, Size layer, BATCH(T),
    Size selections, Size streams, Size items, const int64_t chosen[selections][streams][items], Size reach,
    Size window, Size pool, Size span, const int64_t lookahead[T], Size most_ahead, Size padding, float scale, Size V,
    bool in_model, Size workers, LET(width, round_up(V, 16)), LET(heads, H / max(kv_heads, streams)),
    LET(segments, MOST_SEGMENTS(choose(pool, SELECTED_PAGES(items, span, M, max(pool, 1)), reach), window, most_ahead)),
    // Whole tiles would leave a short context with too few workgroups for a large machine.
    LET(split_tile, MOST_SPLIT_TILE / choose(2 * T * H * segments <= workers * MOST_SPLIT_TILE, 2, 1)),
    // A tile has as many tokens as the mean sequence, if there are still several tiles for each worker.
    LET(tile,
        min(choose(span, 1, ceil_div(T, B)) * heads,
            choose(T <= FEW_TOKENS, split_tile, min(round_up(ceil_div(T* H, 4 * workers), TILE_UNIT), MOST_TILE)))),
    LET(tiles, ceil_div(T * heads, tile)),
    // The table may be far wider than the sequences, so beyond a point a workgroup takes several segments.
    LET(splits,
        choose(segments * T * H * width <= MOST_SPLIT_FLOATS,
               min(segments, ceil_div(choose(T <= FEW_TOKENS, ENOUGH_WORKGROUPS, min(2 * workers, ENOUGH_WORKGROUPS)),
                                      tiles*(H / heads))),
               1)),
    LET(slots, choose(splits == 1, 1, segments)), OUT float sums[slots][T * H][width], OUT float states[slots][T * H][2],
    OUT int32_t extents[T][H],
    WORKSPACE(workers, ROWS_BYTES(tile, depth) + SUMS_BYTES(tile, width) + ROOM_BYTES(depth, width) +
                           choose(pool, SPAN_PAGES * BLOCK * (depth + width) * 2, 0)),
    // On one axis, with the heads outermost, so that the shards share out the KV heads.
    GRID(workgroup, H / heads * splits * tiles)) {
  const Size head_groups = H / heads, head_group = workgroup / tiles / splits, split = workgroup / tiles % splits;
  const Size start = workgroup % tiles * tile, end = min(start + tile, T * heads);
  const Size kv_head = head_group * kv_heads / head_groups, stream = head_group * streams / head_groups;
  // Products in 16 bits add about as much error as f16 has, which is more than the operator promises but for bf16.
  const bool is_precise = !in_model && bits < BF16_PAGES;
  uint8_t* unused = OWN_WORKSPACE;
  void *words = take(&unused, ROWS_BYTES(tile, depth)), *room = take(&unused, ROOM_BYTES(depth, width));
  QueryTile own;
  own.width = width, own.sums = take(&unused, SUMS_BYTES(tile, width));

  // Each pass takes the next queries that read the same pages.
  ROLLED for (Size first = start, count; first < end; first += count) {
    const Size token = first / heads, sequence = sequence_of(OWN_BATCH, token);
    PageList list = {{OWN_BATCH, pages[layer][0][kv_head], sequence, 0, 0, kv_heads * page_size},
                     {*chosen[min(token, selections - 1)], items, span},
                     chosen[min(span ? token : sequence, selections - 1)][stream],
                     pool ? 0 : items - 1,
                     bits,
                     page_size,
                     depth,
                     (uint16_t*)unused};
    if (pool) list.entries = OWN_ENTRIES(sequence, kv_head), list.page_size = list.entries.channels * BLOCK;
    int32_t rows[MOST_TILE];
    Size longest = 0;
    ROLLED for (count = 0; first + count < end; ++count) {
      const Size own_token = (first + count) / heads;
      if (span ? own_token != token : sequences[own_token] != sequences[token]) break;
      Size length = max(min(positions[own_token], M * BLOCK - 1) + 1, 0);  // A negative position sees nothing.
      if (pool) list.selection.seen = max(list.selection.seen, length /= pool);
      own.firsts[count] = window ? max(length - window, 0) : 0;
      if (most_ahead) length = min(length + clamped(lookahead[own_token], most_ahead), M * BLOCK);
      own.lengths[count] = pool && span ? selected_count(list.selection) : length;
      rows[count] = own_token * H + head_group * heads + (first + count) % heads;
      longest = max(longest, own.lengths[count]);
    }
    const Size item_count = list.last_item + max(ceil_div(longest, BLOCK) - page_at(&list, list.last_item), 0);
    const Segments cut = {window, own.firsts[0] / BLOCK};
    const Size used = min(segment_count(cut, item_count), segments);
    ROLLED for (Size r = 0; split == 0 && r < count; ++r)
      (*extents)[rows[r]] = splits == 1 ? 1 : used;
    if (split >= used) continue;

    const Method method = method_for(bits, is_precise, count, H / kv_heads, depth, width);
    own.rows = new_rows(method, is_precise, count, depth, scale * LOG2_E, words, room);
    own.rows.padding = clamped(padding, 31);
    ROLLED for (Size r = 0; r < count; ++r) { OUTLINE set_row(&own.rows, r, (*queries)[rows[r]]); }
    begin_products(method);
    ROLLED for (Size segment = split; segment < used; segment += splits) {
      begin_segment(&own);
      attend_to_items(&own, &list, segment_start(cut, segment), min(segment_start(cut, segment + 1), item_count),
                      segment_start(cut, segment + splits), item_count);
      const Size slot = min(segment, slots - 1);
      ROLLED for (Size r = 0; r < count; ++r)
        keep_segment(&own, r, segment > slot, states[slot][rows[r]], sums[slot][rows[r]]);
    }
    end_products(method);
  }
}

enum { WIDEST_VALUE = 4096 };

// Folds a query's slots into `folded`. Returns their softmax's total, and sets `peak` to its maximum,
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

// For heads of whole groups, which are encoded for the matmul that follows. With `has_gates`, they are first multiplied
// by the sigmoid of their gates.
MICROKERNEL(join_and_encode, JOINING, const float gates[][H * V], bool has_gates, ELEMENTWISE(sigmoid),
            Size encoded_width, OUT int32_t encoded[T][ROW_STRIDE(H * V, encoded_width)]) {
  FOR_SHARE(row, workgroup, each, rows) {
    const Size token = row / H, head = row % H;
    _Alignas(CACHE_LINE) float folded[WIDEST_VALUE], peak;
    const float total = fold_slots(sums[0][row], states[0][row], extents[token][head], rows, width, folded, &peak);
    const float share = finish_softmax(total, peak, sinks + head, has_sinks, exp, log, &lse[token][head]);
    ROLLED for (Size at = 0; at < V; at += GROUP) {
      const f32x32 opening = has_gates ? apply_32(sigmoid, load_32(&gates[token][head * V + at])) : 1;
      encode_group(load_32(folded + at) * share * opening, encoded[token], (head * V + at) / GROUP, encoded_width);
    }
  }
}
