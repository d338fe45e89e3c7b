// IQ1_S: 256 weights in eight groups. A weight is -1, 0 or 1, plus or minus an eighth, so it is decoded in eighths.
//
//   bytes 0-1    float16 of eight times the step
//   bytes 2-33   the low eight bits of each index
//   bytes 34-49  16 bits a group: the top three bits of its four indices, a 3-bit scale, and the sign of the eighth
#pragma once

#include "cpu/simd/grid.h"

namespace ktray::KTRAY_ISA {

struct IQ1_S {
  using Block = QuantBlock<QuantShape{.size = 256, .group = 32, .max_code = 18, .zero = 9}>;
  static constexpr int kId = 19;
  static constexpr int kBytes = 50;
  static constexpr Codebook& kCodebook = codebook_of<kId>;

  static KTRAY_INLINE void decode(const Tile& tile, auto& block) {
    block.step = tile.read_half(0) * 0.125f;
    Words lows[8], tops[4], points[32];
    tile.read(2, lows);
    tile.read(34, tops);
    KTRAY_UNROLL for (int point = 0; point < 32; ++point) {
      points[point] = grid_index(lows[point / 4], point % 4, tops[point / 8], (point & 4) * 4 + point % 4 * 3, 3);
    }
    look_up<2048>(kCodebook, points);

    KTRAY_UNROLL for (int quad = 0; quad < 2; ++quad) {
      const Words first = tops[2 * quad], second = tops[2 * quad + 1];
      const Words low = (first >> 12 & 7) | (first >> 20 & 0x700);
      block.scales[quad] = odd_scales(low | (second << 4 & 0x70000) | (second >> 4 & 0x7000000));
    }
    KTRAY_UNROLL for (int run = 0; run < 8; ++run) {
      const Words eighths = repeat_byte(~tops[run / 2] >> 6 & bytes_of(2), run % 2 * 2 + 1);
      Words codes[8];
      KTRAY_UNROLL for (int quad = 0; quad < 8; ++quad) {
        codes[quad] = in_eighths(points[4 * run + quad / 2], quad % 2) | eighths;
      }
      block.put(run, codes);
    }
  }

  // The codes of one half of a point if the eighth is subtracted. If it is added, they are 2 more.
  static KTRAY_INLINE Words in_eighths(Words point, int half) {
    return shift(point, 4 * half, 3) & bytes_of(0x18);
  }
};

}  // namespace ktray::KTRAY_ISA
