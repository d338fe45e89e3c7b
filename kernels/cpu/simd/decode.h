// Decodes a few blocks of a few rows into the L1 cache.
#pragma once

#include "cpu/simd/tile.h"

namespace ktray::KTRAY_ISA {

template <class Type>
KTRAY_INLINE void decode_block(const Tile& tile, auto& block) {
  Type::decode(tile, block);
  tile.fetch_rest(Type::kBytes);
}

template <class Type, class Block>
class Decoder {
 public:
  using Decoded = Block[Block::kBlocksAtOnce][Block::kTiles];
  static constexpr int kRows = Block::kTiles * kLanes;

  // `count` blocks from `first` on, of up to kRows rows from `row` on. Meanwhile fetches one byte for every
  // Block::kFetchRatio that it reads.
  static KTRAY_INLINE void decode(const Panel& weights, int row, int first, int count, Decoded& decoded,
                                  Prefetcher& ahead) {
    const uint8_t* data = weights.data + row * weights.stride + first * Type::kBytes;
    if (row + kRows <= weights.rows) {
      decode_rows(data, weights.stride, count, decoded, ahead);
    } else {
      decode_last_rows(data, weights.stride, weights.rows - row, count, decoded, ahead);
    }
  }

  [[gnu::noipa, gnu::flatten]] static void decode_rows(const uint8_t* __restrict data, ptrdiff_t stride, int count,
                                                       Block (*__restrict decoded)[Block::kTiles],
                                                       Prefetcher& __restrict ahead) {
    for (int tile = 0; tile < Block::kTiles; ++tile) {
      KTRAY_ROLLED for (int block = 0; block < count; ++block) {
        const uint8_t* start = data + tile * kLanes * stride + block * Type::kBytes;
        decode_block<Type>(Tile(start, stride, ahead, Block::kFetchRatio), decoded[block][tile]);
        decoded[block][tile].finish();
      }
    }
  }

 private:
  // Pads with zeros, since the weight may end where its mapping does.
  [[gnu::noinline]] static void decode_last_rows(const uint8_t* data, ptrdiff_t stride, int rows, int count,
                                                 Decoded& decoded, Prefetcher& ahead) {
    uint8_t padded[kRows][Block::kBlocksAtOnce * Type::kBytes] = {};
    for (int row = 0; row < rows; ++row) std::memcpy(padded[row], data + row * stride, count * Type::kBytes);
    decode_rows(padded[0], sizeof padded[0], count, decoded, ahead);
  }
};

}  // namespace ktray::KTRAY_ISA
