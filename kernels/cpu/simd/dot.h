// Integer dot products. A lane holds a quad: four unsigned weight codes, or four signed activations.
//
// dot_quads adds the products of two quads to a partial sum, and scale_partial turns that into an int32 times
// a factor from as_factor. Without VNNI a partial sum is two int16, which limits how much it can take.
#pragma once

#include "cpu/simd/unpack.h"

namespace ktray::KTRAY_ISA {

// multiply_bytes:  unsigned times signed bytes, adjacent products added into int16
// multiply_shorts: signed times signed int16, adjacent products added into int32
// widen_bytes:     two of each lane's signed bytes, as a pair of int16
#if defined(__AVX2__)

#if defined(__AVX512F__)
#define KTRAY_BINARY(name, a, b) _mm512_##name(__m512i(a), __m512i(b))
#else
#define KTRAY_BINARY(name, a, b) _mm256_##name(__m256i(a), __m256i(b))
#endif

KTRAY_INLINE Shorts multiply_bytes(Words a, Words b) { return Shorts(KTRAY_BINARY(maddubs_epi16, a, b)); }
KTRAY_INLINE Ints multiply_shorts(Ints a, Ints b) { return Ints(KTRAY_BINARY(madd_epi16, a, b)); }

KTRAY_INLINE Ints widen_bytes(Words quad, int first, int second) {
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

KTRAY_INLINE Ints widen_bytes(Words quad, int first, int second) {
  return Ints(Shorts((quad >> 8 * first & 0xff) << 8 | quad >> 8 * second << 24) >> 8);
}

#endif

#if defined(__AVX512VNNI__)

constexpr int quads_per_partial(int /*max_code*/) { return 1 << 14; }

KTRAY_INLINE Ints dot_quads(Ints partial, Words codes, Words x) {
  return Ints(_mm512_dpbusd_epi32(__m512i(partial), __m512i(codes), __m512i(x)));
}

KTRAY_INLINE Ints as_factor(Words quad, int byte) { return Ints(quad << (24 - 8 * byte)) >> 24; }
KTRAY_INLINE Ints scale_partial(Ints partial, Ints factor) { return partial * factor; }

#else

// 0 if even one quad could saturate.
constexpr int quads_per_partial(int max_code) { return 32767 / (2 * 127 * max_code); }

KTRAY_INLINE Ints dot_quads(Ints partial, Words codes, Words x) {
  return in_order(Ints(Shorts(partial) + multiply_bytes(codes, x)));
}

KTRAY_INLINE Ints as_factor(Words quad, int byte) { return widen_bytes(quad, byte, byte); }
KTRAY_INLINE Ints scale_partial(Ints partial, Ints factor) { return multiply_shorts(partial, factor); }

#endif

}  // namespace ktray::KTRAY_ISA
