// MXFP4: the exponent of a power of two, biased by 127, then E2M1 floats arranged like the codes of Q4_0.
#pragma once

#include "cpu/types/q4_0.h"

namespace ktray::KTRAY_ISA {

struct MXFP4 {
  using Block = QuantBlock<QuantShape{.size = 32, .group = 32, .max_code = 24, .zero = 12}>;
  static constexpr int kId = 39;
  static constexpr int kBytes = 17;
  static constexpr int8_t kDoubled[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

  static KTRAY_INLINE void decode(const Tile& tile, auto& block) {
    Words head[4], codes[8];
    tile.peek(0, head);
    // Half that power, to suit the doubled levels. The two smallest are subnormal.
    const Ints exponent = Ints(head[0] & 0xff);
    block.step = Floats(exponent < 2 ? (exponent + 1) << 21 : (exponent - 1) << 23);
    Q4_0::read_codes(tile, 1, codes);
    Levels(kDoubled, Block::kZero).translate(codes);
    block.put(0, codes);
  }
};

}  // namespace ktray::KTRAY_ISA
