// What a float type decodes to, and its product with float32 activations.
#pragma once

#include "cpu/simd/tile.h"

namespace ktray::KTRAY_ISA {

struct FloatBlock {
  static constexpr int kSize = 32;

  Floats columns[kSize];

  // The rest is the interface that multiply.h uses.
  using Input = float[kSize];
  static constexpr Encoding kEncoding = kFloat32;
  static constexpr int kTiles = 2;
  static constexpr int kTokens = kRegisters == 32 ? 8 : 6;
  static constexpr int kBlocksAtOnce = 4;

  void finish() {}

  float first_row(int column) const { return columns[column][0]; }

  template <int Tokens>
  static KTRAY_INLINE void accumulate(const FloatBlock (&tiles)[kTiles], const Input* const (&x)[Tokens],
                                      float* sums, Prefetcher& ahead, int fetch_bytes) {
    constexpr int kColumnsAtOnce = 8;
    Floats partial[Tokens][kTiles] = {};
    KTRAY_ROLLED for (int first = 0; first < kSize; first += kColumnsAtOnce) {
      if (Tokens < kTokens) ahead.advance(fetch_bytes * kColumnsAtOnce / kSize);
      KTRAY_UNROLL for (int offset = 0; offset < kColumnsAtOnce; ++offset) {
        KTRAY_UNROLL for (int token = 0; token < Tokens; ++token) {
          const Floats value = splat((*x[token])[first + offset]);
          KTRAY_UNROLL for (int tile = 0; tile < kTiles; ++tile) {
            partial[token][tile] = fma(tiles[tile].columns[first + offset], value, partial[token][tile]);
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
};

}  // namespace ktray::KTRAY_ISA
