// Turns keys, which have their tokens innermost, into values, which have their channels innermost.
#pragma once
#include "shared/paging.h"

// Interleaves the first or the second halves of each 16 bytes, in entries of `size` bytes.
INLINE bytes zip(const int size, const int half, bytes a, bytes b) {
  bytes zipped;
  UNROLL for (int i = 0; i < 4 * LANES; ++i) {
    const int from = i / 16 * 16 + 8 * half + i % 16 / (2 * size) * size + i % size;
    zipped[i] = i / size % 2 ? b[from] : a[from];
  }
  return zipped;
}

// `square` holds entries of `size` bytes from 16 / `size` rows. Each column goes to a row of `out`.
INLINE void store_transposed(const int size, bytes* square, uint8_t* out, int64_t row_bytes) {
  typedef int8_t Line __attribute__((ext_vector_type(16), aligned(1), may_alias));
  const int side = 16 / size;
  UNROLL for (int round = 1; round < side; round *= 2) {
    bytes next[16];
    UNROLL for (int i = 0; i < side; ++i)
      next[i] = zip(size, i % 2, square[i / 2], square[(i + side) / 2]);
    UNROLL for (int i = 0; i < side; ++i) {
      square[i] = next[i];
      OPAQUE(square[i]);  // LLVM would merge the rounds into slower shuffles.
    }
  }
  UNROLL for (int i = 0; i < side * LANES / 4; ++i) {
    Line line;
    UNROLL for (int byte = 0; byte < 16; ++byte)
      line[byte] = square[i % side][i / side * 16 + byte];
    *(Line*)(out + i * row_bytes) = line;
  }
}

INLINE void transpose_words(u32v* square) {
  UNROLL for (int round = 1; round < LANES; round *= 2) {
    u32v next[LANES];
    UNROLL for (int i = 0; i < LANES; ++i) {
      const u32v a = square[i / 2], b = square[(i + LANES) / 2];
      next[i].even = i % 2 ? a.hi : a.lo, next[i].odd = i % 2 ? b.hi : b.lo;
      OPAQUE(next[i]);
    }
    UNROLL for (int i = 0; i < LANES; ++i)
      square[i] = next[i];
  }
}

// From `count` rows of a block's keys to a row for each token.
INLINE void transpose_entries(const int size, const uint8_t* keys, int64_t count, uint8_t* values) {
  ROLLED for (int64_t first = 0; first < count; first += 16 / size) {
    ROLLED for (int at = 0; at < BLOCK * size; at += 4 * LANES) {
      bytes square[16];
      UNROLL for (int i = 0; i < 16 / size; ++i) {
        square[i] = (bytes) * (const u32v*)(keys + (first + i) * BLOCK * size + at);
      }
      store_transposed(size, square, values + at * count + first * size, count * size);
    }
  }
}

static inline void keys_as_values(int64_t bits, const uint8_t* keys, int64_t channels, uint8_t* values) {
  if (bits >= 16) return transpose_entries(2, keys, channels, values);
  transpose_entries(1, keys, channels * bits / 8, values);
}
