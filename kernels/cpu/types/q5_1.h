// Q5_1: a float16 step and the float16 weight of code 0, then codes as in Q5_0.
#pragma once

#include "cpu/types/q4_1.h"
#include "cpu/types/q5_0.h"

namespace ktray::KTRAY_ISA {

struct Q5_1 {
  using Block = QuantBlock<QuantShape{.size = 32, .group = 32, .max_code = 31, .has_mins = true}>;
  static constexpr int kId = 7;
  static constexpr int kBytes = 24;

  static KTRAY_INLINE void decode(const Tile& tile, auto& block) {
    Q5_0::decode_codes(tile, 8, Q4_1::decode_head(tile, block), block);
  }
};

}  // namespace ktray::KTRAY_ISA
