// The weight types. Each is one function, `decode`, which expands the `unit`-th run of 16 values in a row.
// The kernels are generic over it. A type is named as in ktray/weights/quant.py, without underscores.
//
// A matrix starts on a 16-byte boundary, so a block is as well aligned as its size allows.
#pragma once

#include "common.cuh"

namespace ktray {

constexpr int kUnit = 16;
using Unit = float[kUnit];

struct Bytes16 {
  u32 word[4];
};

__device__ inline Bytes16 read_aligned(const u8* address) {
  const uint4 v = read<uint4>(address);
  return {{v.x, v.y, v.z, v.w}};
}

// From any even address, by five loads instead of eight. No word without a wanted byte is touched.
__device__ inline Bytes16 read_even(const u8* address) {
  const u32 skew = (u32)(u64)address & 2;
  u32 words[5];
#pragma unroll
  for (int i = 0; i < 4; ++i) words[i] = read<u32>(address - skew + 4 * i);
  words[4] = read<u32>(address + 12 + skew);
  Bytes16 bytes;
#pragma unroll
  for (int i = 0; i < 4; ++i) bytes.word[i] = __funnelshift_r(words[i], words[i + 1], 8 * skew);
  return bytes;
}

__device__ inline float read_half(const u8* address) { return half_to_float(read<u16>(address)); }

// 128 plus a byte of `word` that is below 128. Planting it in a mantissa is several times quicker than
// converting an integer.
__device__ inline float above_128(u32 word, int byte) {
  return __uint_as_float(__byte_perm(word, 0x43000000u, 0x7044 | byte << 8));
}

struct F32 {
  static __device__ void decode(const u8* row, u32 unit, Unit& out) {
#pragma unroll
    for (int part = 0; part < 4; ++part) {
      const Bytes16 bytes = read_aligned(row + 64 * unit + 16 * part);
#pragma unroll
      for (int i = 0; i < 4; ++i) out[4 * part + i] = __uint_as_float(bytes.word[i]);
    }
  }
};

struct F16 {
  static __device__ void decode(const u8* row, u32 unit, Unit& out) {
#pragma unroll
    for (int part = 0; part < 2; ++part) {
      const Bytes16 bytes = read_aligned(row + 32 * unit + 16 * part);
#pragma unroll
      for (int i = 0; i < 8; ++i) out[8 * part + i] = half_to_float((u16)(bytes.word[i / 2] >> i % 2 * 16));
    }
  }
};

struct BF16 {
  static __device__ void decode(const u8* row, u32 unit, Unit& out) {
#pragma unroll
    for (int part = 0; part < 2; ++part) {
      const Bytes16 bytes = read_aligned(row + 32 * unit + 16 * part);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        out[8 * part + 2 * i] = __uint_as_float(bytes.word[i] << 16);
        out[8 * part + 2 * i + 1] = __uint_as_float(bytes.word[i] & 0xffff0000u);
      }
    }
  }
};

// 32 values in 34 bytes: a half scale, then int8s.
struct Q80 {
  static __device__ void decode(const u8* row, u32 unit, Unit& out) {
    const u8* block = row + unit / 2 * 34;
    const float scale = read_half(block);
    const Bytes16 bytes = read_even(block + 2 + unit % 2 * 16);
#pragma unroll
    for (int i = 0; i < kUnit; ++i) {
      // The byte, made unsigned, goes into the bottom of the float 2^23.
      const u32 bits = __byte_perm(bytes.word[i / 4] ^ 0x80808080u, 0x4b000000u, 0x7440 | i % 4);
      out[i] = (__uint_as_float(bits) - (8388608.f + 128.f)) * scale;
    }
  }
};

// 256 values in 144 bytes: halves that multiply the scales and the minima, 12 bytes holding a 6-bit scale and
// minimum for each group of 32, then nibbles. Two neighbouring groups share 32 bytes.
struct Q4K {
  static __device__ void decode(const u8* row, u32 unit, Unit& out) {
    const u8* block = row + unit / 16 * 144;
    const u32 group = unit % 16 / 2;
    const Bytes16 head = read_aligned(block);
    const Bytes16 nibbles = read_aligned(block + 16 + group / 2 * 32 + unit % 2 * 16);

    // Groups 0-3 have the low six bits of a byte each. Groups 4-7 have a nibble, and those bytes' top bits.
    const u32 scales = group < 4 ? head.word[1] : (head.word[3] & 0x0f0f0f0fu) | (head.word[1] >> 2 & 0x30303030u);
    const u32 minima =
        group < 4 ? head.word[2] : (head.word[3] >> 4 & 0x0f0f0f0fu) | (head.word[2] >> 2 & 0x30303030u);
    const float scale = half_to_float((u16)head.word[0]) * (float)(scales >> group % 4 * 8 & 63);
    const float minimum = half_to_float((u16)(head.word[0] >> 16)) * (float)(minima >> group % 4 * 8 & 63);
#pragma unroll
    for (int i = 0; i < kUnit; ++i) {
      const u32 quants = nibbles.word[i / 4] >> group % 2 * 4 & 0x0f0f0f0fu;
      out[i] = fmaf(above_128(quants, i % 4) - 128.f, scale, -minimum);
    }
  }
};

// 256 values in 210 bytes: 128 of low nibbles, 64 of high bit pairs, an int8 scale for each 16 values, and a
// half that multiplies those. Each half of the block folds its values twice over its nibbles and four times
// over its pairs. Quants are offset by 32.
struct Q6K {
  static __device__ void decode(const u8* row, u32 unit, Unit& out) {
    const u8* block = row + unit / 16 * 210;
    const u32 half = unit % 16 / 8, place = unit % 8;
    const Bytes16 low = read_even(block + half * 64 + place % 4 * 16);
    const Bytes16 high = read_even(block + 128 + half * 32 + place % 2 * 16);
    const float scale = read_half(block + 208) * (float)read<signed char>(block + 192 + unit % 16);
#pragma unroll
    for (int i = 0; i < kUnit; ++i) {
      const u32 quants =
          (low.word[i / 4] >> place / 4 * 4 & 0x0f0f0f0fu) | (high.word[i / 4] >> place / 2 * 2 & 0x03030303u) << 4;
      out[i] = fmaf(above_128(quants, i % 4), scale, -(128.f + 32.f) * scale);
    }
  }
};

}  // namespace ktray
