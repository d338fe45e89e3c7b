// What a block decoder reads from: the same block of kLanes rows, one row in each lane.
//
// With rows in lanes, a decoder reads like scalar code for one block and serves every instruction set, and a
// product needs no sums across lanes.
#pragma once

#include "cpu/simd/prefetcher.h"

namespace ktray::KTRAY_ISA {

class Tile {
 public:
  Tile(const uint8_t* block, ptrdiff_t stride, Prefetcher& ahead) : block_(block), stride_(stride), ahead_(ahead) {}

  // words[i] = the four bytes at offset + 4 i of each row.
  template <int Count>
  KTRAY_INLINE void read(int offset, Words (&words)[Count]) const {
    static_assert(Count % 4 == 0, "rows are read 16 bytes at a time");
    ahead_.advance(sizeof words / 2);
    const uint8_t* row = block_ + offset;
    KTRAY_UNROLL for (int index = 0; index < 4; ++index, row += stride_) {
      KTRAY_UNROLL for (int word = 0; word < Count; word += 4) {
        words[word + index] = load_pieces(row + 4 * word, 4 * stride_);
      }
    }
    KTRAY_UNROLL for (int word = 0; word < Count; word += 4) transpose(words + word);
  }

 private:
  // Transposes the 4 x 4 words in each 16-byte piece of four vectors.
  static KTRAY_INLINE void transpose(Words* words) {
    const Ints piece = lane_numbers() & ~3, place = lane_numbers() & 3;
    const Ints singles = piece + (place >> 1) + (place & 1) * kLanes;
    const Ints pairs = piece + (place & 1) + (place >> 1) * kLanes;
    const Words low01 = __builtin_shuffle(words[0], words[1], singles);
    const Words high01 = __builtin_shuffle(words[0], words[1], singles + 2);
    const Words low23 = __builtin_shuffle(words[2], words[3], singles);
    const Words high23 = __builtin_shuffle(words[2], words[3], singles + 2);
    words[0] = __builtin_shuffle(low01, low23, pairs);
    words[1] = __builtin_shuffle(low01, low23, pairs + 2);
    words[2] = __builtin_shuffle(high01, high23, pairs);
    words[3] = __builtin_shuffle(high01, high23, pairs + 2);
  }

  const uint8_t* block_;
  ptrdiff_t stride_;
  Prefetcher& ahead_;
};

// The same byte four times, for masking quads.
constexpr uint32_t bytes_of(uint8_t byte) { return byte * 0x01010101u; }

}  // namespace ktray::KTRAY_ISA
