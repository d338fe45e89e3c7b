// What the decoders share: reading packed fields, and turning 16 bytes into a result.
#pragma once

#include "common.cuh"

namespace ktray {

constexpr int kUnit = 16;
using Unit = float[kUnit];

struct Bytes16 {
  u32 word[4];
};

// A unit whose values are `quants` as int8s, times `scale`, plus `base`.
struct Levels {
  Bytes16 quants;
  float scale, base;
};

// From a multiple of kAlignment, by as few loads as that allows. No word without a wanted byte is touched.
template <int kAlignment>
__device__ inline Bytes16 read_bytes(const u8* address) {
  if constexpr (kAlignment == 16) {
    const uint4 v = read<uint4>(address);
    return {{v.x, v.y, v.z, v.w}};
  } else if constexpr (kAlignment == 8) {
    const uint2 first = read<uint2>(address), second = read<uint2>(address + 8);
    return {{first.x, first.y, second.x, second.y}};
  } else if constexpr (kAlignment == 4) {
    return {{read<u32>(address), read<u32>(address + 4), read<u32>(address + 8), read<u32>(address + 12)}};
  } else {
    const u32 skew = (u32)(u64)address & (4 - kAlignment);
    u32 words[5];
#pragma unroll
    for (int i = 0; i < 4; ++i) words[i] = read<u32>(address - skew + 4 * i);
    words[4] = read<u32>(address - skew + (skew ? 16 : 12));
    Bytes16 bytes;
#pragma unroll
    for (int i = 0; i < 4; ++i) bytes.word[i] = __funnelshift_r(words[i], words[i + 1], 8 * skew);
    return bytes;
  }
}

// The same from `start + offset`, where the offset is a multiple of four and the block goes on after the bytes.
// Reads from one `start` then share their arithmetic, and neighbours a word.
template <int kAlignment>
__device__ inline Bytes16 read_inner_bytes(const u8* start, u32 offset) {
  if constexpr (kAlignment >= 4) {
    return read_bytes<kAlignment>(start + offset);
  } else {
    const u32 skew = (u32)(u64)start & (4 - kAlignment);
    const u8* words = start - skew + offset;
    Bytes16 bytes;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      bytes.word[i] = __funnelshift_r(read<u32>(words + 4 * i), read<u32>(words + 4 * i + 4), 8 * skew);
    }
    return bytes;
  }
}

__device__ inline u32 read_even_word(const u8* address) {
  return read<u16>(address) | (u32)read<u16>(address + 2) << 16;
}

__device__ inline float read_half(const u8* address) { return half_to_float(read<u16>(address)); }

// Of nibbles packed low one first.
__device__ inline u32 read_nibble(const u8* address, u32 index) {
  return read<u8>(address + index / 2) >> index % 2 * 4 & 15;
}

// The `index`-th field of kBits bits in each byte.
template <int kBits>
__device__ inline Bytes16 field(Bytes16 bytes, u32 index) {
#pragma unroll
  for (int i = 0; i < 4; ++i) bytes.word[i] = bytes.word[i] >> index * kBits & 0x01010101u * ((1 << kBits) - 1);
  return bytes;
}

// Each byte of `high` put above the kBits bits of its fellow in `low`.
template <int kBits>
__device__ inline Bytes16 join(Bytes16 low, const Bytes16& high) {
#pragma unroll
  for (int i = 0; i < 4; ++i) low.word[i] |= high.word[i] << kBits;
  return low;
}

// The low 16 bits of `bits`, one to a byte.
__device__ inline Bytes16 spread_bits(u32 bits) {
  Bytes16 bytes;
#pragma unroll
  for (int i = 0; i < 4; ++i) bytes.word[i] = (bits >> 4 * i & 15) * 0x00204081u & 0x01010101u;
  return bytes;
}

// 128 plus a byte that is below 128. Planting it in a mantissa is several times quicker than converting an
// integer.
__device__ inline float above_128(const Bytes16& bytes, int i) {
  return __uint_as_float(__byte_perm(bytes.word[i / 4], 0x43000000u, 0x7044 | i % 4 << 8));
}

// (quant - offset) scale, for quants below 128.
__device__ inline void expand_offset(const Bytes16& quants, float offset, float scale, Unit& out) {
#pragma unroll
  for (int i = 0; i < kUnit; ++i) out[i] = fmaf(above_128(quants, i), scale, -(128.f + offset) * scale);
}

// quant scale + base, for quants below 128.
__device__ inline void expand_affine(const Bytes16& quants, float scale, float base, Unit& out) {
#pragma unroll
  for (int i = 0; i < kUnit; ++i) out[i] = fmaf(above_128(quants, i) - 128.f, scale, base);
}

__device__ inline void expand_int8(const Bytes16& quants, float scale, Unit& out) {
#pragma unroll
  for (int i = 0; i < kUnit; ++i) {
    // The byte, made unsigned, goes into the bottom of the float 2^23.
    const u32 bits = __byte_perm(quants.word[i / 4] ^ 0x80808080u, 0x4b000000u, 0x7440 | i % 4);
    out[i] = (__uint_as_float(bits) - (8388608.f + 128.f)) * scale;
  }
}

__device__ inline void expand_offset(const Bytes16& quants, float offset, float scale, Levels& out) {
  out = {quants, scale, -offset * scale};
}

__device__ inline void expand_affine(const Bytes16& quants, float scale, float base, Levels& out) {
  out = {quants, scale, base};
}

__device__ inline void expand_int8(const Bytes16& quants, float scale, Levels& out) { out = {quants, scale, 0.f}; }

}  // namespace ktray
