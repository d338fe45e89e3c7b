// Vectors as wide as the instruction set allows. Arithmetic comes from the compiler's vector extension; only
// what that cannot express is written for each instruction set, here, in dot.h and in unpack.h.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <utility>

#if defined(__AVX2__)
#include <immintrin.h>
#endif

#define KTRAY_INLINE inline __attribute__((always_inline))
#define KTRAY_UNROLL _Pragma("GCC unroll 32")
#define KTRAY_ROLLED _Pragma("GCC unroll 1")

namespace ktray::KTRAY_ISA {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
constexpr int kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
constexpr int kRegisters = 16;
#else
constexpr int kLanes = 4;
constexpr int kRegisters = 16;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Longs = int64_t __attribute__((vector_size(4 * kLanes)));
using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));
using Bytes = uint8_t __attribute__((vector_size(4 * kLanes)));

constexpr float kInfinity = __builtin_inff();

template <class T>
KTRAY_INLINE T load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
KTRAY_INLINE void store(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

// Both return `b` if `a` is NaN.
template <class T>
KTRAY_INLINE T max(T a, T b) {
  return a > b ? a : b;
}

template <class T>
KTRAY_INLINE T min(T a, T b) {
  return a < b ? a : b;
}

KTRAY_INLINE Floats splat(float value) { return value - Floats{}; }
KTRAY_INLINE Floats to_floats(Ints values) { return __builtin_convertvector(values, Floats); }

template <class Vector, int... Lane>
constexpr Vector numbered(std::integer_sequence<int, Lane...>) {
  return Vector{Lane...};
}

constexpr Ints kLaneNumbers = numbered<Ints>(std::make_integer_sequence<int, kLanes>());

// Marks a step of a running sum. Without it the compiler regroups a chain of additions into a tree that needs
// too many registers.
KTRAY_INLINE Ints in_order(Ints sum) {
#if defined(__AVX2__)
  asm("" : "+v"(sum));
#endif
  return sum;
}

// Hides from the compiler how an address came about.
KTRAY_INLINE const uint8_t* opaque(const uint8_t* address) {
  asm volatile("" : "+r"(address));
  return address;
}

// Combines the lanes pairwise.
template <class Vector, class Combine>
KTRAY_INLINE auto reduce(Vector values, Combine combine) {
  KTRAY_UNROLL for (int distance = kLanes / 2; distance; distance /= 2) {
    values = combine(values, __builtin_shuffle(values, kLaneNumbers ^ distance));
  }
  return values[0];
}

KTRAY_INLINE float sum_of(Floats values) {
  return reduce(values, [](Floats a, Floats b) { return a + b; });
}

template <class Vector>
KTRAY_INLINE auto max_of(Vector values) {
  return reduce(values, [](Vector a, Vector b) { return max(a, b); });
}

// fma:          a * b + c
// load_pieces:  16 bytes from each of kLanes / 4 places, `stride` apart
// low_halves:   the float16 in the low half of each lane
// load_halves, store_halves: kLanes consecutive float16; what is stored must be in range
// store_bytes:  kLanes consecutive int8; what is stored must be in range
#if defined(__AVX512F__)

// The masked forms compile to the same instructions, and GCC 12 warns about the insides of the plain ones.
constexpr __mmask16 kAllLanes = 0xffff;

KTRAY_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

KTRAY_INLINE Words load_pieces(const uint8_t* from, ptrdiff_t stride) {
  __m512i pieces = _mm512_castsi128_si512(load<__m128i>(from));
  pieces = _mm512_mask_broadcast_i32x4(pieces, 0x00f0, load<__m128i>(from + stride));
  pieces = _mm512_mask_broadcast_i32x4(pieces, 0x0f00, load<__m128i>(from + 2 * stride));
  return Words(_mm512_mask_broadcast_i32x4(pieces, 0xf000, load<__m128i>(from + 3 * stride)));
}

// 32 bytes from each of two places.
KTRAY_INLINE Words load_wide_pieces(const uint8_t* from, ptrdiff_t stride) {
  const __m512i first = _mm512_castsi256_si512(load<__m256i>(from));
  return Words(_mm512_maskz_inserti32x8(kAllLanes, first, load<__m256i>(from + stride), 1));
}

KTRAY_INLINE Floats low_halves(Words words) {
  return _mm512_maskz_cvtph_ps(kAllLanes, _mm512_maskz_cvtepi32_epi16(kAllLanes, __m512i(words)));
}

KTRAY_INLINE Floats load_halves(const uint16_t* from) {
  return _mm512_maskz_cvtph_ps(kAllLanes, load<__m256i>(from));
}

KTRAY_INLINE void store_halves(uint16_t* to, Floats values) {
  store(to, _mm512_maskz_cvtps_ph(kAllLanes, values, _MM_FROUND_TO_NEAREST_INT));
}

KTRAY_INLINE void store_bytes(int8_t* to, Ints values) {
  store(to, _mm512_maskz_cvtepi32_epi8(kAllLanes, __m512i(values)));
}

#elif defined(__AVX2__)

KTRAY_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

KTRAY_INLINE Words load_pieces(const uint8_t* from, ptrdiff_t stride) {
  return Words(_mm256_set_m128i(load<__m128i>(from + stride), load<__m128i>(from)));
}

KTRAY_INLINE Floats low_halves(Words words) {
  const __m256i low = __m256i(words & 0xffff);
  return _mm256_cvtph_ps(_mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1)));
}

