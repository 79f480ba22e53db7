// How a token finds its place in the KV cache. docs/kv-cache.md draws a page.
#pragma once
#include "ktiree.h"

#define BLOCK 64       // Tokens in a page.
#define BF16_PAGES 17  // What stands for the `bits` of bf16, whose layout is f16's.

// The parameters of a cache. `access` is const or INOUT.
#define PAGES(access) \
  Size layers, Size blocks, Size kv_heads, Size page_size, access uint16_t pages[layers][blocks][kv_heads][page_size]

// The parameters of a batch of `T` tokens: each one's sequence and position, and each sequence's block table.
#define BATCH(T) const int64_t sequences[T], const int64_t positions[T], Size B, Size M, const int64_t tables[B][M]
// The `Batch` of a microkernel that has the parameters `PAGES` and `BATCH`.
#define OWN_BATCH \
  (Batch) { sequences, positions, *tables, B, M, blocks }

typedef struct {
  const int64_t *sequences, *positions, *tables;
  Size sequence_count, table_width, blocks;
} Batch;

INLINE Size sequence_of(Batch batch, Size token) { return clamped(batch.sequences[token], batch.sequence_count - 1); }

INLINE Size position_of(Batch batch, Size token) {
  return clamped(batch.positions[token], batch.table_width * BLOCK - 1);
}

// Returns the block that holds a page of a sequence.
INLINE Size block_of(Batch batch, Size sequence, Size page) {
  return clamped(batch.tables[sequence * batch.table_width + page], batch.blocks - 1);
}

// Counts the 16-bit words of a page's keys, or of its values, and then those of their codes alone.
INLINE Size side_size(Size bits, Size channels) {
  return channels * (bits >= 16 ? BLOCK : BLOCK * bits / 16 + BLOCK / 32);
}
INLINE Size codes_size(Size bits, Size channels) { return channels * BLOCK * min(bits, 16) / 16; }

// Converts between floats and the values of an f16 or a bf16 cache.
INLINE u16x16 to_cached(Size bits, f32x16 values) { return bits == BF16_PAGES ? to_bf16(values) : to_f16(values); }
INLINE f32x16 from_cached(Size bits, u16x16 values) {
  return bits == BF16_PAGES ? from_bf16(values) : from_f16(values);
}

// A cache of entries holds one row of 16-bit floats for each `pool` tokens, in the page of the last of them.
// Returns that row's offset from its layer's first block, for one KV head. A block has `block_size` words.
INLINE Size entry_offset(Batch batch, Size sequence, Size entry, Size pool, Size channels, Size block_size) {
  const uint64_t last_token = (entry + 1) * pool - 1;
  return block_of(batch, sequence, last_token / BLOCK) * block_size + last_token % BLOCK / pool * channels;
}
