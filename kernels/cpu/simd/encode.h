// Converts activations to the forms that products take.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd/vector.h"

namespace ktray::KTRAY_ISA {

inline void encode_float32(const float* x, int count, uint8_t* out) { std::memcpy(out, x, count * sizeof *x); }

template <int Size>
void encode_int8(const float* x, int count, uint8_t* out) {
  auto* block = reinterpret_cast<Int8Block<Size>*>(out);
  for (const float* end = x + count; x < end; x += Size, ++block) {
    // Compared as integers, NaN is the largest magnitude, so it reaches the result through the scale.
    Ints magnitudes = {};
    for (int at = 0; at < Size; at += kLanes) magnitudes = max(magnitudes, load<Ints>(x + at) & 0x7fffffff);
    const float largest = __builtin_bit_cast(float, max_of(magnitudes));
    block->scale = largest / 127;

    const Floats inverse = splat(largest > 1e-30f ? 127 / largest : 0);
    for (int at = 0; at < Size; at += kLanes) {
      const Floats rounded = fma(load<Floats>(x + at), inverse, splat(kRounder));
      store_bytes(block->codes + at, Ints(Words(rounded) - Words(splat(kRounder))));
    }

    int16_t quads[Size / 4];
    for (int quad = 0; quad < Size / 4; ++quad) {
      const int8_t* codes = block->codes + 4 * quad;
      quads[quad] = codes[0] + codes[1] + codes[2] + codes[3];
    }
    for (int group = 0; group < Size / 16; ++group) {
      block->sums_of_16[group] = quads[4 * group] + quads[4 * group + 1] + quads[4 * group + 2] + quads[4 * group + 3];
    }
    std::memset(block->sums_of_32, 0, sizeof block->sums_of_32);
    for (int group = 0; group < Size / 32; ++group) {
      block->sums_of_32[group] = block->sums_of_16[2 * group] + block->sums_of_16[2 * group + 1];
    }
  }
}

}  // namespace ktray::KTRAY_ISA
