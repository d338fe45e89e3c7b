// Q4_K: 256 weights in eight groups.
//
//   bytes 0-3     float16 step and min_step
//   bytes 4-11    the 6-bit scales, then minimums, of groups 0-3; above them the top two bits for groups 4-7
//   bytes 12-15   the low four bits of the scales (low nibble) and minimums (high nibble) of groups 4-7
//   bytes 16-143  4-bit codes; each 32 bytes hold one group in their low nibbles and the next in their high
#pragma once

#include "cpu/simd/quant_block.h"

namespace ktray::KTRAY_ISA {

struct Q4_K {
  using Block = QuantBlock<QuantShape{.size = 256, .group = 32, .max_code = 15, .has_mins = true, .is_signed = false}>;
  static constexpr int kId = 12;
  static constexpr int kBytes = 144;

  static KTRAY_INLINE void decode_head(const Tile& tile, auto& block) {
    Words head[4];
    tile.read(0, head);
    block.step = low_halves(head[0]);
    block.min_step = low_halves(head[0] >> 16);
    block.scales[0] = head[1] & bytes_of(0x3f);
    block.mins[0] = head[2] & bytes_of(0x3f);
    block.scales[1] = (head[3] & bytes_of(0x0f)) | (head[1] >> 2 & bytes_of(0x30));
    block.mins[1] = (head[3] >> 4 & bytes_of(0x0f)) | (head[2] >> 2 & bytes_of(0x30));
  }

  static KTRAY_INLINE void decode(const Tile& tile, auto& block) {
    decode_head(tile, block);
    KTRAY_UNROLL for (int pair = 0; pair < 4; ++pair) {
      Words nibbles[8], codes[8];
      tile.read(16 + 32 * pair, nibbles);
      KTRAY_UNROLL for (int high = 0; high < 2; ++high) {
        KTRAY_UNROLL for (int quad = 0; quad < 8; ++quad) codes[quad] = nibbles[quad] >> 4 * high & bytes_of(0x0f);
        block.put(2 * pair + high, codes);
      }
    }
  }
};

}  // namespace ktray::KTRAY_ISA
