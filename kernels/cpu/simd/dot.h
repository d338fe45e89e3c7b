// Integer dot products. A lane holds a quad: four unsigned weight codes, or four signed activations.
//
// dot_quads adds the products of two quads to a partial sum, and add_scaled_partial adds that, times a factor from
// as_factor, to an int32. Without VNNI a partial sum is two int16, which limits how much it can take.
#pragma once

#include "cpu/simd/unpack.h"

namespace ktray::KTRAY_ISA {

// multiply_bytes:  unsigned times signed bytes, adjacent products added into int16
// multiply_shorts: signed times signed int16, adjacent products added into int32
// widen_bytes:     two of each lane's bytes, as a pair of int16
#if defined(__AVX2__)

#if defined(__AVX512F__)
#define KTRAY_BINARY(name, a, b) _mm512_##name(__m512i(a), __m512i(b))
#else
#define KTRAY_BINARY(name, a, b) _mm256_##name(__m256i(a), __m256i(b))
#endif

KTRAY_INLINE Shorts multiply_bytes(Words a, Words b) { return Shorts(KTRAY_BINARY(maddubs_epi16, a, b)); }
KTRAY_INLINE Ints multiply_shorts(Ints a, Ints b) { return Ints(KTRAY_BINARY(madd_epi16, a, b)); }

KTRAY_INLINE Ints widen_bytes(Words quad, int first, int second, bool is_signed) {
  if (!is_signed) {
    constexpr uint32_t kZeroHighBytes = 0x80008000;  // an index with its top bit set gives a zero
    return Ints(shuffle_bytes(quad, Words(kLaneNumbers & 3) * 0x00040004 + (first | second << 16 | kZeroHighBytes)));
  }
  const Ints order = (kLaneNumbers & 3) * 0x04000400 + (first << 8 | second << 24);
  return Ints(Shorts(shuffle_bytes(quad, Words(order))) >> 8);
}

#undef KTRAY_BINARY

#else

KTRAY_INLINE Shorts multiply_bytes(Words a, Words b) {
  return Shorts(a & 0x00ff00ff) * (Shorts(b << 8) >> 8) + Shorts(a >> 8 & 0x00ff00ff) * (Shorts(b) >> 8);
}

KTRAY_INLINE Ints multiply_shorts(Ints a, Ints b) {
  return (a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16);
}

KTRAY_INLINE Ints widen_bytes(Words quad, int first, int second, bool is_signed) {
  const Words both = (quad >> 8 * first & 0xff) | (quad >> 8 * second & 0xff) << 16;
  return is_signed ? Ints(Shorts(both << 8) >> 8) : Ints(both);
}

#endif

#if defined(__AVX512VNNI__)

constexpr bool kPartialsAreInts = true;
constexpr int quads_per_partial(int /*max_code*/) { return 1 << 14; }

// The compiler would broadcast with an instruction of its own.
KTRAY_INLINE Ints dot_quads(Ints partial, Words codes, const int8_t* x) {
  asm("vpdpbusd %2%{1to16%}, %1, %0" : "+v"(partial) : "v"(codes), "m"(*reinterpret_cast<const int8_t(*)[4]>(x)));
  return partial;
}

KTRAY_INLINE Ints add_products(Ints sum, Ints a, Ints b) {
  return Ints(_mm512_dpwssd_epi32(__m512i(sum), __m512i(a), __m512i(b)));
}

KTRAY_INLINE Ints as_factor(Words quad, int byte, bool is_signed) {
  return is_signed ? Ints(quad << (24 - 8 * byte)) >> 24 : widen_bytes(quad, byte, 0x80, false);
}

// `is_short` promises that the partial sum fits an int16 and that the factor is not negative.
KTRAY_INLINE Ints add_scaled_partial(Ints sum, Ints partial, Ints factor, bool is_short) {
  return is_short ? add_products(sum, partial, factor) : in_order(sum + partial * factor);
}

#else

constexpr bool kPartialsAreInts = false;

// 0 if even one quad could saturate.
constexpr int quads_per_partial(int max_code) { return 32767 / (2 * 127 * max_code); }

KTRAY_INLINE Ints dot_quads(Ints partial, Words codes, const int8_t* x) {
  return in_order(Ints(Shorts(partial) + multiply_bytes(codes, Words{} + load<uint32_t>(x))));
}

KTRAY_INLINE Ints add_products(Ints sum, Ints a, Ints b) { return sum + multiply_shorts(a, b); }
KTRAY_INLINE Ints as_factor(Words quad, int byte, bool is_signed) { return widen_bytes(quad, byte, byte, is_signed); }

KTRAY_INLINE Ints add_scaled_partial(Ints sum, Ints partial, Ints factor, bool /*is_short*/) {
  return in_order(add_products(sum, partial, factor));
}

#endif

}  // namespace ktray::KTRAY_ISA
