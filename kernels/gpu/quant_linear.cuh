// Blocks of 32 evenly spaced values. See quant.cuh. Nibbles are folded: the low ones are the first 16 values.
#pragma once

#include "quant_bytes.cuh"

namespace ktray {

// 18 bytes: a half scale, then nibbles offset by 8.
struct Q40 {
  template <class Out>
  static __device__ void decode(const u8* row, u32 unit, Out& out) {
    const u8* block = row + unit / 2 * 18;
    expand_offset(field<4>(read_bytes<2>(block + 2), unit % 2), 8.f, read_half(block), out);
  }
};

// 20 bytes: a half scale, a half minimum, then nibbles.
struct Q41 {
  template <class Out>
  static __device__ void decode(const u8* row, u32 unit, Out& out) {
    const u8* block = row + unit / 2 * 20;
    expand_affine(field<4>(read_bytes<4>(block + 4), unit % 2), read_half(block), read_half(block + 2), out);
  }
};

// 22 bytes: a half scale, 32 high bits, then nibbles. Quants are offset by 16.
struct Q50 {
  template <class Out>
  static __device__ void decode(const u8* row, u32 unit, Out& out) {
    const u8* block = row + unit / 2 * 22;
    const Bytes16 low = field<4>(read_bytes<2>(block + 6), unit % 2);
    const Bytes16 high = spread_bits(read<u16>(block + 2 + unit % 2 * 2));
    expand_offset(join<4>(low, high), 16.f, read_half(block), out);
  }
};

// 24 bytes: a half scale, a half minimum, 32 high bits, then nibbles.
struct Q51 {
  template <class Out>
  static __device__ void decode(const u8* row, u32 unit, Out& out) {
    const u8* block = row + unit / 2 * 24;
    const Bytes16 low = field<4>(read_bytes<8>(block + 8), unit % 2);
    const Bytes16 high = spread_bits(read<u16>(block + 4 + unit % 2 * 2));
    expand_affine(join<4>(low, high), read_half(block), read_half(block + 2), out);
  }
};

// 34 bytes: a half scale, then int8s.
struct Q80 {
  template <class Out>
  static __device__ void decode(const u8* row, u32 unit, Out& out) {
    const u8* block = row + unit / 2 * 34;
    expand_int8(read_bytes<2>(block + 2 + unit % 2 * 16), read_half(block), out);
  }
};

}  // namespace ktray
