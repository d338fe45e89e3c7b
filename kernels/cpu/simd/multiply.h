// The matrix product, for any weight type and any number of tokens.
//
// A few blocks of a few rows are decoded into the L1 cache and multiplied with every token. Each sum grows block
// by block, by the same operations however many tokens there are, which is what makes it batch-invariant.
#pragma once

#include "cpu/simd/decode.h"

#if defined(__AMX_INT8__)
#include "cpu/simd/amx_multiply.h"
#endif

namespace ktray::KTRAY_ISA {

template <class Type>
class Product {
  using Block = typename Type::Block;
  using Input = typename Block::Input;
  using Decoded = typename Decoder<Type, Block>::Decoded;
  static constexpr int kRows = Decoder<Type, Block>::kRows;

 public:
  static constexpr TypeKernels kernels() {
    Codebook* codebook = nullptr;
    if constexpr (requires { Type::kCodebook; }) codebook = &Type::kCodebook;
    return {Type::kId, Block::kSize, Type::kBytes, Block::kEncoding, kRows, codebook, multiply, dequantise};
  }

 private:
  static void multiply(const Panel& weights, const Rows& x, float (*sums)[kPanelRows], const Panel& next) {
    if (x.count == 1 && weights.rows % kLanes == 0) return stream(weights, x.data, sums[0], next);
#if defined(__AMX_INT8__)
    if constexpr (Block::kEncoding != kFloat32) {
      if (x.count >= AmxProduct<Type>::kFewestTokens) return AmxProduct<Type>::multiply(weights, x, sums, next);
    }
#endif
    Prefetcher ahead(next);
    std::memset(sums, 0, x.count * sizeof *sums);
    const int blocks = weights.row_bytes / Type::kBytes;
    for (int row = 0; row < weights.rows; row += kRows) {
      for (int first = 0; first < blocks; first += Block::kBlocksAtOnce) {
        const int count = min(Block::kBlocksAtOnce, blocks - first);
        Decoded decoded;
        Decoder<Type, Block>::decode(weights, row, first, count, decoded, ahead);
        accumulate<Block::kTokens>(decoded, count, {x.data + first * sizeof(Input), x.stride, x.count}, sums[0] + row,
                                   ahead);
      }
    }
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
        decode_block<Type>(Tile(data, weights.stride, ahead, 1), block);
        sum = block.added_to(sum);
      }
      store(sums + row, sum);
    }
  }

  // Takes `Tokens` tokens at a time, and what is left in smaller numbers.
  template <int Tokens>
  static KTRAY_INLINE void accumulate(const Decoded& decoded, int count, Rows x, float* sums, Prefetcher& ahead) {
    for (; x.count >= Tokens; x.count -= Tokens, x.data = x.row(Tokens), sums += Tokens * kPanelRows) {
      accumulate_exactly<Tokens>(decoded, count, x.data, x.stride, sums, ahead);
    }
    if constexpr (Tokens > 1) accumulate<(Tokens > 4 ? 4 : Tokens / 2)>(decoded, count, x, sums, ahead);
  }

  template <int Tokens>
  [[gnu::noinline, gnu::flatten]] static void accumulate_exactly(const Decoded& decoded, int count, const uint8_t* x,
                                                                 ptrdiff_t stride, float* sums,
                                                                 Prefetcher& __restrict ahead) {
    // Decoding fetched half as many bytes as it read; this is the other half. A few tokens spread it over their
    // inner loop. Full groups have no registers to spare for that, and take a part each.
    constexpr int kFetchBytes = kRows * Type::kBytes / 2;
    KTRAY_ROLLED for (int block = 0; block < count; ++block) {
      const Input* inputs[Tokens];
      KTRAY_UNROLL for (int token = 0; token < Tokens; ++token) {
        inputs[token] = reinterpret_cast<const Input*>(opaque(x + token * stride)) + block;
      }
      if (Tokens == Block::kTokens) ahead.advance(kFetchBytes / 4);
      Block::accumulate(decoded[block], inputs, sums, ahead, kFetchBytes);
    }
  }

  static void dequantise(const uint8_t* row, int columns, float* out) {
    Prefetcher nothing({});
    for (int first = 0; first < columns; first += Block::kSize, row += Type::kBytes) {
      Decoded decoded;
      Decoder<Type, Block>::decode_rows(row, 0, 1, decoded, nothing);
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
