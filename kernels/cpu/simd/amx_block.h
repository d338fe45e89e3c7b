// What a quantised type decodes to for AMX. The integer sums are those of a QuantBlock, and so are the results.
//
// A block multiplies some tokens in four quarters and stores the sums. Its adder then adds a token's to a result.
#pragma once

#include "cpu/simd/amx.h"
#include "cpu/simd/quant_block.h"

namespace ktray::KTRAY_ISA {

// Registers 0-3, with a vector for each token.
using AmxSums = Ints[4][16];

// For blocks of 256. AMX cannot scale the sums of each group, so the scales are multiplied into the codes. Most
// such products need more than a byte, and are split into two planes.
template <QuantShape Shape>
class FoldedBlock : public QuantScales<Shape> {
  using Base = QuantScales<Shape>;
  static constexpr int kPlanes = Shape.folds_to_byte ? 1 : 2;
  static constexpr int kLowBits = Shape.is_signed ? 8 : 3;
  static_assert(Shape.is_signed || (Shape.zero == 0 && Shape.max_code << kLowBits <= 256));

 public:
  static constexpr int kTiles = 1, kBlocksAtOnce = 1, kFetchRatio = 4;
  static constexpr int kDepth = 64, kTokens = 32;
  static constexpr int kFewestTokens = Shape.is_signed && kPlanes == 2 ? 12 : 8;

  KTRAY_INLINE void put(int run, const Words (&codes)[8]) {
    KTRAY_UNROLL for (int quad = 0; quad < 8; ++quad) {
      const int index = 8 * run + quad, group = index / Base::kGroupQuads;
      const Shorts scale = Shorts(widen_bytes(this->scales[group / 4], group % 4, group % 4, Shape.is_signed));
      Words planes[2];
      fold(codes[quad], scale, planes);
      KTRAY_UNROLL for (int plane = 0; plane < kPlanes; ++plane) planes_[plane][index] = planes[plane];
    }
  }

  void finish() {}

  template <int Quarter>
  static KTRAY_INLINE void multiply(const FoldedBlock* block, int /*blocks*/, const Rows& x) {
    const uint8_t* codes = x.data + Quarter * kDepth;
    tmm::stream<4>(codes, x.stride);
    tmm::load<6>(block->planes_[0] + 16 * Quarter);
    add_product<Quarter, 0, 0>();
    if constexpr (kPlanes == 2) tmm::load<7>(block->planes_[1] + 16 * Quarter);
    add_product<Quarter, 0, 1>();
    if (x.count <= 16) return;
    tmm::stream<5>(codes + 16 * x.stride, x.stride);
    add_product<Quarter, 1, 0>();
    add_product<Quarter, 1, 1>();
  }

  static KTRAY_INLINE void store_sums(int tokens, AmxSums& sums) {
    tmm::store<0>(sums[0]);
    if (kPlanes == 2) tmm::store<2>(sums[2]);
    if (tokens <= 16) return;
    tmm::store<1>(sums[1]);
    if (kPlanes == 2) tmm::store<3>(sums[3]);
  }

  // Holds copies, which the compiler can keep in registers.
  static KTRAY_INLINE auto adder(const FoldedBlock* block, int /*blocks*/, const AmxSums& sums) {
    return [terms = Base(*block), &sums](Floats sum, ptrdiff_t token, const typename Base::Input* x) {
      const Ints* low = &sums[0][0] + token;
      const Ints total = kPlanes == 1 ? *low : *low + Ints(Words(low[32]) << kLowBits);
      return terms.add_centred(sum, total, [&](int pair) { return terms.offset_pair(pair); }, *x);
    };
  }

 private:
  static KTRAY_INLINE void fold(Words codes, Shorts scale, Words (&planes)[2]) {
    if constexpr (Shape.is_signed) {
      const Shorts zero = scale * int16_t(Shape.zero);
      const __m512i even = __m512i(multiply_bytes(codes, Words(scale) & 0x00ff00ff) - zero);
      const __m512i odd = __m512i(multiply_bytes(codes, Words(scale << 8)) - zero);
      constexpr __mmask64 kOddBytes = 0xaaaaaaaaaaaaaaaa;
      const __m512i swapped = __m512i(Words(kLaneNumbers & 3) * bytes_of(4) + 0x02030001);
      planes[0] = Words(_mm512_mask_shuffle_epi8(even, kOddBytes, odd, swapped));
      planes[1] = Words(_mm512_mask_shuffle_epi8(odd, ~kOddBytes, even, swapped));
    } else {
      // Here the scale is split instead. No product then carries into the next byte, so one step serves both.
      planes[0] = Words(Shorts(codes) * (kPlanes == 1 ? scale : scale - (scale >> kLowBits << kLowBits)));
      planes[1] = Words(Shorts(codes) * (scale >> kLowBits));
    }
  }

  template <int Quarter, int Half, int Plane>
  static KTRAY_INLINE void add_product() {
    if constexpr (Plane < kPlanes) {
      if (Quarter == 0) tmm::clear<2 * Plane + Half>();
      tmm::multiply<2 * Plane + Half, 4 + Half, 6 + Plane, Shape.is_signed && Plane == kPlanes - 1>();
    }
  }

  Words planes_[kPlanes][64];
};

// For blocks of 32, which each have a float step, and so a register of sums to themselves.
template <QuantShape Shape>
class CentredBlock : public QuantScales<Shape> {
  using Base = QuantScales<Shape>;

 public:
  static constexpr int kTiles = 1, kBlocksAtOnce = 4, kFetchRatio = 4;
  static constexpr int kDepth = 32, kTokens = 16;
  static constexpr int kFewestTokens = 12;

  KTRAY_INLINE void put(int /*run*/, const Words (&codes)[8]) {
    KTRAY_UNROLL for (int quad = 0; quad < 8; ++quad) codes_[quad] = add_to_bytes(codes[quad], uint8_t(-Shape.zero));
  }

  void finish() {}

  template <int Quarter>
  static KTRAY_INLINE void multiply(const CentredBlock* block, int blocks, const Rows& x) {
    if (Quarter >= blocks) return;
    tmm::clear<Quarter>();
    tmm::stream<4 + Quarter % 2>(x.data + Quarter * sizeof(typename Base::Input), x.stride);
    tmm::load<6 + Quarter % 2>(block[Quarter].codes_);
    tmm::multiply<Quarter, 4 + Quarter % 2, 6 + Quarter % 2, true>();
  }

  static KTRAY_INLINE void store_sums(int /*tokens*/, AmxSums& sums) {
    tmm::store<0>(sums[0]);
    tmm::store<1>(sums[1]);
    tmm::store<2>(sums[2]);
    tmm::store<3>(sums[3]);
  }

  static KTRAY_INLINE auto adder(const CentredBlock* block, int blocks, const AmxSums& sums) {
    return [=, &sums](Floats sum, ptrdiff_t token, const typename Base::Input* x) {
      KTRAY_UNROLL for (int index = 0; index < kBlocksAtOnce; ++index) {
        if (index == blocks) break;
        sum = block[index].add_centred(sum, sums[index][token], [&](int) { return block->offset_pair(0); }, x[index]);
      }
      return sum;
    };
  }

 private:
  Words codes_[8];
};

template <class Block>
using AmxBlock = std::conditional_t<Block::kSize == 32, CentredBlock<Block::kShape>, FoldedBlock<Block::kShape>>;

}  // namespace ktray::KTRAY_ISA