KTRAY_INLINE Floats load_halves(const uint16_t* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }

KTRAY_INLINE void store_halves(uint16_t* to, Floats values) {
  store(to, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

KTRAY_INLINE void store_bytes(int8_t* to, Ints values) {
  const __m256i all = __m256i(values);
  const __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128(all), _mm256_extracti128_si256(all, 1));
  store(to, _mm_cvtsi128_si64(_mm_packs_epi16(shorts, shorts)));
}

#else

KTRAY_INLINE Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }

KTRAY_INLINE Words load_pieces(const uint8_t* from, ptrdiff_t) { return load<Words>(from); }

constexpr int32_t kExponentGap = (127 - 15) << 23;  // between the biases of float32 and float16

KTRAY_INLINE Floats low_halves(Words words) {
  const Ints magnitude = Ints(words & 0x7fff);
  const Ints subnormal = Ints(to_floats(magnitude) * 0x1p-24f);
  const Ints normal = (magnitude << 13) + kExponentGap;
  const Ints bits = magnitude < 0x400 ? subnormal : magnitude < 0x7c00 ? normal : normal + kExponentGap;
  return Floats(Words(bits) | (words & 0x8000) << 16);
}

KTRAY_INLINE Floats load_halves(const uint16_t* from) { return low_halves(Words{from[0], from[1], from[2], from[3]}); }

KTRAY_INLINE void store_halves(uint16_t* to, Floats values) {
  const Ints magnitude = Ints(values) & 0x7fffffff;
  // Floats just above 0.5 are spaced like float16 subnormals, so the addition does the rounding.
  const Ints subnormal = Ints(Floats(magnitude) + 0.5f) - Ints(splat(0.5f));
  const Ints normal = (magnitude - kExponentGap + 0xfff + (magnitude >> 13 & 1)) >> 13;
  const Ints bits = (Floats(magnitude) < 0x1p-14f ? subnormal : normal) | (Ints(values) >> 16 & 0x8000);
  for (int lane = 0; lane < kLanes; ++lane) to[lane] = bits[lane];
}

KTRAY_INLINE void store_bytes(int8_t* to, Ints values) {
  for (int lane = 0; lane < kLanes; ++lane) to[lane] = values[lane];
}

#endif

// The float16 in the low half of each lane, then those in the high half.
KTRAY_INLINE void both_halves(Words words, Floats (&halves)[2]) {
#if defined(__AVX2__)
  constexpr Shorts kNumbers = numbered<Shorts>(std::make_integer_sequence<int, 2 * kLanes>());
#if defined(__AVX512F__)
  const Shorts sorted = __builtin_shuffle(Shorts(words), kNumbers % kLanes * 2 + kNumbers / kLanes);
#else
  const Shorts in_pieces = __builtin_shuffle(Shorts(words), (kNumbers & 8) + kNumbers % 4 * 2 + kNumbers / 4 % 2);
  const __m256i sorted = _mm256_permute4x64_epi64(__m256i(in_pieces), 0xd8);
#endif
  KTRAY_UNROLL for (int half = 0; half < 2; ++half) {
    halves[half] = load_halves(reinterpret_cast<const uint16_t*>(&sorted) + half * kLanes);
  }
#else
  halves[0] = low_halves(words);
  halves[1] = low_halves(words >> 16);
#endif
}

// Adding this rounds a small float to an integer, which then sits in the low bits of the sum.
constexpr float kRounder = 0x1.8p23f;

// Within 2e-7 of the truth. Gives 0 below -80 and for NaN, which keeps slow subnormals out of later products,
// and stops growing at 88.
KTRAY_INLINE Floats exp(Floats x) {
  const Floats bounded = min(max(x, splat(-80)), splat(88));
  const Floats rounded = fma(bounded, splat(1.44269504f), splat(kRounder));
  const Floats twos = rounded - kRounder;
  // ln 2 in two parts, the first short enough to multiply exactly.
  const Floats rest = fma(twos, splat(-0x1.7f7d1cp-20f), fma(twos, splat(-0x1.62e4p-1f), bounded));
  constexpr float kTaylor[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
  Floats series = splat(1.0f / 5040);
  KTRAY_UNROLL for (const float coefficient : kTaylor) series = fma(series, rest, splat(coefficient));
  return x >= -80 ? Floats(Words(series) + (Words(rounded) << 23)) : Floats{};
}

}  // namespace ktray::KTRAY_ISA
