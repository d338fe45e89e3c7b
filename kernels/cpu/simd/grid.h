// What the IQ1, IQ2 and IQ3 types share. They store indices of points in a codebook's grid, and a point gives the
// levels of eight weights or of four. IQ2 and IQ3 store a sign for each weight beside it.
#pragma once

#include "cpu/simd/quant_block.h"

namespace ktray::KTRAY_ISA {

// Replaces each index by its point.
template <int Count>
KTRAY_INLINE void look_up(const Codebook& codebook, Words (&points)[Count]) {
  _Pragma("GCC unroll 2") for (Words& point : points) {
    point = load_entries(codebook.grid, reinterpret_cast<const uint32_t*>(&point));
  }
}

// The same for points of four weights, which are joined in pairs.
KTRAY_INLINE void look_up_pairs(const Codebook& codebook, const Words (&indices)[64], Words (&points)[32]) {
  KTRAY_ROLLED for (int point = 0; point < 32; ++point) {
    const auto* pair = reinterpret_cast<const uint32_t*>(indices + 2 * point);
    points[point] = load_entries(codebook.grid, pair) | load_entries(codebook.grid, pair + kLanes) << 4;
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
