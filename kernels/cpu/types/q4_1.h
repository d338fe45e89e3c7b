// Q4_1: a float16 step and the float16 weight of code 0, then codes as in Q4_0.
#pragma once

#include "cpu/simd/quant_block.h"

namespace ktray::KTRAY_ISA {

struct Q4_1 {
  using Block = QuantBlock<QuantShape{.size = 32, .group = 32, .max_code = 15, .has_mins = true}>;
  static constexpr int kId = 3;
  static constexpr int kBytes = 20;

  static KTRAY_INLINE void decode(const Tile& tile, auto& block) {
    Words head[4], nibbles[4], codes[8];
    tile.peek(0, head);
    block.step = low_halves(head[0]);
    block.min_step = -low_halves(head[0] >> 16);
    block.scales[0] = block.mins[0] = kOne;
    tile.read(4, nibbles);
    split_nibbles(nibbles, codes);
    block.put(0, codes);
  }
};

}  // namespace ktray::KTRAY_ISA
