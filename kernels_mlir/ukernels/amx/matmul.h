// Matmuls on tiles, a chunk of inputs at a time. The rows of `x` must be consecutive.
//
//   Weights         Tiles hold              Sums stay in the tiles for
//   rotated         bytes                   a superblock, and are then scaled
//   other integers  bf16, scales included   a chunk, and go on from `out`
//   bf16            the stored bytes        the same
//   FP8             bf16                    a scale's inputs, at most a chunk, and are then scaled
//
// Between its products, each step unpacks a little of the next chunk and scales some of the last sums, so
// that vectors and tiles work at once.
#pragma once
#include "amx/unpack.h"

enum {
  CHUNK_STEPS = 8,  // A step is one tile of each panel. Two chunks fit the first-level cache.
  ROWS_SCALED_PER_STEP = 8,
};

INLINE int suits_tiles(const Layout layout, int64_t rows) {
  if (layout.is_rotated) return rows >= fewest_for_tiles.rotated_rows;
  if (layout.element == INTEGER) return rows >= fewest_for_tiles.integer_rows;
  return takes_pairs(layout) && rows >= fewest_for_tiles.float_rows;
}

INLINE int scales_sums(const Layout layout) { return layout.is_rotated || layout.element == F8E4M3FN; }

// Where a row holds the inputs from `group` on, in words.
INLINE int64_t input_word(const Layout layout, int64_t group) {
  if (layout.is_rotated) return group * (sizeof(Superblock) / SUPERBLOCK_GROUPS / 4);
  if (layout.element != INTEGER) return group * GROUP / 2;
  return (group * sizeof(Int8Group) + __builtin_offsetof(Int8Group, pairs)) / 4;
}

typedef struct {
  const uint32_t *left, *right;
  int64_t first_group, steps;
  f32v scales[COLUMNS / LANES];
} Chunk;

// The chunk that begins at `w`, with `buffer` as its room.
INLINE Chunk plan_chunk(const Layout layout, Panels w, int64_t first_group, const uint32_t* buffer) {
  int64_t groups = min(w.steps / layout.bits - first_group, layout.is_rotated ? SUPERBLOCK_GROUPS : CHUNK_STEPS);
  if (scales_sums(layout)) groups = min(groups, w.groups_per_scale - w.groups_into_scale);
  Chunk chunk = {buffer, buffer + CHUNK_STEPS * TILE_WORDS, first_group, groups / tile_groups(layout)};
  if (is_stored_as_tiles(layout)) chunk.left = w.codes, chunk.right = from_column(w, PANEL).codes;
  UNROLL for (int v = 0; v < COLUMNS / LANES && scales_sums(layout); ++v) {
    if (groups) chunk.scales[v] = layout.is_rotated ? superblock_scale(w, v * LANES) : fp8_scale(w, v * LANES);
  }
  return chunk;
}

// A block's sums that have left the tiles, and of which some rows are still to be scaled.
typedef struct {
  const float *sums, *end, *x_scale;
  float* out;
  f32v scales[COLUMNS / LANES];
} Unscaled;

INLINE void scale_row(const Layout layout, Unscaled* last, int64_t x_stride) {
  UNROLL for (int v = 0; v < COLUMNS / LANES; ++v) {
    float* home = last->out + v * LANES;
    const f32v sum = load(last->sums + v * LANES);
    if (layout.is_rotated) add_superblock(home, __builtin_bit_cast(i32v, sum), last->scales[v], *last->x_scale);
    if (!layout.is_rotated) store(home, multiply_add(sum, last->scales[v], load(home)));
  }
  last->sums += COLUMNS, last->out += COLUMNS, last->x_scale += x_stride;
}

// One or two tiles of rows, on their way through a chunk.
typedef struct {
  const int32_t* upper;
  const uint32_t *left, *right;
  int64_t to_lower, stride, steps_left;  // The first is 0 for a single tile.
} Block;

INLINE void take_step(const Layout layout, Block* block, Unscaled* last) {
  // The rows pass by only once, and should not push the weights out of the cache.
#define ADD_STEP(product)                                                                                  \
  ADD_PRODUCTS(product, _tile_stream_loadd, block->to_lower, block->upper, block->upper + block->to_lower, \
               4 * block->stride, block->left, block->right)
  if (layout.is_rotated) ADD_STEP(_tile_dpbssd);
  if (!layout.is_rotated) ADD_STEP(_tile_dpbf16ps);
  block->upper += layout.is_rotated ? TILE_WIDTH : input_word(layout, 1) - input_word(layout, 0);
  block->left += TILE_WORDS, block->right += TILE_WORDS, --block->steps_left;
  if (scales_sums(layout) && last->end - last->sums >= ROWS_SCALED_PER_STEP * COLUMNS) {
    UNROLL for (int r = 0; r < ROWS_SCALED_PER_STEP; ++r)
      scale_row(layout, last, block->stride);
  }
}

