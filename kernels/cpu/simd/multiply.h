// The matrix product, for any weight type and any number of tokens.
//
// A few blocks of a few rows are decoded into the L1 cache and multiplied with every token. Each sum grows block
// by block, by the same operations however many tokens there are, which is what makes it batch-invariant.
#pragma once

#include "cpu/simd/tile.h"

namespace ktray::KTRAY_ISA {

template <class Type>
class Product {
  using Block = typename Type::Block;
  using Input = typename Block::Input;
  using Decoded = Block[Block::kBlocksAtOnce][Block::kTiles];
  static constexpr int kRows = Block::kTiles * kLanes;

 public:
  static constexpr TypeKernels kernels() {
    Codebook* codebook = nullptr;
    if constexpr (requires { Type::kCodebook; }) codebook = &Type::kCodebook;
    return {Type::kId, Block::kSize, Type::kBytes, Block::kEncoding, kRows, codebook, multiply, dequantise};
  }

 private:
  static void multiply(const Panel& weights, const uint8_t* const* x, int tokens, float (*sums)[kPanelRows],
                       const Panel& next) {
    if (tokens == 1 && weights.rows % kLanes == 0) return stream(weights, x[0], sums[0], next);
    Prefetcher ahead(next);
    std::memset(sums, 0, tokens * sizeof *sums);
    const int blocks = weights.row_bytes / Type::kBytes;
    for (int row = 0; row < weights.rows; row += kRows) {
      for (int first = 0; first < blocks; first += Block::kBlocksAtOnce) {
        const int count = min(Block::kBlocksAtOnce, blocks - first);
        const uint8_t* data = weights.data + row * weights.stride + first * Type::kBytes;
        Decoded decoded;
        if (row + kRows <= weights.rows) {
          decode(data, weights.stride, count, decoded, ahead);
        } else {
          decode_last_rows(data, weights.stride, weights.rows - row, count, decoded, ahead);
        }
        accumulate<Block::kTokens>(decoded, first, count, x, tokens, sums[0] + row, ahead);
      }
    }
  }

  static KTRAY_INLINE void decode_block(const Tile& tile, auto& block) {
    Type::decode(tile, block);
    tile.fetch_rest(Type::kBytes);
  }

  // One token gains nothing from storing what is decoded.
  [[gnu::noinline, gnu::flatten]] static void stream(const Panel& weights, const uint8_t* x, float* sums,
                                                     const Panel& next) {
    Prefetcher ahead(next);
    for (int row = 0; row < weights.rows; row += kLanes) {
      const uint8_t* data = weights.data + row * weights.stride;
      const Input* input = reinterpret_cast<const Input*>(x);
      Floats sum = {};
      KTRAY_ROLLED for (const uint8_t* end = data + weights.row_bytes; data < end; data += Type::kBytes, ++input) {
        typename Block::Streamed block{*input};
        decode_block(Tile(data, weights.stride, ahead, 1), block);
        sum = block.added_to(sum);
      }
      store(sums + row, sum);
    }
  }

  [[gnu::noipa, gnu::flatten]] static void decode(const uint8_t* __restrict data, ptrdiff_t stride, int count,
                                       Block (*__restrict decoded)[Block::kTiles], Prefetcher& __restrict ahead) {
    for (int tile = 0; tile < Block::kTiles; ++tile) {
      KTRAY_ROLLED for (int block = 0; block < count; ++block) {
        const uint8_t* start = data + tile * kLanes * stride + block * Type::kBytes;
        decode_block(Tile(start, stride, ahead, 2), decoded[block][tile]);
        decoded[block][tile].finish();
      }
    }
  }

  // Pads with zeros, since the weight may end where its mapping does.
  [[gnu::noinline]] static void decode_last_rows(const uint8_t* data, ptrdiff_t stride, int rows, int count,
                                                 Decoded& decoded, Prefetcher& ahead) {
    uint8_t padded[kRows][Block::kBlocksAtOnce * Type::kBytes] = {};
    for (int row = 0; row < rows; ++row) std::memcpy(padded[row], data + row * stride, count * Type::kBytes);
    decode(padded[0], sizeof padded[0], count, decoded, ahead);
  }

  // Takes `Tokens` tokens at a time, and what is left in smaller numbers.
  template <int Tokens>
  static KTRAY_INLINE void accumulate(const Decoded& decoded, int first, int count, const uint8_t* const* x,
                                      int tokens, float* sums, Prefetcher& ahead) {
    for (; tokens >= Tokens; tokens -= Tokens, x += Tokens, sums += Tokens * kPanelRows) {
      accumulate_exactly<Tokens>(decoded, first, count, x, sums, ahead);
    }
    if constexpr (Tokens > 1) accumulate<(Tokens > 4 ? 4 : Tokens / 2)>(decoded, first, count, x, tokens, sums, ahead);
  }

  template <int Tokens>
  [[gnu::noinline, gnu::flatten]] static void accumulate_exactly(const Decoded& decoded, int first, int count,
                                                   const uint8_t* const* x, float* sums,
                                                   Prefetcher& __restrict ahead) {
    // Decoding fetched half as many bytes as it read; this is the other half. A few tokens spread it over their
    // inner loop. Full groups have no registers to spare for that, and take a part each.
    constexpr int kFetchBytes = kRows * Type::kBytes / 2;
    KTRAY_ROLLED for (int block = 0; block < count; ++block) {
      const Input* inputs[Tokens];
      KTRAY_UNROLL for (int token = 0; token < Tokens; ++token) {
        inputs[token] = reinterpret_cast<const Input*>(x[token]) + first + block;
      }
      if (Tokens == Block::kTokens) ahead.advance(kFetchBytes / 4);
      Block::accumulate(decoded[block], inputs, sums, ahead, kFetchBytes);
    }
  }

  static void dequantise(const uint8_t* row, int columns, float* out) {
    Prefetcher nothing({});
    for (int first = 0; first < columns; first += Block::kSize, row += Type::kBytes) {
      Decoded decoded;
      decode(row, 0, 1, decoded, nothing);
      for (int column = 0; column < Block::kSize; ++column) out[first + column] = decoded[0][0].first_row(column);
    }
  }
};

// Compiles the products of `Types`, and returns those of the type with this id, or null.
template <class... Types>
const TypeKernels* find_among(int id) {
  static constexpr TypeKernels kTypes[] = {Product<Types>::kernels()...};
  for (const TypeKernels& type : kTypes) {
    if (type.id == id) return &type;
  }
  return nullptr;
}

}  // namespace ktray::KTRAY_ISA
