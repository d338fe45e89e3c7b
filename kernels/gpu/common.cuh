// Loads, conversions and reductions that several kernels share.
#pragma once

#include "ptx.cuh"

namespace ktray {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

constexpr int kWarp = 32;
constexpr u32 kAllLanes = 0xffffffffu;

// For memory that the kernel does not write. The address must be aligned to the type.
template <class T>
__device__ inline T read(const void* address) {
  return __ldg(static_cast<const T*>(address));
}

// The results are finite whatever the arguments, NaN included.
__device__ inline u32 saturate_to_halves(float first, float second) {
  constexpr float kLargest = 65504.f;
  return round_to_halves(fminf(fmaxf(first, -kLargest), kLargest), fminf(fmaxf(second, -kLargest), kLargest));
}

__device__ inline u16 saturate_to_half(float value) { return (u16)saturate_to_halves(value, 0.f); }

__device__ inline float minus_infinity() { return __uint_as_float(0xff800000u); }

// Integers in the order of the floats, all above 0. NaN counts as -inf, and -0 as 0.
__device__ inline u32 order_key(float value) {
  const u32 bits = __float_as_uint(value == value ? value + 0.f : minus_infinity());
  return bits >> 31 ? ~bits : bits | 0x80000000u;
}

__device__ inline float from_order_key(u32 key) { return __uint_as_float(key >> 31 ? key & 0x7fffffffu : ~key); }

struct Sum {
  template <class T>
  __device__ T operator()(T a, T b) const {
    return a + b;
  }
};

struct Max {
  template <class T>
  __device__ T operator()(T a, T b) const {
    return a > b ? a : b;
  }
};

template <class T, class Op>
__device__ inline T warp_reduce(T value, Op op) {
#pragma unroll
  for (int step = kWarp / 2; step > 0; step /= 2) value = op(value, __shfl_xor_sync(kAllLanes, value, step));
  return value;
}

// Over a one-dimensional block of whole warps; every thread gets the result. `op` must leave values as they
// are when given 0, as sums and maxima of unsigned numbers do.
template <class T, class Op>
__device__ inline T block_reduce(T value, Op op) {
  __shared__ T partial[kWarp];
  const int lane = threadIdx.x % kWarp;
  value = warp_reduce(value, op);
  __syncthreads();  // an earlier call may still be reading
  if (lane == 0) partial[threadIdx.x / kWarp] = value;
  __syncthreads();
  return warp_reduce(lane < blockDim.x / kWarp ? partial[lane] : T(0), op);
}

}  // namespace ktray
