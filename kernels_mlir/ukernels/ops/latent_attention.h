// Latent attention in its expanded form, for long runs of one sequence's tokens.
//
// A workgroup takes one head through a run. It expands a segment of the cached latents to pages of that head's keys and
// values, has all its queries attend to those, and goes on to the next. So the expanded cache never exists as a whole.
#pragma once
#include "shared/attention.h"
#include "shared/decode.h"
#include "shared/segments.h"
#include "shared/workspace.h"

#define EXPANDED_PAGES 16  // In a segment.

// Makes a row of each of a head's channels, whose product with a latent is that channel. The key matrix has the latents
// as its outputs, and the value matrix as its inputs. `buffer` has room for GROUP rows.
static void set_matrix_rows(const QueryRows* rows, Size first_row, Size channels, bool is_key, Size layout,
                            const uint32_t* codes, Size steps, const uint16_t* scales, Size fields, float* buffer) {
  const Size rank = rows->depth;
  ROLLED for (Size first = 0; first < channels; first += GROUP) {
    ROLLED for (Size part = 0; part < rank / PANEL; ++part) {
      const Size panel = is_key ? part : first / PANEL + part % 2, group = is_key ? first / GROUP : part / 2;
      const PackedPanel packed = open_panel(layout, (const void*)(codes + panel * steps * PANEL), steps,
                                            (const void*)(scales + panel * fields * PANEL), fields);
      float values[GROUP][PANEL];
      decode_group(packed, group, 0, PANEL, values);
      ROLLED for (int input = 0; input < GROUP && is_key; ++input)
        store_16(buffer + input * rank + part * PANEL, load_16(values[input]));
      ROLLED for (int i = 0; i < GROUP * PANEL && !is_key; ++i)
        buffer[(part % 2 * PANEL + i / GROUP) * rank + group * GROUP + i % GROUP] = values[i % GROUP][i / GROUP];
    }
    ROLLED for (int r = 0; r < GROUP; ++r) { OUTLINE set_row(rows, first_row + first + r, buffer + r * rank); }
  }
}

typedef struct {
  QueryRows matrices;  // The keys' `nope` channels, and then the values'.
  Size nope, rope, latent_bits, latent_size;
  Size bits;  // Of the expanded pages.
  float (*products)[BLOCK];
} Expansion;

// Writes one head's page, whose keys end in the rotary channels that all heads share.
static void expand_page(const Expansion* e, const uint16_t* latents, const uint16_t* next, uint16_t* page) {
  const Size rank = e->matrices.depth, V = e->matrices.count - e->nope;
  Page opened;
  OUTLINE open_page(&opened, e->latent_bits, rank + e->rope, 0, latents, next, e->latent_size);
  OUTLINE multiply_keys(&e->matrices, e->latent_bits, &opened, e->products);
  uint16_t* channels = (uint16_t*)e->products;  // The values in 16 bits replace the products that are done.
  ROLLED for (Size row = 0; row < e->nope + V + e->rope; ++row) {
    const Size rotary = row - e->nope - V;
    const f32x64 own = rotary < 0 ? *(const f32x64*)e->products[row]
                                  : key_channel(latents, e->latent_size, e->latent_bits, rank + e->rope, rank + rotary);
    u16x16* to = (u16x16*)(row < e->nope ? page + row * BLOCK
                           : rotary < 0  ? channels + (row - e->nope) * BLOCK
                                         : page + (e->nope + rotary) * BLOCK);
    to[0] = to_cached(e->bits, own.lo.lo), to[1] = to_cached(e->bits, own.lo.hi);
    to[2] = to_cached(e->bits, own.hi.lo), to[3] = to_cached(e->bits, own.hi.hi);
  }
  OUTLINE keys_as_values(e->bits, (const uint8_t*)channels, V, (uint8_t*)(page + (e->nope + e->rope) * BLOCK));
}

// Has a tile attend to the first `count` of a segment's pages, which begin at page `first` of the sequence.
INLINE void attend_to_expanded(QueryTile* tile, Size bits, const uint16_t* pages, Size page_size, Size first,
                               Size count) {
  ROLLED for (Size done = 0; done < count; done += SPAN_PAGES) {
    PageSpan spans[2];
    UNROLL for (int later = 0; later < 2; ++later) {
      const Size at = done + later * SPAN_PAGES < count ? done + later * SPAN_PAGES : 0;
      spans[later] = (PageSpan){bits, page_size, min(count - at, SPAN_PAGES)};
      ROLLED for (Size i = 0; i < spans[later].count; ++i)
        spans[later].pages[i] = pages + (at + i) * page_size, spans[later].starts[i] = (first + at + i) * BLOCK;
    }
    OUTLINE attend_to_span(tile, &spans[0], &spans[1]);
  }
}

