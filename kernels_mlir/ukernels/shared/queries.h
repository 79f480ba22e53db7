// What attention's three methods share: a tile of queries with its running softmaxes, and the pages that it meets next.
#pragma once
#include "shared/softmax.h"

#ifdef __AMX_TILE__
#define TILE_UNIT 96   // Tiles of many queries are multiples of this.
#define MOST_TILE 384  // Queries that share one reading of a page.
#define SPAN_PAGES 4   // Pages that meet the queries together.
#else
#define TILE_UNIT 48
#define MOST_TILE 192
#define SPAN_PAGES 1
#endif

typedef enum {
  IN_FLOATS,  // shared/float_attention.h
  IN_WORDS,   // shared/word_attention.h
  ON_TILES,   // amx/attention.h
} Method;

// Rows that multiply keys, in the form that their method takes. There is room for whole multiples of 32.
typedef struct {
  Method method;
  bool is_precise;  // The products must keep the bound of the cache's type, which is tighter than f16's error.
  Size count, depth, stride;
  int32_t* words;  // [count][stride]
  float scale;     // Of the scores.
  void* room;      // For converted pages, and the like.
  Size padding;    // So many channels at the end of each query and value are zero.
} QueryRows;

// The bytes that `QueryRows` and their `room` need. Values have `width` channels.
#define ROWS_BYTES(count, depth) (round_up(count, 32) * (round_up(depth, 16) + 16) * 4)
#ifdef __AMX_TILE__
#define ROOM_BYTES(depth, width) (SPAN_PAGES * BLOCK * (round_up(depth, 16) + width + 80) * 4)
#else
#define ROOM_BYTES(depth, width) (BLOCK * (round_up(depth, 16) + width + 80) * 2)
#endif

// Query r sees the positions from firsts[r] up to lengths[r].
typedef struct {
  QueryRows rows;
  Size width, latest_first, shortest, longest;
  float* sums;  // Of each row, and after them a vector whose lanes add up to its total weight.
  float maxima[MOST_TILE];
  int32_t firsts[MOST_TILE], lengths[MOST_TILE];
} QueryTile;

#define TILE_BYTES (MOST_TILE * 12 + 128)
_Static_assert(sizeof(QueryTile) <= TILE_BYTES, "a workspace must have room for it");
#define SUMS_STRIDE(width) (width + 16)
#define SUMS_BYTES(count, width) (round_up(count, 32) * SUMS_STRIDE(width) * 4)

INLINE float* sums_of(const QueryTile* tile, Size r) { return tile->sums + r * SUMS_STRIDE(tile->width); }
INLINE f32v* totals_of(const QueryTile* tile, Size r) { return (f32v*)(sums_of(tile, r) + tile->width); }

// A row's maximum is a whole number, so that rescaling is exact. It may lag so far behind the scores, so that rescaling
// is rare.
static const float MAXIMUM_LAG = 8, NO_MAXIMUM = -3e38f;

// Returns the maximum under which query r weighs scores with these `peaks`, after rescaling its sums if that is new.
INLINE float maximum_for(QueryTile* tile, Size r, f32v peaks) {
  typedef bool Mask __attribute__((ext_vector_type(LANES)));
  const float old = tile->maxima[r];
  if (__builtin_expect(!__builtin_reduce_or(CONVERT(Mask, peaks > old + MAXIMUM_LAG)), 1)) return old;
  const float peak = __builtin_ceilf(largest_lane(peaks)), shrink = whole_power_of_two(old - peak);
  float* sums = sums_of(tile, r);
  ROLLED for (Size at = 0; at <= tile->width && old != NO_MAXIMUM; at += LANES)
    store(sums + at, load(sums + at) * shrink);
  return tile->maxima[r] = peak;
}

INLINE Sight sight_of(const QueryTile* tile, Size r, Size start) {
  return (Sight){min(max(tile->firsts[r] - start, 0), BLOCK), min(max(tile->lengths[r] - start, 0), BLOCK)};
}

// Tells whether every query sees all of the page that begins at position `start`.
INLINE bool sees_all(const QueryTile* tile, Size start) {
  return start + BLOCK <= tile->shortest && start >= tile->latest_first;
}

// Tells whether any of the queries from `first` up to `end` sees some of that page.
INLINE bool sees_any(const QueryTile* tile, Size first, Size end, Size start) {
  ROLLED for (Size r = end - 1; r >= first; --r) {
    if (tile->lengths[r] > start && tile->firsts[r] < start + BLOCK) return true;
  }
  return false;
}

// Some pages of one type, each with its first position. If they have only keys, their first channels are the values.
typedef struct {
  Size bits, page_size, count;
  const uint16_t* pages[SPAN_PAGES];
  Size starts[SPAN_PAGES];
} PageSpan;
