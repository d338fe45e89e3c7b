// The matrix product of a quantised type on AMX.
#pragma once

#include "cpu/simd/amx_block.h"
#include "cpu/simd/decode.h"

namespace ktray::KTRAY_ISA {

template <class Type>
class AmxProduct {
  using Block = AmxBlock<typename Type::Block>;
  using Input = typename Block::Input;
  using Decoded = typename Decoder<Type, Block>::Decoded;

 public:
  // Below this, vector instructions are faster.
  static constexpr int kFewestTokens = Block::kFewestTokens;

  [[gnu::noinline, gnu::flatten]] static void multiply(const Panel& weights, const Rows& x, float (*sums)[kPanelRows],
                                                       const Panel& next) {
    const tmm::Registers registers(Block::kDepth);
    Prefetcher ahead(next);
    std::memset(sums, 0, x.count * sizeof *sums);
    const int blocks = weights.row_bytes / Type::kBytes, tiles = (weights.rows + kLanes - 1) / kLanes;
    for (int first = 0; first < blocks; first += Block::kBlocksAtOnce) {
      const int count = min(Block::kBlocksAtOnce, blocks - first);
      Decoded decoded[kPanelRows / kLanes];
      for (int tile = 0; tile < tiles; ++tile) {
        Decoder<Type, Block>::decode(weights, tile * kLanes, first, count, decoded[tile], ahead);
      }
      accumulate(decoded, tiles, count, {x.data + first * sizeof(Input), x.stride, x.count}, sums, ahead);
    }
  }

 private:
  // A tile of rows times as many tokens as the registers have room for.
  struct Pass {
    const Block* decoded;
    Rows x;
    float* sums;
  };

  // Each quarter of a pass is followed by a quarter of the vector work on the pass before, so that both kinds of
  // unit are busy, and by an even share of what decoding left to fetch.
  static KTRAY_INLINE void accumulate(const Decoded* decoded, int tiles, int blocks, const Rows& x,
                                      float (*sums)[kPanelRows], Prefetcher& ahead) {
    const int passes = tiles * ((x.count + Block::kTokens - 1) / Block::kTokens);
    const int bytes = tiles * kLanes * blocks * Type::kBytes;
    const int share = (bytes - bytes / Block::kFetchRatio) / (4 * (passes + 1)) + 1;
    AmxSums totals;
    Pass earlier{};
    const auto finish_quarter = [&](int quarter) {
      ahead.advance_by(share);
      const int count = earlier.x.count;
      finish(earlier.decoded, blocks, totals, earlier.x, count * quarter / 4, count * (quarter + 1) / 4, earlier.sums);
    };

    for (int first = 0; first < x.count; first += Block::kTokens) {
      KTRAY_ROLLED for (int tile = 0; tile < tiles; ++tile) {
        const Rows some{x.row(first), x.stride, min(Block::kTokens, x.count - first)};
        [&]<int... Quarter>(std::integer_sequence<int, Quarter...>) {
          ((Block::template multiply<Quarter>(decoded[tile][0], blocks, some), finish_quarter(Quarter)), ...);
        }(std::make_integer_sequence<int, 4>());
        Block::store_sums(some.count, totals);
        earlier = {decoded[tile][0], some, sums[first] + tile * kLanes};
      }
    }
    KTRAY_ROLLED for (int quarter = 0; quarter < 4; ++quarter) finish_quarter(quarter);
  }

  static KTRAY_INLINE void finish(const Block* __restrict decoded, int blocks, const AmxSums& totals, Rows x, int first,
                                  int end, float* __restrict sums) {
    KTRAY_ROLLED for (ptrdiff_t token = first; token < end; ++token) {
      float* sum = sums + token * kPanelRows;
      const auto* input = reinterpret_cast<const Input*>(x.row(token));
      store(sum, Block::added_to(load<Floats>(sum), decoded, blocks, totals, token, input));
    }
  }
};

}  // namespace ktray::KTRAY_ISA