// Unpacks `count` tiles of a panel, with a step of the block before every `period` of them.
INLINE void unpack_between_steps(const Layout layout, Panels w, uint32_t* tiles, int64_t count, int period,
                                 Block* block, Unscaled* last) {
  ROLLED for (; count; --count, tiles += TILE_WORDS, advance(layout, &w, tile_groups(layout))) {
    if (block->steps_left && !(count & (period - 1))) take_step(layout, block, last);
    unpack_tile(layout, w, tiles);
  }
}

// Tiles share the rows evenly. A last tile that would reach past them starts early instead.
INLINE int64_t tile_start(int64_t tile, int64_t height, int64_t rows) { return min(tile * height, rows - height); }

INLINE void multiply_on_tiles(const Layout layout, Panels w, Rows x, int64_t rows, float* out) {
  const int64_t tiles = (rows + TILE_HEIGHT - 1) / TILE_HEIGHT, height = (rows + tiles - 1) / tiles;
  const int64_t last_block = (tiles - 1) / 2 * 2, sums_stride = 4 * COLUMNS;
  const int stays_in_tiles = !scales_sums(layout) && !last_block;
  const int32_t* inputs = row_start(x, 0);
  _Alignas(CACHE_LINE) uint32_t buffers[2][2][CHUNK_STEPS * TILE_WORDS];
  // Unscaled sums, or else those of the last block, which may share rows of `out` with the one before it.
  _Alignas(CACHE_LINE) float sums[2 * TILE_HEIGHT * COLUMNS];
  Unscaled last = {};
  Chunk now = {};  // The first is empty, and only unpacks the second.
  configure_tiles(height);

  ROLLED for (int turn = 0, is_done = 0; !is_done; turn ^= 1) {
    const Chunk next = plan_chunk(layout, w, now.first_group + now.steps * tile_groups(layout), buffers[turn][0]);
    is_done = !next.steps;
    ROLLED for (int64_t tile = 0; tile < tiles; tile += 2) {
      const int64_t first = tile_start(tile, height, rows), gap = tile_start(tile + 1, height, rows) - first;
      const int32_t* upper = inputs + first * x.stride + input_word(layout, now.first_group);
      float* home = scales_sums(layout) || tile == last_block ? sums : out + first * COLUMNS;
      if (now.steps && (scales_sums(layout) || !now.first_group)) {
        zero_sums(gap);
      } else if (now.steps && !stays_in_tiles) {
        load_sums(gap, home, home + gap * COLUMNS, sums_stride);
      }

      Block block = {upper, now.left, now.right, gap * x.stride, x.stride, now.steps};
      // The first block unpacks the left panel, and the last the right one.
      ROLLED for (int panel = tile > 0; panel <= (tile == last_block); ++panel) {
        unpack_between_steps(layout, from_column(w, panel * PANEL), buffers[turn][panel], next.steps,
                             last_block ? 1 : 2, &block, &last);
      }
      ROLLED while (block.steps_left)
        take_step(layout, &block, &last);
      ROLLED while (scales_sums(layout) && last.sums != last.end)
        scale_row(layout, &last, x.stride);

      if (now.steps && (is_done || !stays_in_tiles)) store_sums(gap, home, home + gap * COLUMNS, sums_stride);
      if (now.steps && scales_sums(layout)) {
        const int64_t shared_rows = tile * height - first;
        last = (Unscaled){sums + shared_rows * COLUMNS, sums + (gap + height) * COLUMNS,
                          &((const Superblock*)(upper + shared_rows * x.stride))->scale, out + tile * height * COLUMNS};
        UNROLL for (int v = 0; v < COLUMNS / LANES; ++v)
          last.scales[v] = now.scales[v];
      }
    }
    if (scales_sums(layout)) advance(layout, &w, next.steps * tile_groups(layout));
    ROLLED for (int64_t step = 0; !scales_sums(layout) && step < next.steps; ++step)
      advance(layout, &w, 1);
    now = next;
  }

  ROLLED while (scales_sums(layout) && last.sums != last.end)
    scale_row(layout, &last, x.stride);
  const int64_t start = tile_start(last_block, height, rows) * COLUMNS;
  ROLLED for (int64_t at = start; !scales_sums(layout) && at < rows * COLUMNS; at += LANES) {
    store(out + at, load(sums + at - start));
  }
  _tile_release();  // Otherwise Linux saves 8 KiB of tiles at every context switch.
}
