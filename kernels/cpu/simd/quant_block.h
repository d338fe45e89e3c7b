// What a quantised type decodes to, and its product with int8 activations.
#pragma once

#include <bit>

#include "cpu/simd/dot.h"
#include "cpu/simd/tile.h"
#include "cpu/simd/unpack.h"

namespace ktray::KTRAY_ISA {

struct QuantShape {
  int size;      // weights in a block: 32 or 256
  int group;     // weights that share a scale and a minimum: 16 or 32
  int max_code;  // codes are unsigned
  int zero = 0;
  bool has_mins = false;  // excludes `zero`
  bool is_signed = true;  // false promises scales from 0 to 63 and unsigned minimums, and saves instructions
  bool folds_to_byte = false;  // promises that scale * (code - zero) fits a byte, which is signed if the scales are
};

constexpr Words kOne = Words{} + 1;

// weight = step * scale * (code - zero) - min_step * min. Codes, scales and minimums are bytes, four to a lane
// and in order. A block of one group has no scale and no minimum, as if they were 1.
//
// A decoder sets these fields first, and then calls put(run, codes) for each run of 32 codes, in any order.
template <QuantShape Shape>
struct QuantScales {
  static constexpr QuantShape kShape = Shape;
  static constexpr int kSize = Shape.size;
  static constexpr int kZero = Shape.zero;
  static constexpr int kGroups = kSize / Shape.group;

  Words scales[(kGroups + 3) / 4];
  Words mins[(kGroups + 3) / 4];
  Floats step, min_step;

  using Input = Int8Block<kSize>;

  // What two groups' sums of activations are to be multiplied by, as int16: their minimums, or -zero * scale.
  KTRAY_INLINE Ints offset_pair(int pair) const {
    if (kGroups == 1) return Ints{} + uint16_t(Shape.has_mins ? 1 : -Shape.zero);
    const Words quad = Shape.has_mins ? mins[pair / 2] : scales[pair / 2];
    const Ints both = widen_bytes(quad, pair % 2 * 2, pair % 2 * 2 + 1, Shape.is_signed);
    return Shape.has_mins ? both : Ints(Shorts(both) * int16_t(-Shape.zero));
  }

  // Adds a block's product to `sum`, given a total that allows for `zero`. Only these few operations round.
  KTRAY_INLINE Floats add_centred(Floats sum, Ints total, const auto& offset_pair_of, const Input& x) const {
    Floats product = to_floats(total) * step;
    if (Shape.has_mins) product = fma(to_floats(add_offsets(Ints{}, offset_pair_of, x)), -min_step, product);
    return fma(product, splat(x.scale), sum);
  }

 protected:
  static constexpr int kPairs = (kGroups + 1) / 2;
  static constexpr int kGroupQuads = Shape.group / 4;

  KTRAY_INLINE Words scale_quad(int index) const { return kGroups == 1 ? kOne : scales[index]; }
  KTRAY_INLINE Words min_quad(int index) const { return kGroups == 1 ? kOne : mins[index]; }
  KTRAY_INLINE Ints factor(int group) const { return as_factor(scale_quad(group / 4), group % 4, Shape.is_signed); }

  // totals[token][tile] += factor_of(tile) * the dot product of one group's codes and activations.
  template <int Tokens, int Tiles>
  static KTRAY_INLINE void add_group(const auto& quad_of, const auto& factor_of, const Input* const (&x)[Tokens],
                                     ptrdiff_t group, Ints (&totals)[Tokens][Tiles]) {
    // Codes too large for a partial sum are multiplied as two planes of four bits.
    constexpr int kPlanes = quads_per_partial(Shape.max_code) ? 1 : 2;
    constexpr int kQuads = std::bit_floor<unsigned>(quads_per_partial(kPlanes == 1 ? Shape.max_code : 15));
    constexpr bool kIsShort = !Shape.is_signed && Shape.group * Shape.max_code * 127 <= 32767;
    KTRAY_UNROLL for (int plane = 0; plane < kPlanes; ++plane) {
      KTRAY_UNROLL for (int first = 0; first < kGroupQuads; first += kQuads) {
        Ints partial[Tokens][Tiles] = {};
        KTRAY_UNROLL for (int offset = 0; offset < (kQuads < kGroupQuads ? kQuads : kGroupQuads); ++offset) {
          KTRAY_UNROLL for (int token = 0; token < Tokens; ++token) {
            const int8_t* values = x[token]->codes + group * Shape.group + 4 * (first + offset);
            KTRAY_UNROLL for (int tile = 0; tile < Tiles; ++tile) {
              const Words quad = quad_of(tile, first + offset);
              const Words codes = kPlanes == 1 ? quad : quad >> 4 * plane & bytes_of(15);
              partial[token][tile] = dot_quads(partial[token][tile], codes, values);
            }
          }
        }
        KTRAY_UNROLL for (int tile = 0; tile < Tiles; ++tile) {
          const Ints factor = Ints(Shorts(factor_of(tile)) << 4 * plane);
          KTRAY_UNROLL for (int token = 0; token < Tokens; ++token) {
            Ints& total = totals[token][tile];
            const Ints& part = partial[token][tile];
            total = kGroups == 1 && kPartialsAreInts ? part : add_scaled_partial(total, part, factor, kIsShort);
          }
        }
      }
    }
  }

