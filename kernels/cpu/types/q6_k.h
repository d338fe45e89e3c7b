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

  static KTRAY_INLINE void decode(const Tile& tile, auto& block) {
    tile.read(192, block.scales);
    block.step = tile.read_half(208);

    KTRAY_UNROLL for (int half = 0; half < 2; ++half) {
      Words tops[8], nibbles[8], codes[8];
      tile.read(128 + 32 * half, tops);
      KTRAY_UNROLL for (int low_run = 0; low_run < 2; ++low_run) {
        tile.read(64 * half + 32 * low_run, nibbles);
        KTRAY_UNROLL for (int run = low_run; run < 4; run += 2) {
          KTRAY_UNROLL for (int quad = 0; quad < 8; ++quad) {
            const Words top = run < 2 ? tops[quad] << (4 - 2 * run) : tops[quad] >> (2 * run - 4);
            codes[quad] = (nibbles[quad] >> run / 2 * 4 & bytes_of(0x0f)) | (top & bytes_of(0x30));
          }
          block.put(4 * half + run, codes);
        }
      }
    }
  }
};

}  // namespace ktray::KTRAY_ISA
