// IQ1_S: 256 weights in eight groups. A weight is -1, 0 or 1, plus or minus an eighth.
//
//   bytes 0-1    float16 step
//   bytes 2-33   the low eight bits of each index
//   bytes 34-49  16 bits a group: the top three bits of its four indices, a 3-bit scale, and the sign of the eighth
#pragma once

#include "cpu/simd/grid.h"

namespace ktray::KTRAY_ISA {

struct IQ1_S {
  using Block = QuantBlock<QuantShape{
      .size = 256, .group = 32, .max_code = 2, .has_mins = true, .is_signed = false, .folds_to_byte = true}>;
  static constexpr int kId = 19;
  static constexpr int kBytes = 50;
  static constexpr Codebook& kCodebook = codebook_of<kId>;

  // Codes are 0, 1 or 2, so a group's minimum is seven or nine eighths of its scale.
  static KTRAY_INLINE void decode(const Tile& tile, auto& block) {
    block.step = tile.read_half(0);
    block.min_step = block.step * 0.125f;
    Words lows[8], tops[4];
    tile.read(2, lows);
    tile.read(34, tops);
    KTRAY_UNROLL for (int quad = 0; quad < 2; ++quad) {
      const Words first = tops[2 * quad], second = tops[2 * quad + 1];
      const Words low = (first >> 12 & 0xf) | (first >> 20 & 0xf00);
      const Words nibbles = low | (second << 4 & 0xf0000) | (second >> 4 & 0xf000000);
      const Words scales = odd_scales(nibbles & bytes_of(7)), negative = nibbles & bytes_of(8);
      block.scales[quad] = scales;
      block.mins[quad] = scales * 7 + (scales << 1 & ((negative << 2) - (negative >> 3)));
    }

    // Gathers overlap with the arithmetic on earlier runs. Other lookups are faster if all indices are stored first.
    constexpr int kRuns = kHasFastGather ? 1 : 8;
    KTRAY_UNROLL for (int first = 0; first < 8; first += kRuns) {
      Words points[4 * kRuns], codes[8];
      KTRAY_UNROLL for (int point = 0; point < 4 * kRuns; ++point) {
        const int run = first + point / 4;
        points[point] = grid_index(lows[run], point % 4, tops[run / 2], run % 2 * 16 + point % 4 * 3, 3);
      }
      look_up<2048>(kCodebook, points);
      KTRAY_UNROLL for (int run = 0; run < kRuns; ++run) {
        KTRAY_UNROLL for (int quad = 0; quad < 8; ++quad) {
          codes[quad] = points[4 * run + quad / 2] >> quad % 2 * 4 & bytes_of(3);
        }
        block.put(first + run, codes);
      }
    }
  }
};

}  // namespace ktray::KTRAY_ISA
