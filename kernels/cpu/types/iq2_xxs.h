// IQ2_XXS: a float16 of eight times the step, then two words for each of eight groups. The first holds four indices.
// The second holds seven signs for each point, and the scale in its top four bits.
#pragma once

#include "cpu/simd/grid.h"

namespace ktray::KTRAY_ISA {

struct IQ2_XXS {
  using Block = QuantBlock<QuantShape{.size = 256, .group = 32, .max_code = 86, .zero = 43}>;
  static constexpr int kId = 16;
  static constexpr int kBytes = 66;
  static constexpr Codebook& kCodebook = codebook_of<kId>;

  static KTRAY_INLINE void decode(const Tile& tile, auto& block) {
    block.step = tile.read_half(0) * 0.125f;
    Words points[32], signs[8];
    KTRAY_UNROLL for (int half = 0; half < 2; ++half) {
      Words words[8], scales = {};
      tile.read(2 + 32 * half, words);
      KTRAY_UNROLL for (int group = 0; group < 4; ++group) {
        const int run = 4 * half + group;
        KTRAY_UNROLL for (int byte = 0; byte < 4; ++byte) points[4 * run + byte] = grid_index(words[2 * group], byte);
        signs[run] = with_parity(spread(words[2 * group + 1], 0, 7, 7));
        scales |= words[2 * group + 1] >> 28 << 8 * group;
      }
      block.scales[half] = odd_scales(scales);
    }
    look_up<256>(kCodebook, points);
    put_signed(kCodebook, points, signs, block);
  }
};

}  // namespace ktray::KTRAY_ISA
