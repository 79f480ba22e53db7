// For amx.c: the instructions of VNNI, BF16 and VBMI that the amx modules use, so that any host with AVX-512
// runs them. Only their unmasked 512-bit forms are decoded.
#pragma once
#include <cpuid.h>
#include <stdint.h>
#include <string.h>
#include <ucontext.h>
#include <xmmintrin.h>

enum Extension { NO_EXTENSION, VPDPBUSD, VPDPWSSD, VDPBF16PS, VPERMI2B, VPERMT2B, VPERMB, VPMULTISHIFTQB };

typedef union {
  uint8_t u8[64];
  int8_t i8[64];
  int16_t i16[32];
  uint32_t u32[16];
  uint64_t u64[8];
  float f32[16];
} Zmm;

// Where XSAVE puts the registers, which Linux restores when the handler returns.
enum { XMM = 1, YMM_HIGH = 2, ZMM_HIGH = 6, ZMM_16_UP = 7, PARTS_IN_USE = 512 };
static struct {
  unsigned size, offset;
} saved_parts[8] = {[XMM] = {256, 160}};

__attribute__((constructor)) static void find_saved_parts(void) {
  for (unsigned part = YMM_HIGH, c, d; part < 8; ++part) {
    __cpuid_count(0xD, part, saved_parts[part].size, saved_parts[part].offset, c, d);
  }
}

static uint8_t* saved_part(uint8_t* area, int part) {
  uint8_t* start = area + saved_parts[part].offset;
  if (!(area[PARTS_IN_USE] >> part & 1)) memset(start, 0, saved_parts[part].size);  // It was not written.
  area[PARTS_IN_USE] |= 1 << part;
  return start;
}

static inline __attribute__((always_inline)) void move_zmm(uint8_t* area, int number, Zmm* value, int writes) {
#define MOVE(part, from, size)                                                    \
  memcpy(writes ? saved_part(area, part) + number % 16 * size : value->u8 + from, \
         writes ? value->u8 + from : saved_part(area, part) + number % 16 * size, size)
  if (number >= 16) return (void)MOVE(ZMM_16_UP, 0, 64);
  MOVE(XMM, 0, 16), MOVE(YMM_HIGH, 16, 16), MOVE(ZMM_HIGH, 32, 32);
}

// They are all EVEX, map 0F38.
static enum Extension extension_at(const uint8_t* ip) {
  if (ip[0] != 0x62 || (ip[1] & 15) != 2 || (ip[3] & 0xE7) != 0x40) return NO_EXTENSION;
  switch ((ip[2] & 0x83) << 8 | ip[4]) {
    case 0x150:
      return VPDPBUSD;
    case 0x152:
      return VPDPWSSD;
    case 0x252:
      return VDPBF16PS;
    case 0x175:
      return VPERMI2B;
    case 0x17D:
      return VPERMT2B;
    case 0x18D:
      return VPERMB;
    case 0x8183:
      return VPMULTISHIFTQB;
    default:
      return NO_EXTENSION;
  }
}

// That of the memory operand, which may be one element to broadcast.
static int memory_size(const uint8_t* ip) { return !(ip[3] & 16) ? 64 : ip[2] & 0x80 ? 8 : 4; }

static inline float as_float(uint32_t bits) {
  float f;
  memcpy(&f, &bits, 4);
  return f;
}

static Zmm extension_result(enum Extension kind, Zmm a, const Zmm* b, const Zmm* c) {
  Zmm result = a;
  if (kind == VDPBF16PS) _mm_setcsr(0x9FC0);  // Nearest-even, DAZ, FTZ. sigreturn restores the caller's MXCSR.
  for (int i = 0; i < 64 && kind == VPDPBUSD; ++i) result.u32[i / 4] += b->u8[i] * c->i8[i];
  for (int i = 0; i < 32 && kind == VPDPWSSD; ++i) result.u32[i / 2] += b->i16[i] * c->i16[i];
  for (int i = 0; i < 16 && kind == VDPBF16PS; ++i) {
    const float odd = __builtin_fmaf(as_float(b->u32[i] & 0xFFFF0000), as_float(c->u32[i] & 0xFFFF0000), a.f32[i]);
    result.f32[i] = __builtin_fmaf(as_float(b->u32[i] << 16), as_float(c->u32[i] << 16), odd);
  }
  for (int i = 0; i < 64 && kind == VPERMI2B; ++i) result.u8[i] = (a.u8[i] & 64 ? c : b)->u8[a.u8[i] & 63];
  for (int i = 0; i < 64 && kind == VPERMT2B; ++i) result.u8[i] = (b->u8[i] & 64 ? c : &a)->u8[b->u8[i] & 63];
  for (int i = 0; i < 64 && kind == VPERMB; ++i) result.u8[i] = c->u8[b->u8[i] & 63];
  for (int i = 0; i < 64 && kind == VPMULTISHIFTQB; ++i)
    result.u8[i] = __builtin_rotateright64(c->u64[i / 8], b->u8[i]);
  return result;
}

// `address` is that of the third operand, or NULL if it is a register.
static void execute_extension(const uint8_t* ip, const uint8_t* address, const ucontext_t* context) {
  uint8_t* area = (uint8_t*)context->uc_mcontext.fpregs;
  const int first = (ip[5] >> 3 & 7) | (~ip[1] >> 4 & 8) | (~ip[1] & 16);
  Zmm a, b, c;
  move_zmm(area, first, &a, 0);
  move_zmm(area, (~ip[2] >> 3 & 15) | (~ip[3] << 1 & 16), &b, 0);
  if (!address) move_zmm(area, (ip[5] & 7) | (~ip[1] >> 2 & 24), &c, 0);
  for (int i = 0; i < 16 && address; ++i) memcpy(&c.u32[i], address + 4 * i % memory_size(ip), 4);
  a = extension_result(extension_at(ip), a, &b, &c);
  move_zmm(area, first, &a, 1);
}
