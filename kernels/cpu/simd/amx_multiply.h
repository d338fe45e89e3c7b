// The matrix product of a quantised type on AMX.
#pragma once

#include "cpu/simd/amx_block.h"
#include "cpu/simd/decode.h"

namespace ktray::KTRAY_ISA {

// Takes one tile of rows at a time, so that what is decoded stays in the L1 cache even when two threads share it.
// Matrix and vector work take turns, because interleaving them is no faster.
template <class Type>
class AmxProduct {
  using Block = AmxBlock<typename Type::Block>;
  using Input = typename Block::Input;

 public:
  // Below this, vector instructions are faster.
  static constexpr int kFewestTokens = Block::kFewestTokens;

  [[gnu::noinline, gnu::flatten]] static void multiply(const Panel& weights, const Rows& x, float (*sums)[kPanelRows],
                                                       const Panel& next) {
    tmm::configure<Block::kDepth>();
    Prefetcher ahead(next);
    std::memset(sums, 0, x.count * sizeof *sums);
    const int blocks = weights.row_bytes / Type::kBytes;
    const int passes = (x.count + Block::kTokens - 1) / Block::kTokens;
    // What decoding leaves to fetch, spread evenly.
    const int share = kLanes * Type::kBytes * (Block::kFetchRatio - 1) / (Block::kFetchRatio * kFetches * passes) + 1;
    for (int row = 0; row < weights.rows; row += kLanes) {
      for (int first = 0; first < blocks; first += Block::kBlocksAtOnce) {
        const int count = min(Block::kBlocksAtOnce, blocks - first);
        typename Decoder<Type, Block>::Decoded decoded;
        Decoder<Type, Block>::decode(weights, row, first, count, decoded, ahead);
        for (int token = 0; token < x.count; token += Block::kTokens) {
          const Rows some{x.row(token) + first * sizeof(Input), x.stride, min(Block::kTokens, x.count - token)};
          pass(decoded[0], count, some, sums[token] + row, [&] { ahead.advance_by(count * share); });
        }
      }
    }
  }

 private:
  static constexpr int kFetches = 6;  // in a pass

  // As many tokens as the registers have room for.
  static KTRAY_INLINE void pass(const Block* decoded, int blocks, Rows x, float* sums, const auto& fetch) {
    [&]<int... Quarter>(std::integer_sequence<int, Quarter...>) {
      ((Block::template multiply<Quarter>(decoded, blocks, x), fetch()), ...);
    }(std::make_integer_sequence<int, 4>());
    AmxSums totals;
    Block::store_sums(x.count, totals);

    const auto added_to = Block::adder(decoded, blocks, totals);
    KTRAY_ROLLED for (ptrdiff_t half = 1, token = 0; half <= 2; ++half) {
      fetch();
      KTRAY_ROLLED for (; token < x.count * half / 2; ++token) {
        float* sum = sums + token * kPanelRows;
        store(sum, added_to(load<Floats>(sum), token, reinterpret_cast<const Input*>(x.data + token * x.stride)));
      }
    }
  }
};

}  // namespace ktray::KTRAY_ISA
