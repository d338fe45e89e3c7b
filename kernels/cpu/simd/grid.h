// What the IQ1, IQ2 and IQ3 types share. They store indices of points in a codebook's grid, and a point gives the
// levels of eight weights or of four. IQ2 and IQ3 store a sign for each weight beside it.
#pragma once

#include "cpu/simd/quant_block.h"

namespace ktray::KTRAY_ISA {

#if defined(__AVX512F__)

// A grid this small fits in registers when folded, and shuffles then find 32 points at once.
constexpr int kMostFolded = 512;

// table[index] for each half of each lane.
template <int Size>
KTRAY_INLINE Words look_up_folded(const uint16_t* table, Words indices) {
  if constexpr (Size == 64) {
    return Words(_mm512_permutex2var_epi16(load<__m512i>(table), __m512i(indices), load<__m512i>(table + 32)));
  } else {
    const Words low = look_up_folded<Size / 2>(table, indices);
    const Words high = look_up_folded<Size / 2>(table + Size / 2, indices);
    const __mmask32 is_high = _mm512_test_epi16_mask(__m512i(indices), _mm512_set1_epi16(Size / 2));
    return Words(_mm512_mask_blend_epi16(is_high, __m512i(low), __m512i(high)));
  }
}

#else

constexpr int kMostFolded = 0;

template <int Size>
Words look_up_folded(const uint16_t* table, Words indices);

#endif

#if defined(__AMX_INT8__)
constexpr bool kHasFastGather = true;
#else
constexpr bool kHasFastGather = false;
#endif

// Replaces each index by its point, in a grid of `Size` points.
template <int Size, int Count>
KTRAY_INLINE void look_up(const Codebook& codebook, Words (&points)[Count]) {
  if constexpr (Size <= kMostFolded) {
    KTRAY_UNROLL for (int point = 0; point < Count; point += 2) {
      const Words both = look_up_folded<Size>(codebook.folded, points[point] | points[point + 1] << 16);
      points[point] = (both & 0x3333) | (both << 14 & 0x33330000);
      points[point + 1] = (both >> 16 & 0x3333) | (both >> 2 & 0x33330000);
    }
  } else if constexpr (kHasFastGather) {
    KTRAY_UNROLL for (Words& point : points) point = load_entries(codebook.grid, point);
  } else {
    _Pragma("GCC unroll 2") for (Words& point : points) point = load_entries(codebook.grid, point);
  }
}

// The same for points of four weights, which are joined in pairs.
template <int Size>
KTRAY_INLINE void look_up_pairs(const Codebook& codebook, const Words (&indices)[64], Words (&points)[32]) {
  if constexpr (Size <= kMostFolded) {
    KTRAY_UNROLL for (int point = 0; point < 32; ++point) {
      const Words both = look_up_folded<Size>(codebook.folded, indices[2 * point] | indices[2 * point + 1] << 16);
      points[point] = (both & 0xf0f00f0f) | (both << 12 & 0x0f0f0000) | (both >> 12 & 0x0000f0f0);
    }
  } else {
    KTRAY_ROLLED for (int point = 0; point < 32; ++point) {
      const Words* pair = indices + 2 * point;
      points[point] = load_entries(codebook.grid, pair[0]) | load_entries(codebook.grid, pair[1]) << 4;
    }
  }
}

// An index whose low eight bits are a byte of `lows`, and whose other `width` bits start at bit `first` of `tops`.
KTRAY_INLINE Words grid_index(Words lows, int byte, Words tops = Words{}, int first = 0, int width = 0) {
  return (lows >> 8 * byte & 0xff) | (shift(tops, first, 8) & ((1u << width) - 1) << 8);
}

// Completes each byte of seven signs with an eighth, which makes the number of negative weights even.
KTRAY_INLINE Words with_parity(Words signs) {
  Words parity = signs ^ signs << 4;
  parity ^= parity << 2;
  return signs | ((parity ^ parity << 1) & bytes_of(0x80));
}

// A stored scale s stands for 2s + 1.
KTRAY_INLINE Words odd_scales(Words quad) { return quad << 1 | bytes_of(1); }

// Puts the runs of a block, given four points for each and a byte of signs for each point.
KTRAY_INLINE void put_signed(const Codebook& codebook, const Words (&points)[32], const Words (&signs)[8],
                             auto& block) {
  const Levels levels(codebook.levels, block.kZero);
  KTRAY_UNROLL for (int run = 0; run < 8; ++run) {
    Words codes[8];
    KTRAY_UNROLL for (int point = 0; point < 4; ++point) {
      const Words nibbles = points[4 * run + point] | bits_to_nibbles(signs[run], point);
      codes[2 * point] = nibbles & bytes_of(0x0f);
      codes[2 * point + 1] = nibbles >> 4 & bytes_of(0x0f);
    }
    levels.translate(codes);
    block.put(run, codes);
  }
}

}  // namespace ktray::KTRAY_ISA
