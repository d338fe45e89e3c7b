// IQ1_M: the weights of IQ1_S in sixteen groups, and with a sign of the eighth for each point. They are decoded
// in eighths.
//
//   bytes 0-31   the low eight bits of each index
//   bytes 32-47  a nibble for each point: the top three bits of its index, and that sign
//   bytes 48-55  four times 16 bits: four 3-bit scales, and a nibble of the float16 of eight times the step
#pragma once

#include "cpu/simd/grid.h"

namespace ktray::KTRAY_ISA {

struct IQ1_M {
  using Block = QuantBlock<QuantShape{.size = 256, .group = 16, .max_code = 18, .zero = 9}>;
  static constexpr int kId = 29;
  static constexpr int kBytes = 56;
  static constexpr Codebook& kCodebook = codebook_of<kId>;

  static KTRAY_INLINE void decode(const Tile& tile, auto& block) {
    Words lows[8], tops[4], tail[4], points[32];
    tile.read(0, lows);
    tile.read(32, tops);
    KTRAY_UNROLL for (int point = 0; point < 32; ++point) {
      points[point] = grid_index(lows[point / 4], point % 4, tops[point / 8], point % 8 * 4, 3);
    }
    look_up<2048>(kCodebook, points);

    tile.peek(40, tail);
    Words step = {};
    KTRAY_UNROLL for (int quad = 0; quad < 4; ++quad) {
      const Words bits = tail[2 + quad / 2] >> quad % 2 * 16;
      block.scales[quad] = odd_scales(spread(bits, 0, 3, 3));
      step |= (bits & 0xf000) >> (12 - 4 * quad);
    }
    block.step = low_halves(step) * 0.125f;

    KTRAY_UNROLL for (int run = 0; run < 8; ++run) {
      Words codes[8];
      KTRAY_UNROLL for (int quad = 0; quad < 8; ++quad) {
        const int point = 4 * run + quad / 2;
        const Words eighths = repeat_byte(~tops[point / 8] >> (point % 2 ? 6 : 2) & bytes_of(2), point / 2 % 4);
        codes[quad] = (shift(points[point], quad % 2 * 4, 3) & bytes_of(0x18)) | eighths;
      }
      block.put(run, codes);
    }
  }
};

}  // namespace ktray::KTRAY_ISA
