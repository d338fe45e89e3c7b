// Q3_K: 256 weights in sixteen groups, stored as two halves of four runs of 32.
//
//   bytes 0-31     the codes' top bits: run r of the block in bit r
//   bytes 32-95    their low two bits, as in Q2_K
//   bytes 96-103   the low four bits of scale + 32: groups 0-7 in the low nibbles, 8-15 in the high
//   bytes 104-107  its top two bits: groups 4q to 4q + 3 in bits 2q and 2q + 1
//   bytes 108-109  float16 step
#pragma once

#include "cpu/simd/quant_block.h"

namespace ktray::KTRAY_ISA {

struct Q3_K {
  using Block = QuantBlock<QuantShape{.size = 256, .group = 16, .max_code = 7, .zero = 4, .folds_to_byte = true}>;
  static constexpr int kId = 11;
  static constexpr int kBytes = 110;

  // The step and the scales are negated, so that the largest product of a scale and a code is -128 and not 128.
  static KTRAY_INLINE void decode(const Tile& tile, auto& block) {
    Words tail[4], scales[3];
    tile.read(94, tail);
    block.step = -low_halves(tail[3] >> 16);
    KTRAY_UNROLL for (int word = 0; word < 3; ++word) scales[word] = tail[word] >> 16 | tail[word + 1] << 16;
    KTRAY_UNROLL for (int quad = 0; quad < 4; ++quad) {
      const Words low = scales[quad % 2] >> quad / 2 * 4 & bytes_of(0x0f);
      block.scales[quad] = Words(32 - Bytes(low | (shift(scales[2], 2 * quad, 4) & bytes_of(0x30))));
    }

    Words tops[8];
    tile.read(0, tops);
    KTRAY_UNROLL for (int half = 0; half < 2; ++half) {
      Words packed[8], codes[8];
      tile.read(32 + 32 * half, packed);
      KTRAY_UNROLL for (int run = 0; run < 4; ++run) {
        KTRAY_UNROLL for (int quad = 0; quad < 8; ++quad) {
          codes[quad] = (packed[quad] >> 2 * run & bytes_of(3)) | (shift(tops[quad], 4 * half + run, 2) & bytes_of(4));
        }
        block.put(4 * half + run, codes);
      }
    }
  }
};

}  // namespace ktray::KTRAY_ISA
