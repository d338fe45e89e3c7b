// Types whose values are floats. See quant.cuh.
#pragma once

#include "quant_bytes.cuh"

namespace ktray {

struct F32 {
  static __device__ void decode(const u8* row, u32 unit, Unit& out) {
#pragma unroll
    for (int part = 0; part < 4; ++part) {
      const Bytes16 bytes = read_bytes<16>(row + 64 * unit + 16 * part);
#pragma unroll
      for (int i = 0; i < 4; ++i) out[4 * part + i] = __uint_as_float(bytes.word[i]);
    }
  }
};

struct F16 {
  static __device__ void decode(const u8* row, u32 unit, Unit& out) {
#pragma unroll
    for (int part = 0; part < 2; ++part) {
      const Bytes16 bytes = read_bytes<16>(row + 32 * unit + 16 * part);
#pragma unroll
      for (int i = 0; i < 8; ++i) out[8 * part + i] = half_to_float((u16)(bytes.word[i / 2] >> i % 2 * 16));
    }
  }
};

struct BF16 {
  static __device__ void decode(const u8* row, u32 unit, Unit& out) {
#pragma unroll
    for (int part = 0; part < 2; ++part) {
      const Bytes16 bytes = read_bytes<16>(row + 32 * unit + 16 * part);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        out[8 * part + 2 * i] = __uint_as_float(bytes.word[i] << 16);
        out[8 * part + 2 * i + 1] = __uint_as_float(bytes.word[i] & 0xffff0000u);
      }
    }
  }
};

// 128 values in 132 bytes: E4M3 codes, then a float scale. Cards before sm_89 cannot convert the codes, but a
// code whose exponent and mantissa move down one bit is the top of a half that is 256 times smaller.
// The two NaN codes, which no weight holds, read as 480 and -480.
struct FP8 {
  static __device__ void decode(const u8* row, u32 unit, Unit& out) {
    const u8* block = row + unit / 8 * 132;
    const Bytes16 codes = read_bytes<4>(block + unit % 8 * 16);
    const float scale = read<float>(block + 128) * 256.f;
#pragma unroll
    for (int i = 0; i < kUnit; i += 2) {
      const u32 pair = __byte_perm(codes.word[i / 4], 0, i % 4 ? 0x3424 : 0x1404);
      const u32 halves = (pair & 0x80008000u) | (pair >> 1 & 0x3f803f80u);
      out[i] = half_to_float((u16)halves) * scale;
      out[i + 1] = half_to_float((u16)(halves >> 16)) * scale;
    }
  }
};

template <class Type>
constexpr bool kStoresFloats = false;
template <>
constexpr bool kStoresFloats<F32> = true;
template <>
constexpr bool kStoresFloats<F16> = true;
template <>
constexpr bool kStoresFloats<BF16> = true;
template <>
constexpr bool kStoresFloats<FP8> = true;

}  // namespace ktray
