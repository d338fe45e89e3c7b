// IQ2_S: 256 weights in sixteen groups.
//
//   bytes 0-1    float16 of eight times the step
//   bytes 2-33   the low eight bits of each index
//   bytes 34-65  signs
//   bytes 66-73  the top two bits of each index
//   bytes 74-81  4-bit scales
#pragma once

#include "cpu/simd/grid.h"

namespace ktray::KTRAY_ISA {

struct IQ2_S {
  using Block = QuantBlock<QuantShape{.size = 256, .group = 16, .max_code = 86, .zero = 43}>;
  static constexpr int kId = 22;
  static constexpr int kBytes = 82;
  static constexpr Codebook& kCodebook = codebook_of<kId>;

  static KTRAY_INLINE void decode(const Tile& tile, auto& block) {
    block.step = tile.read_half(0) * 0.125f;
    Words tail[4], lows[8], points[32], signs[8];
    tile.read(66, tail);
    KTRAY_UNROLL for (int quad = 0; quad < 4; ++quad) {
      block.scales[quad] = odd_scales(spread(tail[2 + quad / 2], quad % 2 * 16, 4, 4));
    }
    tile.read(2, lows);
    KTRAY_UNROLL for (int point = 0; point < 32; ++point) {
      points[point] = grid_index(lows[point / 4], point % 4, tail[point / 16], point % 16 * 2, 2);
    }
    look_up<1024>(kCodebook, points);
    tile.read(34, signs);
    put_signed(kCodebook, points, signs, block);
  }
};

}  // namespace ktray::KTRAY_ISA
