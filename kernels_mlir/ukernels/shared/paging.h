// How a token finds its place in the KV cache. docs/kv-cache.md draws a page.
#pragma once
#include "ktiree.h"

#define BLOCK 64       // Tokens in a page.
#define BF16_PAGES 17  // What stands for the `bits` of bf16, whose layout is f16's.
// The same for paired pages of f16. Those of bf16 are one more. A paired page holds 16-bit integers, two to a lane,
// and their steps, which is the form that shared/word_attention.h multiplies.
#define PAIRED_PAGES 18
#define KEY_SLAB 256  // The channels of a paired key that share a step.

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

// The integers of a paired page are below 2^13 in magnitude.
#define WORD_BITS 13

// Returns the power of two that one integer stands for, when 16-bit floats whose largest magnitude is `peaks` are
// converted. The largest of them then stay exact.
INLINE f32v word_steps(f32v peaks) {
  const i32v exponents = __builtin_elementwise_max(BITS_AS(i32v, peaks) & 0x7F800000, (i32v)(27 << 23));
  return BITS_AS(f32v, exponents == 0x7F800000 ? (i32v)0x7FC00000 : exponents - ((WORD_BITS - 1) << 23));
}

// In each 32 channels of a key, and in each 32 tokens of the values, entry i shares a lane with entry i + 16.
INLINE Size pair_of(Size entry) { return (uint64_t)entry / 32 * 16 + (uint64_t)entry % 16; }
INLINE int half_of(Size entry) { return entry >> 4 & 1; }

// Counts the 16-bit words before a paired page's steps: those of each slab of the keys, and then the values'.
INLINE Size paired_steps_at(Size depth, Size width) { return (depth + width) * BLOCK; }

// Returns one channel of all keys of a page.
INLINE f32x64 key_channel(const uint16_t* page, Size page_size, Size bits, Size depth, Size channel) {
  if (bits >= PAIRED_PAGES) {
    const f32x64* steps = (const f32x64*)(page + page_size) - 1 - ceil_div(depth, KEY_SLAB);
    const u32x64 pairs = ((const u32x64*)page)[pair_of(channel)];
    return CONVERT(f32x64, (i32x64)(half_of(channel) ? pairs : pairs << 16) >> 16) * steps[channel / KEY_SLAB];
  }
  const u16x64 halves =
      *(const u16x64*)(bits >= 16 ? page + channel * BLOCK : page + codes_size(bits, depth) + channel / 32 * BLOCK);
  if (bits == BF16_PAGES) return BITS_AS(f32x64, CONVERT(u32x64, halves) << 16);
  const f32x64 floats = CONVERT(f32x64, BITS_AS(f16x64, halves));
  if (bits == 16) return floats;
  // A group's first 16 channels are the low nibbles, and its others the high ones.
  i8x64 levels = ((const i8x64*)page)[bits == 8 ? channel : pair_of(channel)];
  if (bits == 4) levels = ((half_of(channel) ? levels >> 4 : levels) & 15) - 8;
  return CONVERT(f32x64, levels) * floats;
}
