// FP8: 128 E4M3 floats, then the float32 that multiplies them.
#pragma once

#include "cpu/simd/float_block.h"

namespace ktray::KTRAY_ISA {

struct FP8 {
  using Block = FloatBlock<128, true>;
  static constexpr int kId = 1000;
  static constexpr int kBytes = 132;

  static KTRAY_INLINE void decode(const Tile& tile, auto& block) {
    Words tail[4];
    tile.peek(116, tail);
    block.scale = Floats(tail[3]) * 256;
    KTRAY_UNROLL for (int first = 0; first < 128; first += 32) {
      Words quads[8];
      tile.read(first, quads);
      KTRAY_UNROLL for (int quad = 0; quad < 8; ++quad) {
        Floats even[2], odd[2];
        both_halves(as_halves(Shorts(quads[quad] << 8)), even);
        both_halves(as_halves(Shorts(quads[quad])), odd);
        KTRAY_UNROLL for (int byte = 0; byte < 4; ++byte) {
          block.put(first + 4 * quad + byte, (byte % 2 ? odd : even)[byte / 2]);
        }
      }
    }
  }

 private:
  // The high byte of each short as a float16 that is 256 times too small, subnormals included.
  static KTRAY_INLINE Words as_halves(Shorts codes) {
    const Words halves = Words(codes >> 1) & 0xbf80bf80;
    // Only NaN, which is all ones, carries into the top bit of the exponent.
    return halves | ((halves + 0x00800080) & 0x40004000);
  }
};

}  // namespace ktray::KTRAY_ISA
