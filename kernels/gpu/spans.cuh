// The activations of a gemv in shared memory, in the form that suits the weights, and their products with them.
// Both forms take an odd multiple of 16 bytes, so that neighbouring threads read from different banks.
#pragma once

#include "quant.cuh"

namespace ktray {

constexpr int kSpan = 2 * kUnit;  // columns that a thread takes at a time; most types give them one scale

// For weights that are floats.
template <bool kFloats>
struct alignas(16) Span {
  using Weights = Unit;
  float4 quads[kSpan / 4 + 1];

  __device__ void put(int quad, float4 values, bool wanted) {
    if (wanted) quads[quad] = values;
  }

  __device__ float add_product(float sum, int unit, const Unit& w) const {
#pragma unroll
    for (int i = 0; i < kUnit; i += 4) {
      const float4 x = quads[(unit * kUnit + i) / 4];
      sum = fmaf(w[i + 3], x.w, fmaf(w[i + 2], x.z, fmaf(w[i + 1], x.y, fmaf(w[i], x.x, sum))));
    }
    return sum;
  }
};

// For quantised weights. Turning each quant into a float would take longer than reading it, so a unit of activations
// is rounded to int16s, in steps of the least power of two that holds its largest.
template <>
struct alignas(16) Span<false> {
  using Weights = Levels;
  uint2 quads[kSpan / 4];
  struct {
    float step, total;
  } units[kSpan / kUnit];

  // For a whole warp, of which each four lanes have a unit.
  __device__ void put(int quad, float4 x, bool wanted) {
    constexpr u32 kExponentOne = 1u << 23, kCarry = 0x100;  // the carry raises what would round to 2^15
    constexpr float kRounder = 12582912.f;                  // adding it leaves the nearest integer in the low bits
    const float largest = quad_reduce(fmaxf(fmaxf(fabsf(x.x), fabsf(x.y)), fmaxf(fabsf(x.z), fabsf(x.w))), Max{});
    const u32 power = max((__float_as_uint(largest) + kCarry) & 0x7f800000u, 15 * kExponentOne);
    const float step = __uint_as_float(power - 14 * kExponentOne);
    const float inverse = __uint_as_float(268 * kExponentOne - power);
    const float4 q = {fmaf(x.x, inverse, kRounder), fmaf(x.y, inverse, kRounder), fmaf(x.z, inverse, kRounder),
                      fmaf(x.w, inverse, kRounder)};
    const float total = quad_reduce((q.x - kRounder) + (q.y - kRounder) + (q.z - kRounder) + (q.w - kRounder), Sum{});
    if (!wanted) return;
    quads[quad] = {__byte_perm(__float_as_uint(q.x), __float_as_uint(q.y), 0x5410),
                   __byte_perm(__float_as_uint(q.z), __float_as_uint(q.w), 0x5410)};
    if (quad % 4 == 0) units[quad / 4] = {step, total};
  }

  __device__ float add_product(float sum, int unit, const Levels& w) const {
    int products = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      products = add_products(products, w.quants.word[i], quads[4 * unit + i].x, quads[4 * unit + i].y);
    }
    return fmaf(fmaf((float)products, w.scale, w.base * units[unit].total), units[unit].step, sum);
  }
};

}  // namespace ktray
