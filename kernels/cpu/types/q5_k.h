// Q5_K: 256 weights in eight groups.
//
//   bytes 0-15    steps, scales and minimums, as in Q4_K
//   bytes 16-47   the codes' top bits: group g in bit g
//   bytes 48-175  their low four bits, as in Q4_K
#pragma once

#include "cpu/types/q4_k.h"

namespace ktray::KTRAY_ISA {

struct Q5_K {
  using Block = QuantBlock<QuantShape{.size = 256, .group = 32, .max_code = 31, .has_mins = true, .is_signed = false}>;
  static constexpr int kId = 13;
  static constexpr int kBytes = 176;

  static KTRAY_INLINE void decode(const Tile& tile, auto& block) {
    Q4_K::decode_head(tile, block);
    Words tops[8];
    tile.read(16, tops);
    KTRAY_UNROLL for (int pair = 0; pair < 4; ++pair) {
      Words nibbles[8], codes[8];
      tile.read(48 + 32 * pair, nibbles);
      KTRAY_UNROLL for (int group = 2 * pair; group < 2 * pair + 2; ++group) {
        KTRAY_UNROLL for (int quad = 0; quad < 8; ++quad) {
          const Words low = nibbles[quad] >> group % 2 * 4 & bytes_of(0x0f);
          codes[quad] = low | (shift(tops[quad], group, 4) & bytes_of(0x10));
        }
        block.put(group, codes);
      }
    }
  }
};

}  // namespace ktray::KTRAY_ISA
