// What a float type decodes to, and its product with float32 activations.
#pragma once

#include "cpu/simd/tile.h"

namespace ktray::KTRAY_ISA {

// A decoder calls put() for each of the 32 columns, in order.
struct FloatBlock {
  static constexpr int kSize = 32;

  KTRAY_INLINE void put(int column, Floats weights) { columns_[column] = weights; }

  // The rest is the interface that multiply.h uses.
  using Input = float[kSize];
  static constexpr Encoding kEncoding = kFloat32;
  static constexpr int kTiles = 2;
  static constexpr int kTokens = kRegisters == 32 ? 8 : 6;
  static constexpr int kBlocksAtOnce = 4;

  // Takes the place of a block when there is one token, and multiplies as it is filled.
  struct Streamed {
    const Input& x;
    Floats partial = {};

    KTRAY_INLINE void put(int column, Floats weights) { partial = fma(weights, splat(x[column]), partial); }
    KTRAY_INLINE Floats added_to(Floats sum) const { return sum + partial; }
  };

  void finish() {}

  float first_row(int column) const { return columns_[column][0]; }

  template <int Tokens>
  static KTRAY_INLINE void accumulate(const FloatBlock (&tiles)[kTiles], const Input* const (&x)[Tokens],
                                      float* sums, Prefetcher& ahead, int fetch_bytes) {
    // Unrolled further, many sums would be shuffled between registers.
    constexpr int kColumnsAtOnce = Tokens < kTokens ? 8 : 2;
    Floats partial[Tokens][kTiles] = {};
    KTRAY_ROLLED for (ptrdiff_t first = 0; first < kSize; first += kColumnsAtOnce) {
      if (Tokens < kTokens) ahead.advance(fetch_bytes * kColumnsAtOnce / kSize);
      KTRAY_UNROLL for (int offset = 0; offset < kColumnsAtOnce; ++offset) {
        KTRAY_UNROLL for (int token = 0; token < Tokens; ++token) {
          const Floats value = splat((*x[token])[first + offset]);
          KTRAY_UNROLL for (int tile = 0; tile < kTiles; ++tile) {
            partial[token][tile] = fma(tiles[tile].columns_[first + offset], value, partial[token][tile]);
          }
        }
      }
    }
    KTRAY_UNROLL for (int token = 0; token < Tokens; ++token) {
      KTRAY_UNROLL for (int tile = 0; tile < kTiles; ++tile) {
        float* sum = sums + token * kPanelRows + tile * kLanes;
        store(sum, load<Floats>(sum) + partial[token][tile]);
      }
    }
  }

 private:
  Floats columns_[kSize];
};

}  // namespace ktray::KTRAY_ISA
