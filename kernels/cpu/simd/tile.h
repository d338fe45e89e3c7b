// What a block decoder reads from: the same block of kLanes rows, one row in each lane.
//
// With rows in lanes, a decoder reads like scalar code for one block and serves every instruction set, and a
// product needs no sums across lanes.
#pragma once

#include "cpu/simd/prefetcher.h"

namespace ktray::KTRAY_ISA {

class Tile {
 public:
  // For each `fetch_ratio` bytes that it reads, the tile has one byte fetched ahead.
  Tile(const uint8_t* block, ptrdiff_t stride, Prefetcher& ahead, int fetch_ratio)
      : block_(block), stride_(stride), ahead_(ahead), fetch_ratio_(fetch_ratio) {}

  // words[i] = the four bytes at offset + 4 i of each row.
  template <int Count>
  KTRAY_INLINE void read(int offset, Words (&words)[Count]) const {
    ahead_.advance(sizeof words / fetch_ratio_);
    bytes_read_ += 4 * Count;
    gather(offset, words);
  }

  // The same without fetching, for a few small fields. All 16 bytes must lie in the block.
  KTRAY_INLINE void peek(int offset, Words (&words)[4]) const { gather(offset, words); }

  // The float16 at `offset`, which must be among the first or the last two bytes of the block.
  KTRAY_INLINE Floats read_half(int offset) const {
    Words words[4];
    peek(offset ? offset - 14 : 0, words);
    return low_halves(offset ? words[3] >> 16 : words[0]);
  }

  // Makes up for the bytes of the block that were only peeked at. Even a few would leave lines to wait for.
  KTRAY_INLINE void fetch_rest(int block_bytes) const {
    const int rest = block_bytes - bytes_read_;
    if (rest > 0) ahead_.advance(kLanes * rest / fetch_ratio_);
  }

 private:
  template <int Count>
  KTRAY_INLINE void gather(int offset, Words (&words)[Count]) const {
    static_assert(Count % 4 == 0, "rows are read 16 bytes at a time");
    const uint8_t* row = block_;
#if defined(__AVX512F__)
    // Half as many loads, for one more round of shuffles.
    if constexpr (Count % 8 == 0) {
      KTRAY_UNROLL for (int index = 0; index < 4; ++index, row += stride_) {
        row = opaque(row);  // or the compiler keeps the address of every row, most of them on the stack
        KTRAY_UNROLL for (int word = 0; word < Count; word += 4) {
          words[word + index] = load_wide_pieces(row + offset + word / 8 * 32 + word % 8 * 2 * stride_, 4 * stride_);
        }
      }
      KTRAY_UNROLL for (int word = 0; word < Count; word += 4) transpose(words + word);
      constexpr Ints kEvenPieces = kLaneNumbers + (kLaneNumbers & ~3);
      KTRAY_UNROLL for (int index = 0; index < Count / 2; ++index) {
        Words &low = words[index + (index & ~3)], &high = (&low)[4];
        const Words even = __builtin_shuffle(low, high, kEvenPieces);
        high = __builtin_shuffle(low, high, kEvenPieces + 4);
        low = even;
      }
      return;
    }
#endif
    KTRAY_UNROLL for (int index = 0; index < 4; ++index, row += stride_) {
      row = opaque(row);
      KTRAY_UNROLL for (int word = 0; word < Count; word += 4) {
        words[word + index] = load_pieces(row + offset + 4 * word, 4 * stride_);
      }
    }
    KTRAY_UNROLL for (int word = 0; word < Count; word += 4) transpose(words + word);
  }

  // Transposes the 4 x 4 words in each 16-byte piece of four vectors.
  static KTRAY_INLINE void transpose(Words* words) {
    const Words low01 = interleave(words[0], words[1], 0), high01 = interleave(words[0], words[1], 1);
    const Words low23 = interleave(words[2], words[3], 0), high23 = interleave(words[2], words[3], 1);
    words[0] = interleave(Longs(low01), Longs(low23), 0);
    words[1] = interleave(Longs(low01), Longs(low23), 1);
    words[2] = interleave(Longs(high01), Longs(high23), 0);
    words[3] = interleave(Longs(high01), Longs(high23), 1);
  }

  // Alternates the elements of the low or high half of each piece of `a` and `b`.
  static KTRAY_INLINE Words interleave(Words a, Words b, int high) {
    constexpr Ints kOrder = (kLaneNumbers & ~3) + (kLaneNumbers >> 1 & 1) + (kLaneNumbers & 1) * kLanes;
    return __builtin_shuffle(a, b, kOrder + 2 * high);
  }

  static KTRAY_INLINE Words interleave(Longs a, Longs b, int high) {
    constexpr Longs kNumbers = numbered<Longs>(std::make_integer_sequence<int, kLanes / 2>());
    return Words(__builtin_shuffle(a, b, (kNumbers & ~1) + (kNumbers & 1) * (kLanes / 2) + high));
  }

  const uint8_t* block_;
  ptrdiff_t stride_;
  Prefetcher& ahead_;
  int fetch_ratio_;
  mutable int bytes_read_ = 0;  // of each row; a constant once a decoder is unrolled
};

}  // namespace ktray::KTRAY_ISA
