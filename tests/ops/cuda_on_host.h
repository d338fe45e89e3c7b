// Stands in for kernels/gpu/ptx.cuh and for CUDA's built-ins, so that the decoders compile as host C++.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#define __device__
#define __shared__ static

struct alignas(8) uint2 {
  unsigned x, y;
};

struct alignas(16) float4 {
  float x, y, z, w;
};

struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

// Loads that a GPU would fault on.
inline int misaligned_loads = 0;

template <class T>
T read(const void* address) {
  misaligned_loads += reinterpret_cast<std::uintptr_t>(address) % sizeof(T) != 0;
  T value;
  std::memcpy(&value, address, sizeof value);
  return value;
}

inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }

inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
  return (std::uint64_t{high} << 32 | low) >> shift % 32;
}

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selectors) {
  const std::uint64_t bytes = std::uint64_t{high} << 32 | low;
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> 8 * (selectors >> 4 * i & 7) & 255) << 8 * i;
  return result;
}

inline float half_to_float(unsigned short bits) {
  const int exponent = bits >> 10 & 31, mantissa = bits & 1023;
  const float finite = exponent ? std::ldexp(1024 + mantissa, exponent - 25) : std::ldexp(mantissa, -24);
  return std::copysign(exponent == 31 ? NAN : finite, bits >> 15 ? -1.f : 1.f);
}

// Named in common.cuh, but not used by a decoder.
extern const uint4 threadIdx, blockDim;
unsigned round_to_halves(float, float);
unsigned atomicInc(unsigned*, unsigned);
void __syncthreads(), __threadfence(), admit_next(), await_previous();
