// Two by two AMX tiles: up to 32 rows times 32 columns, with four products for every four loads. Every
// product has the full depth of 64 bytes.
#pragma once
#include <immintrin.h>

#include "ktiree.h"

enum { TILE_HEIGHT = 16, TILE_WIDTH = 16, TILE_WORDS = TILE_HEIGHT * TILE_WIDTH };

// The fewest rows that go to tiles: as on Sapphire Rapids, unless `ktiree tune` has timed them. Each device
// has its own copy.
static struct {
  int64_t integer_rows, rotated_rows, float_rows, attention_rows;
} fewest_for_tiles = {12, 5, 5, 16};

MICROKERNEL(note_tile_rows, INOUT int64_t rows[4]) {
  __builtin_memcpy(&fewest_for_tiles, rows, sizeof fewest_for_tiles);
}

// Tile registers are immediates. 0 to 3 hold the sums, 4 and 5 the rows, and 6 and 7 the columns. The lower
// two sums are left out unless there are `two` tiles of rows.
INLINE void zero_sums(int two) {
  _tile_zero(0), _tile_zero(1);
  if (two) _tile_zero(2), _tile_zero(3);
}

INLINE void load_sums(int two, const float* upper, const float* lower, int64_t stride) {
  _tile_loadd(0, upper, stride), _tile_loadd(1, upper + TILE_WIDTH, stride);
  if (two) _tile_loadd(2, lower, stride), _tile_loadd(3, lower + TILE_WIDTH, stride);
}

INLINE void store_sums(int two, float* upper, float* lower, int64_t stride) {
  _tile_stored(0, upper, stride), _tile_stored(1, upper + TILE_WIDTH, stride);
  if (two) _tile_stored(2, lower, stride), _tile_stored(3, lower + TILE_WIDTH, stride);
}

#define ADD_PRODUCTS(product, load_rows, two, upper, lower, stride, left, right) \
  do {                                                                           \
    load_rows(4, upper, stride), _tile_loadd(6, left, CACHE_LINE);               \
    product(0, 4, 6), _tile_loadd(7, right, CACHE_LINE), product(1, 4, 7);       \
    if (two) load_rows(5, lower, stride), product(2, 5, 6), product(3, 5, 7);    \
  } while (0)

// Linux lets a process use tiles only once it has asked, and IREE's own programs never do. It does no
// harm if several threads ask at once.
INLINE void request_tiles(void) {
  enum { ARCH_PRCTL = 158, REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
  static volatile int has_asked;
  if (has_asked) return;
  int64_t call = ARCH_PRCTL;
  __asm__ volatile("syscall"
                   : "+a"(call)
                   : "D"((int64_t)REQUEST_PERMISSION), "S"((int64_t)TILE_DATA)
                   : "rcx", "r11", "memory");
  has_asked = 1;
}

INLINE void configure_tiles(uint8_t height) {
  request_tiles();
  const struct {
    uint8_t palette, start_row, reserved[14];
    uint16_t row_bytes[16];
    uint8_t rows[16];
  } config = {.palette = 1,
              .row_bytes = {64, 64, 64, 64, 64, 64, 64, 64},
              .rows = {height, height, height, height, height, height, TILE_HEIGHT, TILE_HEIGHT}};
  _tile_loadconfig(&config);
}

// Cutting a float down to bf16 loses half a unit in the last place on average, which this factor makes up
// for. It leaves whatever bf16 holds as it is, NaN too, and costs nothing where there is a scale anyway.
static const float BEFORE_CUTTING = 1 + 0.7f / 256;

INLINE u32v cut_to_pairs(f32v low, f32v high) {
#ifdef __AVX512F__
  const __m512i upper_halves = _mm512_set4_epi32(0x0F0E, 0x0B0A, 0x0706, 0x0302);
  // LLVM would make two or three instructions of the intrinsic.
  __asm__("vpshufb %2, %1, %0 %{%3%}" : "+v"(high) : "v"(low), "v"(upper_halves), "Yk"(0x3333333333333333));
  return __builtin_bit_cast(u32v, high);
#else
  return __builtin_bit_cast(u32v, low) >> 16 | (__builtin_bit_cast(u32v, high) & 0xFFFF0000u);
#endif
}
