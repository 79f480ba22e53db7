// MiniMax-M3's sparse attention: each head of the indexer lists the blocks of `size` tokens in which it finds the best
// keys. A block is whole pages. The last `local` blocks are always read, and so are not rated.
#pragma once
#include "ops/indexer.h"

INLINE Size rated_blocks(Batch batch, Size token, Size size, Size local) {
  return max(position_of(batch, token) / size + 1 - local, 0);
}

// Gives the sort key of each block's largest product, for the tokens that have more than `most` blocks to choose from.
// A workgroup takes a tile of tokens through every `splits`-th block.
MICROKERNEL(rate_blocks, Size T, Size H, Size D, const float queries[T][H][D], PAGES(const), Size bits, Size layer,
            BATCH(T), Size size, Size local, Size most, LET(capacity, round_up(ceil_div(M * BLOCK, size), 16)),
            LET(tile, min(ceil_div(T, B), 32)), LET(tiles, ceil_div(T, tile)),
            LET(splits, min(ceil_div(256, tiles), capacity)),
            OUT int32_t ratings[T][H][capacity], GRID(own_tile, tiles), GRID(split, splits)) {
  const Batch batch = OWN_BATCH;
  const Size end = min((own_tile + 1) * tile, T), pool = 1;
  ROLLED for (Size first = own_tile * tile, last; first < end; first = last) {
    Size count = 0;
    ROLLED for (last = first; last < end && sequences[last] == sequences[first]; ++last)
      count = max(count, rated_blocks(batch, last, size, local));
    const Entries entries = OWN_ENTRIES(sequence_of(batch, first), 0);
    ROLLED for (Size block = split; count > most && block < round_up(count, 16); block += splits) {
      ROLLED for (Size row = first * H; row < last * H; ++row)
        (*ratings)[row][block] = INT32_MIN;
      ROLLED for (Size entry = block * size; block < count && entry < (block + 1) * size; entry += LANES) {
        _Alignas(CACHE_LINE) WideKeys keys;
        const uint16_t* stored = entry_at(&entries, entry);
        ROLLED for (int n = 0; n < LANES; ++n)
          widen_entry(stored + n * D, bits, D, keys[n]);
        ROLLED for (Size token = first; token < last; ++token) {
          if (block >= rated_blocks(batch, token, size, local)) continue;
          ROLLED for (Size head = 0; head < H; ++head) {
            const int32_t rating = sort_key(largest_lane(multiply_exactly(queries[token][head], D, keys)));
            ratings[token][head][block] = max(ratings[token][head][block], rating);
          }
        }
      }
    }
  }
}

// Lists the pages of the `most` best blocks, in ascending order, and then the first page of the local ones.
MICROKERNEL(list_best_pages, Size T, Size H, Size capacity, const int32_t ratings[T][H][capacity],
            const int64_t positions[T], Size size, Size local, Size most, LET(each, size / BLOCK),
            OUT int64_t chosen[T][H][most * each + 1], GRID(head, H), GRID(token, T)) {
  const Size count = min(clamped(positions[token], INT32_MAX) / size + 1 - local, capacity);
  int64_t* own = chosen[token][head];
  OUTLINE if (count > most)
    list_highest(ratings[token][head], count, most, own);
  own[most * each] = max(count, most) * each;
  ROLLED for (Size i = most * each - 1; i >= 0; --i)
    own[i] = count > most ? own[i / each] * each + i % each : i;
}
