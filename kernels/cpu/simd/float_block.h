// What a float type decodes to, and its product with float32 activations.
#pragma once

#include "cpu/simd/tile.h"

namespace ktray::KTRAY_ISA {

// A decoder calls put() for each column, in order. If `Scaled`, it also sets `scale`, which multiplies them all.
template <int Size, bool Scaled = false>
struct FloatBlock {
  static constexpr int kSize = Size;

  Floats scale;

  KTRAY_INLINE void put(int column, Floats weights) { columns_[column] = weights; }

  // The rest is the interface that multiply.h uses.
  using Input = float[kSize];
  static constexpr Encoding kEncoding = kFloat32;
  static constexpr int kTiles = 2;
  static constexpr int kTokens = kRegisters == 32 ? 8 : 6;
  static constexpr int kBlocksAtOnce = 128 / Size;
  static constexpr int kFetchRatio = 2;

  // Each run of columns has a sum of its own, since one long chain of additions would wait on itself.
  static constexpr int kRun = 32;

  // Takes the place of a block when there is one token, and multiplies as it is filled.
  struct Streamed {
    const Input& x;
    Floats scale = {};
    Floats partials[Size / kRun] = {};

    KTRAY_INLINE void put(int column, Floats weights) {
      partials[column / kRun] = fma(weights, splat(x[column]), partials[column / kRun]);
    }

    KTRAY_INLINE Floats added_to(Floats sum) const {
      KTRAY_UNROLL for (const Floats& partial : partials) sum = add_run(sum, partial, scale);
      return sum;
    }
  };

  void finish() {}

  float first_row(int column) const { return Scaled ? columns_[column][0] * scale[0] : columns_[column][0]; }

  template <int Tokens>
  static KTRAY_INLINE void accumulate(const FloatBlock (&tiles)[kTiles], const Input* const (&x)[Tokens],
                                      float* sums, Prefetcher& ahead, int fetch_bytes) {
    // Unrolled further, many sums would be shuffled between registers.
    constexpr int kColumnsAtOnce = Tokens < kTokens ? 8 : 2;
    KTRAY_ROLLED for (ptrdiff_t run = 0; run < kSize; run += kRun) {
      Floats partial[Tokens][kTiles] = {};
      KTRAY_ROLLED for (ptrdiff_t first = run; first < run + kRun; first += kColumnsAtOnce) {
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
          store(sum, add_run(load<Floats>(sum), partial[token][tile], tiles[tile].scale));
        }
      }
    }
  }

 private:
  static KTRAY_INLINE Floats add_run(Floats sum, Floats partial, const Floats& scale) {
    return Scaled ? fma(partial, scale, sum) : sum + partial;
  }

  Floats columns_[kSize];
};

}  // namespace ktray::KTRAY_ISA
