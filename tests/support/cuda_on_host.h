// Stands in for kernels/gpu/ptx.cuh and for CUDA's built-ins, so that the kernels compile as host C++.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#define __device__
#define __global__
#define __launch_bounds__(...)
#define __shared__ static

struct alignas(8) uint2 {
  unsigned x, y;
};

struct alignas(8) float2 {
  float x, y;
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
  const float finite = exponent ? __uint_as_float((exponent + 112) << 23 | mantissa << 13) : mantissa * 0x1p-24f;
  return std::copysign(exponent == 31 ? NAN : finite, bits >> 15 ? -1.f : 1.f);
}

template <class A, class B>
auto min(A a, B b) {
  return a < b ? a : b;
}

template <class A, class B>
auto max(A a, B b) {
  return a > b ? a : b;
}

inline float rsqrtf(float value) { return 1 / std::sqrt(value); }
inline float power_of_two(float exponent) { return std::exp2(exponent); }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fdividef(float a, float b) { return a / b; }
inline float __ldcg(const float* address) { return *address; }
inline void prefetch(const void*) {}
inline void admit_next() {}
inline void await_previous() {}
inline void __threadfence() {}

template <class T>
T settled(T value) {
  return value;
}

inline unsigned atomicInc(unsigned* counter, unsigned limit) {
  const unsigned before = *counter;
  *counter = before >= limit ? 0 : before + 1;
  return before;
}

inline unsigned round_to_halves(float first, float second) {
  const auto bits = [](float value) -> unsigned { return __builtin_bit_cast(unsigned short, _Float16(value)); };
  return bits(first) | bits(second) << 16;
}

inline unsigned multiply_halves(unsigned a, unsigned b) {
  return round_to_halves(half_to_float(a) * half_to_float(b), half_to_float(a >> 16) * half_to_float(b >> 16));
}

inline unsigned round_to_bfloats(float first, float second) {
  const auto rounded = [](unsigned bits) { return (bits + 0x7fff + (bits >> 16 & 1)) >> 16; };
  return rounded(__float_as_uint(first)) | rounded(__float_as_uint(second)) << 16;
}

inline int add_products(int sum, unsigned bytes, unsigned first, unsigned second) {
  for (int i = 0; i < 4; ++i) sum += std::int8_t(bytes >> 8 * i) * std::int16_t((i < 2 ? first : second) >> i % 2 * 16);
  return sum;
}

#include "threads_on_host.h"
