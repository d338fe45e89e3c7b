// Q4_1: a float16 step and the float16 weight of code 0, then codes as in Q4_0.
#pragma once

#include "cpu/types/q4_0.h"

namespace ktray::KTRAY_ISA {

struct Q4_1 {
  using Block = QuantBlock<QuantShape{.size = 32, .group = 32, .max_code = 15, .has_mins = true}>;
  static constexpr int kId = 3;
  static constexpr int kBytes = 20;

  static KTRAY_INLINE void decode(const Tile& tile, auto& block) {
    decode_head(tile, block);
    Words codes[8];
    Q4_0::read_codes(tile, 4, codes);
    block.put(0, codes);
  }

  // Returns the word after the two floats.
  static KTRAY_INLINE Words decode_head(const Tile& tile, auto& block) {
    Words head[4];
    tile.peek(0, head);
    block.step = low_halves(head[0]);
    block.min_step = -low_halves(head[0] >> 16);
    return head[1];
  }
};

}  // namespace ktray::KTRAY_ISA
