// Multiplies 16 rows by one group of one packed panel, with a single AMX tile product.
#include <immintrin.h>
#include <stdint.h>

enum { RESULT, ROWS, WEIGHTS };

// `depth` is the bytes in a row of 32 activations. The weights have one 64-byte row per four of those.
static void configure(int depth) {
  const struct {
    uint8_t palette, start_row, reserved[14];
    uint16_t row_bytes[16];
    uint8_t rows[16];
  } config = {.palette = 1, .row_bytes = {64, depth, 64}, .rows = {16, 16, depth / 4}};
  _tile_loadconfig(&config);
  _tile_zero(RESULT);
}

static void finish(void* out) {
  _tile_stored(RESULT, out, 64);
  _tile_release();
}

// The stored bytes are the tile.
void multiply_int8(const int8_t* codes, const int8_t* x, int32_t* out) {
  configure(32);
  _tile_loadd(ROWS, x, 32);
  _tile_loadd(WEIGHTS, codes, 64);
  _tile_dpbssd(RESULT, ROWS, WEIGHTS);
  finish(out);
}

// A mask and a shift make two tile rows of each stored one. No byte moves sideways.
void multiply_int4(const uint8_t* codes, const int8_t* x, int32_t* out) {
  int8_t tile[8][64];
  for (int step = 0; step < 4; ++step) {
    for (int byte = 0; byte < 64; ++byte) {
      tile[2 * step][byte] = (codes[64 * step + byte] & 15) - 8;
      tile[2 * step + 1][byte] = (codes[64 * step + byte] >> 4) - 8;
    }
  }
  multiply_int8(tile[0], x, out);
}

void multiply_bf16(const uint16_t* codes, const uint16_t* x, float* out) {
  configure(64);
  _tile_loadd(ROWS, x, 64);
  _tile_loadd(WEIGHTS, codes, 64);
  _tile_dpbf16ps(RESULT, ROWS, WEIGHTS);
  finish(out);
}
