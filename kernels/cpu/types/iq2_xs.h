// IQ2_XS: 256 weights in sixteen groups.
//
//   bytes 0-1    float16 of eight times the step
//   bytes 2-65   16 bits for each point: a 9-bit index, and above it seven signs
//   bytes 66-73  4-bit scales
#pragma once

#include "cpu/simd/grid.h"

namespace ktray::KTRAY_ISA {

struct IQ2_XS {
  using Block = QuantBlock<QuantShape{.size = 256, .group = 16, .max_code = 86, .zero = 43}>;
  static constexpr int kId = 17;
  static constexpr int kBytes = 74;
  static constexpr Codebook& kCodebook = codebook_of<kId>;

  static KTRAY_INLINE void decode(const Tile& tile, auto& block) {
    block.step = tile.read_half(0) * 0.125f;
    Words tail[4], points[32], signs[8];
    tile.peek(58, tail);
    KTRAY_UNROLL for (int quad = 0; quad < 4; ++quad) {
      block.scales[quad] = odd_scales(spread(tail[2 + quad / 2], quad % 2 * 16, 4, 4));
    }
    KTRAY_UNROLL for (int half = 0; half < 2; ++half) {
      Words pairs[8];
      tile.read(2 + 32 * half, pairs);
      KTRAY_UNROLL for (int point = 0; point < 16; ++point) {
        points[16 * half + point] = pairs[point / 2] >> point % 2 * 16 & 0x1ff;
      }
      KTRAY_UNROLL for (int run = 0; run < 4; ++run) {
        const Words first = pairs[2 * run], second = pairs[2 * run + 1];
        const Words low = (first >> 9 & 0x7f) | (first >> 17 & 0x7f00);
        signs[4 * half + run] = with_parity(low | (second << 7 & 0x7f0000) | (second >> 1 & 0x7f000000));
      }
    }
    look_up<512>(kCodebook, points);
    put_signed(kCodebook, points, signs, block);
  }
};

}  // namespace ktray::KTRAY_ISA
