// What a quantised type decodes to, and its product with int8 activations.
#pragma once

#include "cpu/simd/dot.h"
#include "cpu/simd/tile.h"

namespace ktray::KTRAY_ISA {

struct QuantShape {
  int size;      // weights in a block: 32 or 256
  int group;     // weights that share a scale and a minimum: 16 or 32
  int max_code;  // codes are unsigned
  int zero = 0;
  bool has_mins = false;  // excludes `zero`
};

// weight = step * scale * (code - zero) - min_step * min. Codes, scales and minimums are bytes, four to a lane
// and in order; scales and minimums are signed.
template <QuantShape Shape>
struct QuantBlock {
  static constexpr int kSize = Shape.size;
  static constexpr int kGroups = kSize / Shape.group;

  Words codes[kSize / 4];
  Words scales[(kGroups + 3) / 4];
  Words mins[(kGroups + 3) / 4];
  Floats step, min_step;

  // The rest is the interface that multiply.h uses.
  using Input = Int8Block<kSize>;
  static constexpr Encoding kEncoding = kSize == 32 ? kInt8By32 : kInt8By256;
  static constexpr int kTiles = kRegisters == 32 ? 1 : 2;
  static constexpr int kTokens = kRegisters == 32 ? 8 : 4;
  static constexpr int kBlocksAtOnce = 256 / kSize;

  // Widens the scales and minimums once for all tokens.
  KTRAY_INLINE void finish() {
    KTRAY_UNROLL for (int group = 0; group < kGroups; ++group) {
      factors_[group] = as_factor(scales[group / 4], group % 4);
    }
    KTRAY_UNROLL for (int pair = 0; pair < kPairs; ++pair) {
      offsets_[pair] = widen_bytes((Shape.has_mins ? mins : scales)[pair / 2], pair % 2 * 2, pair % 2 * 2 + 1);
    }
  }

  float first_row(int column) const {
    const auto byte = [](const Words* quads, int index) { return uint8_t(quads[index / 4][0] >> index % 4 * 8); };
    const int group = column / Shape.group;
    const float scaled = step[0] * int8_t(byte(scales, group)) * (byte(codes, column) - Shape.zero);
    return Shape.has_mins ? scaled - min_step[0] * int8_t(byte(mins, group)) : scaled;
  }

  // A block's sums are exact integers, so only the last few operations round.
  template <int Tokens>
  static KTRAY_INLINE void accumulate(const QuantBlock (&tiles)[kTiles], const Input* const (&x)[Tokens],
                                      float* sums, Prefetcher& ahead, int fetch_bytes) {
    Ints totals[Tokens][kTiles] = {};
    KTRAY_ROLLED for (int group = 0; group < kGroups; ++group) {
      if (Tokens < kTokens) ahead.advance(fetch_bytes / kGroups);
      KTRAY_UNROLL for (int plane = 0; plane < kPlanes; ++plane) {
        KTRAY_UNROLL for (int first = 0; first < kGroupQuads; first += kRunQuads) {
          add_run(tiles, x, group, group * kGroupQuads + first, plane, totals);
        }
      }
    }
    KTRAY_UNROLL for (int token = 0; token < Tokens; ++token) {
      KTRAY_UNROLL for (int tile = 0; tile < kTiles; ++tile) {
        float* sum = sums + token * kPanelRows + tile * kLanes;
        const Floats product = tiles[tile].product(totals[token][tile], *x[token]);
        store(sum, fma(product, splat(x[token]->scale), load<Floats>(sum)));
      }
    }
  }

 private:
  static constexpr int kPairs = (kGroups + 1) / 2;
  static constexpr int kGroupQuads = Shape.group / 4;

  // Codes too large for a partial sum are multiplied as two planes of four bits.
  static constexpr int kPlanes = quads_per_partial(Shape.max_code) ? 1 : 2;
  static constexpr int kRunLimit = quads_per_partial(kPlanes == 1 ? Shape.max_code : 15);
  static constexpr int kRunQuads = kRunLimit >= kGroupQuads ? kGroupQuads : kRunLimit >= 4 ? 4 : kRunLimit >= 2 ? 2 : 1;

  // Adds as many quads as one partial sum can take.
  template <int Tokens>
  static KTRAY_INLINE void add_run(const QuantBlock (&tiles)[kTiles], const Input* const (&x)[Tokens],
                                   ptrdiff_t group, ptrdiff_t first, int plane, Ints (&totals)[Tokens][kTiles]) {
    Ints partial[Tokens][kTiles] = {};
    KTRAY_UNROLL for (int offset = 0; offset < kRunQuads; ++offset) {
      KTRAY_UNROLL for (int token = 0; token < Tokens; ++token) {
        const Words values = Words{} + load<uint32_t>(x[token]->codes + 4 * (first + offset));
        KTRAY_UNROLL for (int tile = 0; tile < kTiles; ++tile) {
          const Words quad = tiles[tile].codes[first + offset];
          const Words codes = kPlanes == 1 ? quad : quad >> 4 * plane & bytes_of(15);
          partial[token][tile] = dot_quads(partial[token][tile], codes, values);
        }
      }
    }
    KTRAY_UNROLL for (int tile = 0; tile < kTiles; ++tile) {
      const Ints factor = Ints(Shorts(tiles[tile].factors_[group]) << 4 * plane);
      KTRAY_UNROLL for (int token = 0; token < Tokens; ++token) {
        totals[token][tile] += scale_partial(partial[token][tile], factor);
      }
    }
  }

  // The product with the codes of `x`, given the sum of scale * code * activation.
  KTRAY_INLINE Floats product(Ints total, const Input& x) const {
    const int16_t* sums = Shape.group == 16 ? x.sums_of_16 : x.sums_of_32;
    Ints offset = {};
    KTRAY_UNROLL for (int pair = 0; pair < kPairs; ++pair) {
      offset += multiply_shorts(offsets_[pair], Ints{} + load<int32_t>(sums + 2 * pair));
    }
    if (Shape.has_mins) return fma(to_floats(offset), -min_step, to_floats(total) * step);
    return to_floats(total - offset * Shape.zero) * step;
  }

  Ints factors_[kGroups];
  Ints offsets_[kPairs];  // pairs of int16, to multiply the activations' sums by
};

}  // namespace ktray::KTRAY_ISA
