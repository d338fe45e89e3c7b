// Q5_0: a float16 step, the top bits of the 32 codes in order, then their low four bits as in Q4_0.
#pragma once

#include "cpu/types/q4_0.h"

namespace ktray::KTRAY_ISA {

struct Q5_0 {
  using Block = QuantBlock<QuantShape{.size = 32, .group = 32, .max_code = 31, .zero = 16}>;
  static constexpr int kId = 6;
  static constexpr int kBytes = 22;

  static KTRAY_INLINE void decode(const Tile& tile, auto& block) {
    Words head[4];
    tile.peek(0, head);
    block.step = low_halves(head[0]);
    decode_codes(tile, 6, head[0] >> 16 | head[1] << 16, block);
  }

  static KTRAY_INLINE void decode_codes(const Tile& tile, int offset, Words top_bits, auto& block) {
    Words codes[8];
    Q4_0::read_codes(tile, offset, codes);
    KTRAY_UNROLL for (int quad = 0; quad < 8; ++quad) {
      codes[quad] |= shift(bits_to_nibbles(top_bits, quad / 2), quad % 2 ? 7 : 3, 4) & bytes_of(0x10);
    }
    block.put(0, codes);
  }
};

}  // namespace ktray::KTRAY_ISA
