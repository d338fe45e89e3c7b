// Q8_0: a float16 step, then 32 signed bytes.
#pragma once

#include "cpu/simd/quant_block.h"

namespace ktray::KTRAY_ISA {

struct Q8_0 {
  using Block = QuantBlock<QuantShape{.size = 32, .group = 32, .max_code = 255, .zero = 128}>;
  static constexpr int kId = 8;
  static constexpr int kBytes = 34;

  static KTRAY_INLINE void decode(const Tile& tile, auto& block) {
    block.step = tile.read_half(0);
    Words codes[8];
    tile.read(2, codes);
    KTRAY_UNROLL for (Words& quad : codes) quad ^= bytes_of(128);
    block.put(0, codes);
  }
};

}  // namespace ktray::KTRAY_ISA
