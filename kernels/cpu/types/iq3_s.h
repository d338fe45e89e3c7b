// IQ3_S: 256 weights in eight groups.
//
//   bytes 0-1      float16 step
//   bytes 2-65     the low eight bits of an index for every four weights
//   bytes 66-73    the top bit of each index
//   bytes 74-105   signs
//   bytes 106-109  4-bit scales
#pragma once

#include "cpu/simd/grid.h"

namespace ktray::KTRAY_ISA {

struct IQ3_S {
  using Block = QuantBlock<QuantShape{.size = 256, .group = 32, .max_code = 30, .zero = 15}>;
  static constexpr int kId = 21;
  static constexpr int kBytes = 110;
  static constexpr Codebook& kCodebook = codebook_of<kId>;

  static KTRAY_INLINE void decode(const Tile& tile, auto& block) {
    block.step = tile.read_half(0);
    Words tops[4], indices[64], points[32], signs[8], tail[4];
    tile.read(66, tops);
    KTRAY_UNROLL for (int half = 0; half < 2; ++half) {
      Words lows[8];
      tile.read(2 + 32 * half, lows);
      KTRAY_UNROLL for (int index = 0; index < 32; ++index) {
        indices[32 * half + index] = grid_index(lows[index / 4], index % 4, tops[half], index, 1);
      }
    }
    look_up_pairs<512>(kCodebook, indices, points);

    tile.peek(94, tail);
    KTRAY_UNROLL for (int quad = 0; quad < 2; ++quad) block.scales[quad] = odd_scales(spread(tail[3], 16 * quad, 4, 4));
    tile.read(74, signs);
    put_signed(kCodebook, points, signs, block);
  }
};

}  // namespace ktray::KTRAY_ISA