  // Like add_centred, for the total of the codes as they are.
  KTRAY_INLINE Floats add_block(Floats sum, Ints total, const auto& offset_pair_of, const Input& x) const {
    return add_centred(sum, Shape.zero ? add_offsets(total, offset_pair_of, x) : total, offset_pair_of, x);
  }

 private:
  static KTRAY_INLINE Ints add_offsets(Ints total, const auto& offset_pair_of, const Input& x) {
    const int16_t* sums = Shape.group == 16 ? x.sums_of_16 : x.sums_of_32;
    KTRAY_UNROLL for (int pair = 0; pair < kPairs; ++pair) {
      total = add_products(total, offset_pair_of(pair), Ints{} + load<int32_t>(sums + 2 * pair));
    }
    return total;
  }
};

// Takes the place of a block when there is one token, and multiplies as it is filled.
template <QuantShape Shape>
class StreamedQuantBlock : public QuantScales<Shape> {
  using Base = QuantScales<Shape>;

 public:
  KTRAY_INLINE explicit StreamedQuantBlock(const typename Base::Input& x) : x_{&x} {}

  KTRAY_INLINE void put(int run, const Words (&codes)[8]) {
    KTRAY_UNROLL for (int first = 0; first < 8; first += Base::kGroupQuads) {
      const int group = (8 * run + first) / Base::kGroupQuads;
      Base::add_group([&](int, int quad) { return codes[first + quad]; }, [&](int) { return this->factor(group); },
                      x_, group, total_);
    }
  }

  KTRAY_INLINE Floats added_to(Floats sum) const {
    return this->add_block(sum, total_[0][0], [&](int pair) { return this->offset_pair(pair); }, *x_[0]);
  }

 private:
  const typename Base::Input* x_[1];
  Ints total_[1][1] = {};
};

template <QuantShape Shape>
class QuantBlock : public QuantScales<Shape> {
  using Base = QuantScales<Shape>;

 public:
  KTRAY_INLINE void put(int run, const Words (&codes)[8]) {
    KTRAY_UNROLL for (int quad = 0; quad < 8; ++quad) codes_[8 * run + quad] = codes[quad];
  }

  // The rest is the interface that multiply.h uses.
  using Streamed = StreamedQuantBlock<Shape>;
  using typename Base::Input;
  static constexpr Encoding kEncoding = Shape.size == 32 ? kInt8By32 : kInt8By256;
  static constexpr int kTiles = kRegisters == 32 ? 1 : 2;
  static constexpr int kTokens = kRegisters == 32 ? 8 : 4;
  static constexpr int kBlocksAtOnce = 256 / Shape.size;
  static constexpr int kFetchRatio = 2;

  // Widens the scales and minimums once for all tokens.
  KTRAY_INLINE void finish() {
    KTRAY_UNROLL for (int group = 0; group < Base::kGroups; ++group) factors_[group] = this->factor(group);
    KTRAY_UNROLL for (int pair = 0; pair < Base::kPairs; ++pair) offset_pairs_[pair] = this->offset_pair(pair);
  }

  float first_row(int column) const {
    const auto byte = [](Words quad, int index) { return uint8_t(quad[0] >> index % 4 * 8); };
    const auto term = [&](Words quad, int at) { return Shape.is_signed ? int8_t(byte(quad, at)) : byte(quad, at); };
    const int group = column / Shape.group, code = byte(codes_[column / 4], column);
    const float scaled = this->step[0] * term(this->scale_quad(group / 4), group) * (code - Shape.zero);
    return Shape.has_mins ? scaled - this->min_step[0] * term(this->min_quad(group / 4), group) : scaled;
  }

  template <int Tokens>
  static KTRAY_INLINE void accumulate(const QuantBlock (&tiles)[kTiles], const Input* const (&x)[Tokens],
                                      float* sums, Prefetcher& ahead, int fetch_bytes) {
    Ints totals[Tokens][kTiles] = {};
    KTRAY_ROLLED for (ptrdiff_t group = 0; group < Base::kGroups; ++group) {
      if (Tokens < kTokens) ahead.advance(fetch_bytes / Base::kGroups);
      Base::add_group([&](int tile, int quad) { return tiles[tile].codes_[group * Base::kGroupQuads + quad]; },
                      [&](int tile) { return tiles[tile].factors_[group]; }, x, group, totals);
    }
    KTRAY_UNROLL for (int token = 0; token < Tokens; ++token) {
      KTRAY_UNROLL for (int tile = 0; tile < kTiles; ++tile) {
        float* sum = sums + token * kPanelRows + tile * kLanes;
        const auto offset_pair_of = [&](int pair) { return tiles[tile].offset_pairs_[pair]; };
        store(sum, tiles[tile].add_block(load<Floats>(sum), totals[token][tile], offset_pair_of, *x[token]));
      }
    }
  }

 private:
  Words codes_[Shape.size / 4];
  Ints factors_[Base::kGroups];
  Ints offset_pairs_[Base::kPairs];
};

}  // namespace ktray::KTRAY_ISA
