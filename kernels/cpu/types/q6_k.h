// Q6_K: 256 weights in sixteen groups, stored as two halves of four runs of 32.
//
//   bytes 0-127    the codes' low four bits, 64 bytes a half: runs 0 and 1 in the low nibbles, 2 and 3 in the high
//   bytes 128-191  their top two bits, 32 bytes a half: run r in bits 2r and 2r + 1
//   bytes 192-207  signed scales
//   bytes 208-209  float16 step
#pragma once

#include "cpu/simd/quant_block.h"

namespace ktray::KTRAY_ISA {

struct Q6_K {
  using Block = QuantBlock<QuantShape{.size = 256, .group = 16, .max_code = 63, .zero = 32}>;
  static constexpr int kId = 14;
  static constexpr int kBytes = 210;

  static KTRAY_INLINE void decode(const Tile& tile, Block& block) {
    KTRAY_ROLLED for (int half = 0; half < 2; ++half) {
      Words tops[8];
      tile.read(128 + 32 * half, tops);
      KTRAY_UNROLL for (int run = 0; run < 2; ++run) {
        Words nibbles[8];
        tile.read(64 * half + 32 * run, nibbles);
        Words* codes = block.codes + 32 * half + 8 * run;
        KTRAY_UNROLL for (int quad = 0; quad < 8; ++quad) {
          codes[quad] = (nibbles[quad] & bytes_of(0x0f)) | (tops[quad] << (4 - 2 * run) & bytes_of(0x30));
          codes[16 + quad] = (nibbles[quad] >> 4 & bytes_of(0x0f)) | (tops[quad] >> 2 * run & bytes_of(0x30));
        }
      }
    }

    Words tail[4];
    tile.read(192, block.scales);
    tile.read(kBytes - 16, tail);
    block.step = low_halves(tail[3] >> 16);
  }
};

}  // namespace ktray::KTRAY_ISA
