// Q4_0: a float16 step, then 16 bytes with the first 16 codes in their low nibbles and the rest in their high.
#pragma once

#include "cpu/simd/quant_block.h"

namespace ktray::KTRAY_ISA {

struct Q4_0 {
  using Block = QuantBlock<QuantShape{.size = 32, .group = 32, .max_code = 15, .zero = 8}>;
  static constexpr int kId = 2;
  static constexpr int kBytes = 18;

  static KTRAY_INLINE void decode(const Tile& tile, auto& block) {
    block.step = tile.read_half(0);
    Words codes[8];
    read_codes(tile, 2, codes);
    block.put(0, codes);
  }

  static KTRAY_INLINE void read_codes(const Tile& tile, int offset, Words (&codes)[8]) {
    Words nibbles[4];
    tile.read(offset, nibbles);
    split_nibbles(nibbles, codes);
  }
};

}  // namespace ktray::KTRAY_ISA
