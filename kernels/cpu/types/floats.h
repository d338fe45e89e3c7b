// The float types, taken 32 weights at a time.
#pragma once

#include "cpu/simd/float_block.h"

namespace ktray::KTRAY_ISA {

struct F32 {
  using Block = FloatBlock<32>;
  static constexpr int kId = 0;
  static constexpr int kBytes = 128;

  static KTRAY_INLINE void decode(const Tile& tile, auto& block) {
    KTRAY_UNROLL for (int first = 0; first < 32; first += 8) {
      Words words[8];
      tile.read(4 * first, words);
      KTRAY_UNROLL for (int index = 0; index < 8; ++index) block.put(first + index, Floats(words[index]));
    }
  }
};

struct F16 {
  using Block = FloatBlock<32>;
  static constexpr int kId = 1;
  static constexpr int kBytes = 64;

  static KTRAY_INLINE void decode(const Tile& tile, auto& block) {
    Words pairs[16];
    tile.read(0, pairs);
    KTRAY_UNROLL for (int pair = 0; pair < 16; ++pair) {
      Floats weights[2];
      both_halves(pairs[pair], weights);
      block.put(2 * pair, weights[0]);
      block.put(2 * pair + 1, weights[1]);
    }
  }
};

struct BF16 {
  using Block = FloatBlock<32>;
  static constexpr int kId = 30;
  static constexpr int kBytes = 64;

  static KTRAY_INLINE void decode(const Tile& tile, auto& block) {
    Words pairs[16];
    tile.read(0, pairs);
    KTRAY_UNROLL for (int pair = 0; pair < 16; ++pair) {
      block.put(2 * pair, Floats(pairs[pair] << 16));
      block.put(2 * pair + 1, Floats(pairs[pair] & 0xffff0000));
    }
  }
};

}  // namespace ktray::KTRAY_ISA
