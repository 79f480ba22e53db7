// Decodes a packed weight of any layout, from tables. It serves all but the matmuls' own loops.
// ktiree/weights/decode.py does the same in NumPy, and `Layout.key_bits` says what the tables mean.
#pragma once
#include "ktiree.h"
#include "shared/layouts.h"

// A range of bits in a group's data, which is its words and then its extra bytes.
typedef struct {
  uint16_t start, width;
} Bits;

typedef struct {
  Bits low, high, sign;               // They form the key of the input's level. The sign may be a level shift.
  Bits scale_factor, minimum_factor;  // They index the multipliers.
} InputBits;

typedef struct {
  const Layout* layout;
  const InputBits* inputs;  // [GROUP]
  const int8_t* levels;     // [key][layout->entry]
  const float* multipliers;
} Decoder;

#include "generated_decoders.h"  // Defines `decoders`, which is indexed by a layout's id.

// Without an instruction for f16, IREE's conversion would turn subnormals into zeros.
INLINE float widened_f16(uint32_t bits) {
  const uint32_t magnitude = bits & 0x7FFF, exponent_change = magnitude < 0x7C00 ? 112 : 224;
  const float size =
      magnitude < 0x400 ? (int32_t)magnitude * 0x1p-24f : BITS_AS(float, (magnitude << 13) + (exponent_change << 23));
  return BITS_AS(float, BITS_AS(uint32_t, size) | (bits & 0x8000) << 16);
}

// Returns the float of a layout's `element` or `scale` type whose bits are the lowest of `bits`.
INLINE float widened(int type, uint32_t bits) {
  if (type == F8E4M3FN) return widened_f16((bits & 0x80) << 8 | (bits & 0x7F) << 7) * 256;
  return type == F16 ? widened_f16(bits) : BITS_AS(float, type == BF16 ? bits << 16 : bits);
}

// One panel of a weight.
typedef struct {
  const Decoder* decoder;
  const uint32_t (*codes)[PANEL];
  const uint16_t (*scales)[PANEL];
  Size groups_per_scale, fields_per_scale;
} PackedPanel;

INLINE PackedPanel open_panel(Size layout_id, const uint32_t codes[][PANEL], Size steps, const uint16_t scales[][PANEL],
                              Size fields) {
  const Layout* layout = decoders[layout_id].layout;
  const Size groups = steps / layout->bits;
  const Size scale_count = layout->scale ? (fields - groups * layout->extra_bytes / 2) / layout->leading_fields : 1;
  return (PackedPanel){&decoders[layout_id], codes, scales, groups / scale_count, fields / scale_count};
}

INLINE uint32_t bits_at(const uint32_t data[][PANEL], Bits bits, int lane) {
  return data[bits.start / 32][lane] >> bits.start % 32 & (uint32_t)((1ull << bits.width) - 1);
}

// A table of a trellis's levels would be too large. Any sign is above the 16 bits of the index.
INLINE int trellis_level(uint32_t key, int place, bool has_sign) {
  const uint32_t parts = ((key & 0xFFFF) + TRELLIS_OFFSET) * trellis_factors[place] & 0x3F3F3F3F;
  const int level = (int)(parts * 0x01010101 >> 24) - TRELLIS_MIDDLE;
  return has_sign && (level < 0) != key >> 16 ? -level : level;
}

// Decodes the inputs of one group, for `lanes` outputs from `first` on.
INLINE void decode_group(PackedPanel w, Size group, int first, const int lanes, float values[GROUP][lanes]) {
  const Decoder decoder = *w.decoder;
  const int words = decoder.layout->bits, leading = decoder.layout->leading_fields,
            extra_bytes = decoder.layout->extra_bytes;
  const int element = decoder.layout->element, scale_type = decoder.layout->scale;
  const int minimum_kind = decoder.layout->minimum, entry = decoder.layout->entry;
  const uint16_t (*fields)[PANEL] = w.scales + group / w.groups_per_scale * w.fields_per_scale;
  const Size byte = group % w.groups_per_scale * extra_bytes;

  uint32_t data[GROUP + 1][PANEL];
  ROLLED for (int word = 0; word < words; ++word) {
    for (int lane = 0; lane < lanes; ++lane) data[word][lane] = w.codes[group * words + word][first + lane];
  }
  float outer_scales[PANEL], outer_minima[PANEL];
  ROLLED for (int lane = 0, own = first; lane < lanes; ++lane, ++own) {
    uint32_t extra = extra_bytes ? fields[leading + byte / 2][own] : 0;
    if (extra_bytes > 2) extra |= (uint32_t)fields[leading + byte / 2 + 1][own] << 16;
    data[words][lane] = extra >> byte % 2 * 8;
    const uint32_t second = scale_type && leading > 1 ? fields[1][own] : 0;
    const float scale = scale_type ? widened(scale_type, fields[0][own] | second << 16) : 1,
                other = widened_f16(second);
    outer_scales[lane] = scale;
    outer_minima[lane] = minimum_kind == MINIMUM_VALUE   ? other
                         : minimum_kind == MINIMUM_ZERO  ? -other * scale
                         : minimum_kind == MINIMUM_SCALE ? scale
                                                         : 0;
  }

  ROLLED for (int span = 0; span < GROUP; span += GROUP / 2) {
    float scales[PANEL], minima[PANEL];
    ROLLED for (int lane = 0; lane < lanes; ++lane) {
      scales[lane] = outer_scales[lane] * decoder.multipliers[bits_at(data, decoder.inputs[span].scale_factor, lane)];
      minima[lane] = outer_minima[lane] * decoder.multipliers[bits_at(data, decoder.inputs[span].minimum_factor, lane)];
    }
    ROLLED for (int input = span; input < span + GROUP / 2; ++input) {
      const InputBits bits = decoder.inputs[input];
      uint32_t keys[PANEL];
      for (int lane = 0; lane < lanes; ++lane) keys[lane] = bits_at(data, bits.low, lane);
      if (element != INTEGER) {
        for (int lane = 0; lane < lanes; ++lane) values[input][lane] = widened(element, keys[lane]) * scales[lane];
        continue;
      }
      if (words == 8) {  // A byte is its own level, which spares the table.
        for (int lane = 0; lane < lanes; ++lane) values[input][lane] = (int8_t)keys[lane] * scales[lane] + minima[lane];
        continue;
      }
      for (int lane = 0; lane < lanes && bits.high.width + bits.sign.width; ++lane) {
        keys[lane] |= (bits_at(data, bits.sign, lane) << bits.high.width | bits_at(data, bits.high, lane))
                      << bits.low.width;
      }
      if (decoder.layout->is_trellis) {
        ROLLED for (int lane = 0; lane < lanes; ++lane)
          values[input][lane] = trellis_level(keys[lane], input & (entry - 1), bits.sign.width) * scales[lane];
        continue;
      }
      const int8_t* levels = decoder.levels + (input & (entry - 1));
      for (int lane = 0; lane < lanes; ++lane)
        values[input][lane] = levels[keys[lane] * entry] * scales[lane] + minima[lane];
    }
  }
}
