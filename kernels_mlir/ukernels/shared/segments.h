// Where attention's segments of pages begin, and how their sums are folded.
//
// Segments have 2 pages at first. Their size doubles every 16 segments from the 32nd on, so that none is more
// than a sixteenth of a long sequence, up to 32 pages. With a sliding window they all have the same size, and
// a tile counts them from the first that it sees.
#pragma once
#include "shared/queries.h"

#define GROWING_SEGMENTS(pages)                                           \
  max(1, min(min(min(ceil_div(pages, 2), ceil_div(pages, 4) + 16),        \
                 min(ceil_div(pages, 8) + 32, ceil_div(pages, 16) + 48)), \
             ceil_div(pages, 32) + 64))
#define WINDOW_SEGMENT_PAGES(window) max(ceil_div(window, 16 * BLOCK), 2)
// The most segments that a tile can see, of so many pages. A `window` of 0 is none, and queries may see `ahead`.
#define MOST_SEGMENTS(pages, window, ahead)                                                                    \
  choose(window != 0, ceil_div(ceil_div(window + ahead + MOST_TILE, BLOCK), WINDOW_SEGMENT_PAGES(window)) + 1, \
         GROWING_SEGMENTS(pages))

typedef struct {
  Size window, expired_pages;
} Segments;

INLINE Size segment_count(Segments s, Size pages) {
  const Size size = WINDOW_SEGMENT_PAGES(s.window);
  return s.window ? ceil_div(pages, size) - s.expired_pages / size : GROWING_SEGMENTS(pages);
}

// Returns a segment's first page.
INLINE Size segment_start(Segments s, Size segment) {
  const Size size = WINDOW_SEGMENT_PAGES(s.window), doublings = max(min(segment / 16, 5), 1) - 1;
  return s.window ? max((s.expired_pages / size + segment) * size, s.expired_pages)
                  : (segment - 16 * doublings) << (doublings + 1);
}

// Folds a later segment's softmax into an earlier one's. A state is the maximum, in base 2, and the total.
INLINE void fold_segment(float state[2], float* sums, const float later_state[2], const float* later_sums, Size width) {
  const float peak = LARGER(state[0], later_state[0]);
  const float factor = whole_power_of_two(state[0] - peak), later_factor = whole_power_of_two(later_state[0] - peak);
  state[0] = peak, state[1] = FMA(later_state[1], later_factor, state[1] * factor);
  for (Size at = 0; at < width; at += 16)
    store_16(sums + at, FMA(load_16(later_sums + at), later_factor, load_16(sums + at) * factor));
}

// Folds what query r has summed into an earlier segment's softmax, if there is one. Otherwise it copies it.
INLINE void keep_segment(const QueryTile* tile, Size r, bool has_earlier, float state[2], float* sums) {
  const float own[2] = {tile->maxima[r], sum_of_lanes(*totals_of(tile, r))};
  if (has_earlier) return fold_segment(state, sums, own, sums_of(tile, r), tile->width);
  state[0] = own[0], state[1] = own[1];
  ROLLED for (Size at = 0; at < tile->width; at += 16)
    store_16(sums + at, load_16(sums_of(tile, r) + at));
}
