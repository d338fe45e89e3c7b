// Q2_K: 256 weights in sixteen groups, stored as two halves of four runs of 32.
//
//   bytes 0-15   scales (low nibble) and minimums (high nibble)
//   bytes 16-79  2-bit codes, 32 bytes a half: run r in bits 2r and 2r + 1
//   bytes 80-83  float16 step and min_step
#pragma once

#include "cpu/simd/quant_block.h"

namespace ktray::KTRAY_ISA {

struct Q2_K {
  using Block = QuantBlock<QuantShape{
      .size = 256, .group = 16, .max_code = 12, .has_mins = true, .is_signed = false, .folds_to_byte = true}>;
  static constexpr int kId = 10;
  static constexpr int kBytes = 84;

  // To save shifts, the codes of odd runs stay four times too large, and the scales of even runs are made so.
  static KTRAY_INLINE void decode(const Tile& tile, auto& block) {
    Words head[4], tail[4];
    tile.read(0, head);
    KTRAY_UNROLL for (int quad = 0; quad < 4; ++quad) {
      block.scales[quad] = (head[quad] << 2 & 0x00003c3c) | (head[quad] & 0x0f0f0000);
      block.mins[quad] = head[quad] >> 4 & bytes_of(0x0f);
    }
    tile.peek(68, tail);
    block.step = low_halves(tail[3]) * 0.25f;
    block.min_step = low_halves(tail[3] >> 16);

    KTRAY_UNROLL for (int half = 0; half < 2; ++half) {
      Words packed[8], codes[8];
      tile.read(16 + 32 * half, packed);
      KTRAY_UNROLL for (int run = 0; run < 4; ++run) {
        const uint32_t mask = bytes_of(run % 2 ? 12 : 3);
        KTRAY_UNROLL for (int quad = 0; quad < 8; ++quad) codes[quad] = packed[quad] >> run / 2 * 4 & mask;
        block.put(4 * half + run, codes);
      }
    }
  }
};

}  // namespace ktray::KTRAY_ISA