// Gives each head's value for the tokens of `runs`, which are each a first token and a count. The tokens of
// `absorbed_rows` get the results of the absorbed form instead. A query is its `nope` channels, and then its `rope`
// ones if it `has_rope`. All sizes of a head are multiples of 32.
MICROKERNEL(attend_expanded, Size T, Size H, Size nope, const float queries[T][H][nope], Size rope,
            const float rotary_queries[T][H][rope], Size has_rope, PAGES(const), Size bits, Size layer, BATCH(T),
            WEIGHT(key), WEIGHT(value), Size R, const int64_t runs[R][2], Size A, Size V, const float absorbed[A][H][V],
            const int64_t absorbed_rows[A], float scale, Size workers, LET(rank, key_panels * PANEL),
            LET(depth, nope + has_rope * rope), OUT float y[T][H][V],
            WORKSPACE(workers, ROWS_BYTES(nope + V, rank) + ROOM_BYTES(max(rank, depth), V) +
                                   max((nope + V) * BLOCK, GROUP* rank) * 4 + EXPANDED_PAGES * BLOCK * (depth + V) * 2 +
                                   ROWS_BYTES(MOST_TILE, depth) + SUMS_BYTES(MOST_TILE, V) + depth * 4 + T * 8),
            GRID(head, H), GRID(run, R)) {
  ROLLED for (Size row = 0; run == 0 && row < A; ++row) {
    ROLLED for (Size at = 0; at < V && (uint64_t)absorbed_rows[row] < (uint64_t)T; at += 16)
      store_16(&y[absorbed_rows[row]][head][at], load_16(&absorbed[row][head][at]));
  }
  const Size first_token = clamped(runs[run][0], T), tokens = clamped(runs[run][1], T - first_token);
  if (!tokens) return;

  const Batch batch = OWN_BATCH;
  const Size sequence = sequence_of(batch, first_token), expanded_size = (depth + V) * BLOCK;
  const Size page_count = position_of(batch, first_token + tokens - 1) / BLOCK + 1;
  const Method method = method_for(16, false, MOST_TILE, MOST_TILE, depth, V);
  uint8_t* unused = OWN_WORKSPACE;
  void *room = take(&unused, ROOM_BYTES(max(rank, depth), V)), *words = take(&unused, ROWS_BYTES(MOST_TILE, depth));
  const Expansion expansion = {
      new_rows(method, false, nope + V, rank, 1, take(&unused, ROWS_BYTES(nope + V, rank)), room),
      nope,
      depth - nope,
      bits,
      page_size,
      method == ON_TILES || bits == BF16_PAGES ? BF16_PAGES : 16,
      take(&unused, max((nope + V) * BLOCK, GROUP * rank) * 4)};
  uint16_t* expanded = take(&unused, EXPANDED_PAGES * expanded_size * 2);
  QueryTile tile;
  tile.width = V, tile.sight = INT32_MAX, tile.sums = take(&unused, SUMS_BYTES(MOST_TILE, V));
  float *query = take(&unused, depth * 4), (*states)[2] = (void*)unused;
  OUTLINE set_matrix_rows(&expansion.matrices, 0, nope, true, key_layout, **key_codes[head], key_steps,
                          **key_scales[head], key_fields, *expansion.products);
  OUTLINE set_matrix_rows(&expansion.matrices, nope, V, false, value_layout, **value_codes[head], value_steps,
                          **value_scales[head], value_fields, *expansion.products);

  begin_products(method);
  ROLLED for (Size first_page = 0; first_page < page_count; first_page += EXPANDED_PAGES) {
    ROLLED for (Size page = first_page; page < min(first_page + EXPANDED_PAGES, page_count); ++page) {
      const uint16_t* latents = pages[layer][block_of(batch, sequence, page)][0];
      const uint16_t* next = pages[layer][block_of(batch, sequence, min(page + 1, page_count - 1))][0];
      OUTLINE expand_page(&expansion, latents, next, expanded + (page - first_page) * expanded_size);
    }
    ROLLED for (Size first = first_token, end = first + tokens; first < end; first += MOST_TILE) {
      const Size count = min(end - first, MOST_TILE);
      const Size reached = min(position_of(batch, first + count - 1) / BLOCK + 1, page_count) - first_page;
      if (reached <= 0) continue;
      tile.rows = new_rows(method, false, count, depth, scale * LOG2_E, words, room);
      ROLLED for (Size token = first; token < first + count; ++token) {
        const Size later = min(token + 8, end - 1);  // A head's rows are too far apart for the hardware to foresee.
        ROLLED for (Size at = 0; at < depth; at += 16) {
          prefetch(at < nope ? &queries[later][head][at] : &rotary_queries[later][head][at - nope], 1);
          const f32x16 own = load_16(at < nope ? &queries[token][head][at] : &rotary_queries[token][head][at - nope]);
          store_16(query + at, own);
        }
        ROLLED for (Size at = 0; at < V; at += 16)
          prefetch(&y[token][head][at], 1);
        OUTLINE set_row(&tile.rows, token - first, query);
        tile.lengths[token - first] = position_of(batch, token) + 1;
      }
      begin_segment(&tile);
      attend_to_expanded(&tile, expansion.bits, expanded, expanded_size, first_page, min(reached, EXPANDED_PAGES));
      ROLLED for (Size r = 0; r < count; ++r)
        keep_segment(&tile, r, first_page > 0, states[first + r], y[first + r][head]);
    }
  }
  end_products(method);
  ROLLED for (Size token = first_token; token < first_token + tokens; ++token) {
    const float share = 1 / states[token][1];
    ROLLED for (Size at = 0; at < V; at += 16)
      store_16(&y[token][head][at], load_16(&y[token][head][at]) * share);
  }
}
