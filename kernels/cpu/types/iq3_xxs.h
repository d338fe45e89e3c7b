// IQ3_XXS: 256 weights in eight groups.
//
//   bytes 0-1    float16 of four times the step
//   bytes 2-65   an index for every four weights
//   bytes 66-97  a word of signs and a scale for each group, as in IQ2_XXS
#pragma once

#include "cpu/simd/grid.h"

namespace ktray::KTRAY_ISA {

struct IQ3_XXS {
  using Block = QuantBlock<QuantShape{.size = 256, .group = 32, .max_code = 124, .zero = 62}>;
  static constexpr int kId = 18;
  static constexpr int kBytes = 98;
  static constexpr Codebook& kCodebook = codebook_of<kId>;

  static KTRAY_INLINE void decode(const Tile& tile, auto& block) {
    block.step = tile.read_half(0) * 0.25f;
    Words indices[64], points[32], signs[8];
    KTRAY_UNROLL for (int half = 0; half < 2; ++half) {
      Words lows[8];
      tile.read(2 + 32 * half, lows);
      KTRAY_UNROLL for (int index = 0; index < 32; ++index) {
        indices[32 * half + index] = grid_index(lows[index / 4], index % 4);
      }
    }
    look_up_pairs<256>(kCodebook, indices, points);

    Words scales[2] = {};
    tile.read(66, signs);
    KTRAY_UNROLL for (int group = 0; group < 8; ++group) {
      scales[group / 4] |= signs[group] >> 28 << group % 4 * 8;
      signs[group] = with_parity(spread(signs[group], 0, 7, 7));
    }
    KTRAY_UNROLL for (int quad = 0; quad < 2; ++quad) block.scales[quad] = odd_scales(scales[quad]);
    put_signed(kCodebook, points, signs, block);
  }
};

}  // namespace ktray::KTRAY_ISA
