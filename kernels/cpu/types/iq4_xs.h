// IQ4_XS: 256 weights in eight groups.
//
//   bytes 0-1    float16 step
//   bytes 2-3    the top two bits of each scale + 32
//   bytes 4-7    its low four bits
//   bytes 8-135  16 bytes of codes for each group, as in IQ4_NL
#pragma once

#include "cpu/simd/quant_block.h"

namespace ktray::KTRAY_ISA {

struct IQ4_XS {
  using Block = QuantBlock<QuantShape{.size = 256, .group = 32, .max_code = 255, .zero = 128}>;
  static constexpr int kId = 23;
  static constexpr int kBytes = 136;
  static constexpr Codebook& kCodebook = codebook_of<kId>;

  static KTRAY_INLINE void decode(const Tile& tile, auto& block) {
    Words head[4];
    tile.peek(0, head);
    block.step = low_halves(head[0]);
    KTRAY_UNROLL for (int quad = 0; quad < 2; ++quad) {
      const Words low = spread(head[1], 16 * quad, 4, 4), top = spread(head[0], 16 + 8 * quad, 2, 2);
      block.scales[quad] = add_to_bytes(low | top << 4, -32);
    }

    const Levels levels(kCodebook.levels, Block::kZero);
    KTRAY_UNROLL for (int pair = 0; pair < 4; ++pair) {
      Words nibbles[8], codes[8];
      tile.read(8 + 32 * pair, nibbles);
      KTRAY_UNROLL for (int second = 0; second < 2; ++second) {
        split_nibbles(nibbles + 4 * second, codes);
        levels.translate(codes);
        block.put(2 * pair + second, codes);
      }
    }
  }
};

}  // namespace ktray::KTRAY_ISA
