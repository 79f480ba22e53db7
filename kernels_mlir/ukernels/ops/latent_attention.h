// Latent attention in its expanded form, for long runs of one sequence's tokens.
//
// A workgroup takes one head through a run. It expands a segment of the cached latents to pages of that head's keys and
// values, has all its queries attend to those, and goes on to the next. So the expanded cache never exists as a whole.
#pragma once
#include "shared/attention.h"
#include "shared/decode.h"
#include "shared/workspace.h"

#define EXPANDED_PAGES 8  // In a segment, which should fit the second-level cache.
// The 16-bit words of an expanded page, paired or not.
#define EXPANDED_WORDS(depth, V) (BLOCK * (depth + V + 2 * ceil_div(depth, KEY_SLAB) + 2))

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
  Size bits, size;  // Of the expanded pages.
  float (*products)[BLOCK];
  uint16_t* unpaired;  // Room for one page.
} Expansion;

// Writes one head's page, whose keys end in the rotary channels that all heads share.
static void expand_page(const Expansion* e, const uint16_t* latents, const uint16_t* next, uint16_t* result) {
  const Size rank = e->matrices.depth, depth = e->nope + e->rope, V = e->matrices.count - e->nope;
  const Size bits = 16 + e->bits % 2;
  uint16_t* page = e->bits >= PAIRED_PAGES ? e->unpaired : result;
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
    to[0] = to_cached(bits, own.lo.lo), to[1] = to_cached(bits, own.lo.hi);
    to[2] = to_cached(bits, own.hi.lo), to[3] = to_cached(bits, own.hi.hi);
  }
  OUTLINE keys_as_values(bits, (const uint8_t*)channels, V, (uint8_t*)(page + depth * BLOCK));
#ifdef WORD_ADD
  if (page == result) return;
  OUTLINE open_page(&opened, bits, depth, V, page, page, (depth + V) * BLOCK);
  OUTLINE paired_keys(bits, &opened, depth, KEY_SLAB, (uint32_t*)result, (float*)(result + paired_steps_at(depth, V)));
  OUTLINE paired_values(bits, &opened, (uint32_t*)(result + depth * BLOCK), (float*)(result + e->size) - BLOCK);
#endif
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
                                   max((nope + V) * BLOCK, GROUP* rank) * 4 +
                                   (EXPANDED_PAGES + 1) * EXPANDED_WORDS(depth, V) * 2 + depth * 4 +
                                   ceil_div(T, MOST_TILE) *
                                       (TILE_BYTES + ROWS_BYTES(MOST_TILE, depth) + SUMS_BYTES(MOST_TILE, V))),
            GRID(head, H), GRID(run, R)) {
  ROLLED for (Size row = 0; run == 0 && row < A; ++row) {
    ROLLED for (Size at = 0; at < V && (uint64_t)absorbed_rows[row] < (uint64_t)T; at += 16)
      store_16(&y[absorbed_rows[row]][head][at], load_16(&absorbed[row][head][at]));
  }
  const Size first_token = clamped(runs[run][0], T), tokens = clamped(runs[run][1], T - first_token);
  if (!tokens) return;

  const Batch batch = OWN_BATCH;
  const Size sequence = sequence_of(batch, first_token), tile_count = ceil_div(tokens, MOST_TILE);
  const Size page_count = position_of(batch, first_token + tokens - 1) / BLOCK + 1;
  const Method method = method_for(16, false, MOST_TILE, MOST_TILE, depth, V);
  uint8_t* unused = OWN_WORKSPACE;
  void* room = take(&unused, ROOM_BYTES(max(rank, depth), V));
  Expansion expansion = {.nope = nope, .rope = depth - nope, .latent_bits = bits, .latent_size = page_size};
  expansion.matrices = new_rows(method, false, nope + V, rank, 1, take(&unused, ROWS_BYTES(nope + V, rank)), room);
  expansion.bits = (method == IN_WORDS ? PAIRED_PAGES : 16) + (method == ON_TILES || bits == BF16_PAGES);
  expansion.size = method == IN_WORDS ? EXPANDED_WORDS(depth, V) : (depth + V) * BLOCK;
  expansion.products = take(&unused, max((nope + V) * BLOCK, GROUP * rank) * 4);
  expansion.unpaired = take(&unused, expansion.size * 2);
  uint16_t* expanded = take(&unused, EXPANDED_PAGES * expansion.size * 2);
  OUTLINE set_matrix_rows(&expansion.matrices, 0, nope, true, key_layout, **key_codes[head], key_steps,
                          **key_scales[head], key_fields, *expansion.products);
  OUTLINE set_matrix_rows(&expansion.matrices, nope, V, false, value_layout, **value_codes[head], value_steps,
                          **value_scales[head], value_fields, *expansion.products);

  float* query = take(&unused, depth * 4);
  QueryTile* tiles = take(&unused, tile_count * TILE_BYTES);
  ROLLED for (Size done = 0; done < tokens; done += MOST_TILE) {
    QueryTile* tile = &tiles[done / MOST_TILE];
    void* words = take(&unused, ROWS_BYTES(MOST_TILE, depth));
    tile->rows = new_rows(method, false, min(tokens - done, MOST_TILE), depth, scale * LOG2_E, words, room);
    tile->width = V, tile->sums = take(&unused, SUMS_BYTES(MOST_TILE, V));
    ROLLED for (Size r = 0, token = first_token + done; r < tile->rows.count; ++r, ++token) {
      const Size later = min(token + 4, T - 1);  // A head's rows are too far apart for the hardware to foresee.
      ROLLED for (Size at = 0; at < depth; at += 16) {
        prefetch(at < nope ? &queries[later][head][at] : &rotary_queries[later][head][at - nope], 1);
        store_16(query + at, load_16(at < nope ? &queries[token][head][at] : &rotary_queries[token][head][at - nope]));
      }
      OUTLINE set_row(&tile->rows, r, query);
      tile->firsts[r] = 0, tile->lengths[r] = position_of(batch, token) + 1;
    }
    begin_segment(tile);
  }

  begin_products(method);
  ROLLED for (Size first = 0; first < page_count; first += EXPANDED_PAGES) {
    const Size count = min(page_count - first, EXPANDED_PAGES);
    ROLLED for (Size i = 0; i < count; ++i) {
      const uint16_t* latents = pages[layer][block_of(batch, sequence, first + i)][0];
      const uint16_t* next = pages[layer][block_of(batch, sequence, min(first + i + 1, page_count - 1))][0];
      OUTLINE expand_page(&expansion, latents, next, expanded + i * expansion.size);
    }
    ROLLED for (QueryTile* tile = tiles; tile < tiles + tile_count; ++tile) {
      const Size reached = min(ceil_div(tile->longest, BLOCK) - first, count);
      attend_to_expanded(tile, expansion.bits, expanded, expansion.size, first, reached);
    }
  }
  end_products(method);

  ROLLED for (Size done = 0; done < tokens; ++done) {
    const QueryTile* tile = &tiles[done / MOST_TILE];
    const float *sums = sums_of(tile, done % MOST_TILE), share = 1 / sum_of_lanes(*totals_of(tile, done % MOST_TILE));
    ROLLED for (Size at = 0; at < V; at += 16)
      store_16(&y[first_token + done][head][at], load_16(sums + at) * share);
  }
}
