// Q8_0: a float16 step, then 32 signed bytes.
#pragma once

#include "cpu/simd/quant_block.h"

namespace ktray::KTRAY_ISA {

struct Q8_0 {
  using Block = QuantBlock<QuantShape{.size = 32, .group = 32, .max_code = 255, .zero = 128}>;
  static constexpr int kId = 8;
  static constexpr int kBytes = 34;

  static KTRAY_INLINE void decode(const Tile& tile, Block& block) {
    Words head[4], values[8];
    tile.read(0, head);
    block.step = low_halves(head[0]);
    block.scales[0] = Words{} + 1;
    tile.read(2, values);
    KTRAY_UNROLL for (int quad = 0; quad < 8; ++quad) block.codes[quad] = values[quad] ^ bytes_of(128);
  }
};

}  // namespace ktray::KTRAY_ISA
