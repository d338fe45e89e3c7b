// The K types: blocks of 256 values, in groups whose scales are themselves quantised. See quant.cuh.
#pragma once

#include "quant_bytes.cuh"

namespace ktray {

// A block's `place`-th unit from a plane of kBits-bit fields. Each run of 32 bytes holds 32 values in its bytes'
// lowest fields, the following 32 in the next, and so on.
template <int kBits, int kAlignment>
__device__ inline Bytes16 read_plane(const u8* plane, u32 place) {
  constexpr int kFields = 8 / kBits;
  const Bytes16 bytes = read_inner_bytes<kAlignment>(plane + place / 2 / kFields * 32, place % 2 * 16);
  return field<kBits>(bytes, place / 2 % kFields);
}

// Q4_K and Q5_K start with halves that multiply the scales and the minima, and 12 bytes holding a 6-bit scale
// and minimum for each group of 32.
template <class Out>
__device__ inline void expand_group(const u8* block, u32 group, const Bytes16& quants, Out& out) {
  const Bytes16 head = read_bytes<16>(block);
  // Groups 0-3 have the low six bits of a byte each. Groups 4-7 have a nibble, and those bytes' top bits.
  const u32 scales = group < 4 ? head.word[1] : (head.word[3] & 0x0f0f0f0fu) | (head.word[1] >> 2 & 0x30303030u);
  const u32 minima = group < 4 ? head.word[2] : (head.word[3] >> 4 & 0x0f0f0f0fu) | (head.word[2] >> 2 & 0x30303030u);
  const float scale = half_to_float((u16)head.word[0]) * (float)(scales >> group % 4 * 8 & 63);
  const float minimum = half_to_float((u16)(head.word[0] >> 16)) * (float)(minima >> group % 4 * 8 & 63);
  expand_affine(quants, scale, -minimum, out);
}

// 84 bytes: a 4-bit scale and minimum for each 16 values, bit pairs, and halves that multiply the former.
struct Q2K {
  template <class Out>
  static __device__ void decode(const u8* row, u32 unit, Out& out) {
    const u8* block = row + unit / 16 * 84;
    const u32 place = unit % 16, factors = read<u8>(block + place), halves = read<u32>(block + 80);
    const float scale = half_to_float((u16)halves) * (float)(factors & 15);
    const float minimum = half_to_float((u16)(halves >> 16)) * (float)(factors >> 4);
    expand_affine(read_plane<2, 4>(block + 16, place), scale, -minimum, out);
  }
};

// 110 bytes: 32 of high bits, 64 of low pairs, 8 and 4 with the low nibbles and high pairs of a scale for each
// 16 values, and a half that multiplies those. Quants are offset by 4 and scales by 32.
struct Q3K {
  template <class Out>
  static __device__ void decode(const u8* row, u32 unit, Out& out) {
    const u8* block = row + unit / 16 * 110;
    const u32 place = unit % 16;
    const int low = read<u8>(block + 96 + place % 8) >> place / 8 * 4 & 15;
    const int high = read<u8>(block + 104 + place % 4) >> place / 4 * 2 & 3;
    const Bytes16 quants = join<2>(read_plane<2, 2>(block + 32, place), read_plane<1, 2>(block, place));
    expand_offset(quants, 4.f, read_half(block + 108) * (float)((low | high << 4) - 32), out);
  }
};

// 144 bytes: 16 of scales, then nibbles.
struct Q4K {
  template <class Out>
  static __device__ void decode(const u8* row, u32 unit, Out& out) {
    const u8* block = row + unit / 16 * 144;
    expand_group(block, unit % 16 / 2, read_plane<4, 16>(block + 16, unit % 16), out);
  }
};

// 176 bytes: 16 of scales, 32 of high bits, then nibbles.
struct Q5K {
  template <class Out>
  static __device__ void decode(const u8* row, u32 unit, Out& out) {
    const u8* block = row + unit / 16 * 176;
    const u32 place = unit % 16;
    const Bytes16 quants = join<4>(read_plane<4, 16>(block + 48, place), read_plane<1, 16>(block + 16, place));
    expand_group(block, place / 2, quants, out);
  }
};

// 210 bytes: 128 of low nibbles, folded in runs of 64 bytes, 64 of high pairs, an int8 scale for each 16 values,
// and a half that multiplies those. Quants are offset by 32.
struct Q6K {
  template <class Out>
  static __device__ void decode(const u8* row, u32 unit, Out& out) {
    const u8* block = row + unit / 16 * 210;
    const u32 place = unit % 16;
    const u8* run = block + place / 8 * 64 + place / 2 % 2 * 32;
    const Bytes16 low = field<4>(read_inner_bytes<2>(run, place % 2 * 16), place / 4 % 2);
    const float scale = read_half(block + 208) * (float)read<signed char>(block + 192 + place);
    expand_offset(join<4>(low, read_plane<2, 2>(block + 128, place)), 32.f, scale, out);
  }
};

}  // namespace ktray
