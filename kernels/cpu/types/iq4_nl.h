// IQ4_NL: stored like Q4_0, but the codes stand for unevenly spaced levels.
#pragma once

#include "cpu/types/q4_0.h"

namespace ktray::KTRAY_ISA {

struct IQ4_NL {
  using Block = QuantBlock<QuantShape{.size = 32, .group = 32, .max_code = 255, .zero = 128}>;
  static constexpr int kId = 20;
  static constexpr int kBytes = 18;
  static constexpr Codebook& kCodebook = codebook_of<kId>;

  static KTRAY_INLINE void decode(const Tile& tile, auto& block) {
    block.step = tile.read_half(0);
    Words codes[8];
    Q4_0::read_codes(tile, 2, codes);
    Levels(kCodebook.levels, Block::kZero).translate(codes);
    block.put(0, codes);
  }
};

}  // namespace ktray::KTRAY_ISA
