// Types whose blocks of 256 values hold indices into a grid of points, each point being four or eight values.
// See quant.cuh. A group is 32 values, and a block starts with a half that multiplies its scales, except in IQ1_M.
#pragma once

#include "quant_bytes.cuh"
#include "tables.cuh"

namespace ktray {

__device__ inline Bytes16 two_points(const u64* grid, u32 first, u32 second) {
  const uint2 a = read<uint2>(grid + first), b = read<uint2>(grid + second);
  return {{a.x, a.y, b.x, b.y}};
}

// `low` has a byte of each index, and `high` a ninth bit.
__device__ inline Bytes16 four_points(const u32* grid, u32 low, u32 high) {
  Bytes16 points;
#pragma unroll
  for (int i = 0; i < 4; ++i) points.word[i] = read<u32>(grid + ((low >> 8 * i & 255) | (high >> i & 1) << 8));
  return points;
}

// Only seven signs of eight are stored, since the number of minuses is even.
__device__ inline u32 complete_signs(u32 first, u32 second) {
  first &= 127, second &= 127;
  return first | (__popc(first) & 1) << 7 | second << 8 | (__popc(second) & 1) << 15;
}

// Bit i of `signs` negates value i.
__device__ inline void expand_signed(const Bytes16& magnitudes, u32 signs, float scale, Unit& out) {
  expand_offset(magnitudes, 0.f, scale, out);
#pragma unroll
  for (int i = 0; i < kUnit; ++i) out[i] = __uint_as_float(__float_as_uint(out[i]) ^ (signs << (31 - i) & 0x80000000u));
}

// No magnitude is zero, so adding one to a complement carries nothing into the next byte.
__device__ inline void expand_signed(Bytes16 magnitudes, u32 signs, float scale, Levels& out) {
  const Bytes16 minus = spread_bits(signs);
#pragma unroll
  for (int i = 0; i < 4; ++i) magnitudes.word[i] = (magnitudes.word[i] ^ minus.word[i] * 255) + minus.word[i];
  expand_int8(magnitudes, scale, out);
}

// The one-bit types move each point of -1, 0 and 1 up or down by an eighth. Their grid holds 8 (value + 1).
template <class Out>
__device__ inline void expand_shifted(Bytes16 points, bool first_down, bool second_down, float scale, Out& out) {
#pragma unroll
  for (int i = 0; i < 4; ++i) points.word[i] += (i < 2 ? first_down : second_down) ? 0 : 0x02020202u;
  expand_offset(points, 9.f, scale * 0.125f, out);
}

__device__ inline float odd_multiple(float step, u32 scale) { return step * (float)(2 * scale + 1); }

// 50 bytes: the half, a low byte of each index, and for each group 16 bits: three more of each of its indices,
// three of scale, and the direction.
struct IQ1S {
  template <class Out>
  static __device__ void decode(const u8* row, u32 unit, Out& out) {
    const u8* block = row + unit / 16 * 50;
    const u32 place = unit % 16, low = read<u16>(block + 2 + 2 * place), group = read<u16>(block + 34 + place / 2 * 2);
    const u32 high = group >> place % 2 * 6;
    const Bytes16 points = two_points(kGridIQ1S, (low & 255) | (high & 7) << 8, low >> 8 | (high >> 3 & 7) << 8);
    expand_shifted(points, group >> 15, group >> 15, odd_multiple(read_half(block), group >> 12 & 7), out);
  }
};

// 56 bytes: a low byte of each index, a nibble with its three high bits and its direction, and four 16-bit
// words, each with four 3-bit scales for 16 values and a nibble of the half.
struct IQ1M {
  template <class Out>
  static __device__ void decode(const u8* row, u32 unit, Out& out) {
    const u8* block = row + unit / 16 * 56;
    const u32 place = unit % 16, low = read<u16>(block + 2 * place), high = read<u8>(block + 32 + place);
    const uint2 tail = read<uint2>(block + 48);
    const u32 step = (tail.x >> 12 & 0xf) | (tail.x >> 24 & 0xf0) | (tail.y >> 4 & 0xf00) | (tail.y >> 16 & 0xf000);
    const u32 scale = (place < 8 ? tail.x : tail.y) >> (place / 4 % 2 * 16 + place % 4 * 3) & 7;
    const Bytes16 points = two_points(kGridIQ1S, (low & 255) | (high & 7) << 8, low >> 8 | (high >> 4 & 7) << 8);
    expand_shifted(points, high & 8, high & 128, odd_multiple(half_to_float((u16)step), scale), out);
  }
};

// 66 bytes: the half, and for each group four indices and a word with four times seven signs and a 4-bit scale.
struct IQ2XXS {
  template <class Out>
  static __device__ void decode(const u8* row, u32 unit, Out& out) {
    const u8* block = row + unit / 16 * 66;
    const u8* group = block + 2 + unit % 16 / 2 * 8;
    const u32 indices = read<u16>(group + unit % 2 * 2), word = read_even_word(group + 4);
    const u32 signs = word >> unit % 2 * 14;
    expand_signed(two_points(kGridIQ2XXS, indices & 255, indices >> 8), complete_signs(signs, signs >> 7),
                  odd_multiple(read_half(block) * 0.125f, word >> 28), out);
  }
};

// 74 bytes: the half, a 9-bit index below seven signs for each point, and a 4-bit scale for each 16 values.
struct IQ2XS {
  template <class Out>
  static __device__ void decode(const u8* row, u32 unit, Out& out) {
    const u8* block = row + unit / 16 * 74;
    const u32 place = unit % 16, first = read<u16>(block + 2 + 4 * place), second = read<u16>(block + 4 + 4 * place);
    expand_signed(two_points(kGridIQ2XS, first & 511, second & 511), complete_signs(first >> 9, second >> 9),
                  odd_multiple(read_half(block) * 0.125f, read_nibble(block + 66, place)), out);
  }
};

// 82 bytes: the half, a low byte of each index, all signs, two high bits of each index, and a 4-bit scale for
// each 16 values.
struct IQ2S {
  template <class Out>
  static __device__ void decode(const u8* row, u32 unit, Out& out) {
    const u8* block = row + unit / 16 * 82;
    const u32 place = unit % 16, low = read<u16>(block + 2 + 2 * place), high = read_nibble(block + 66, place);
    const Bytes16 points = two_points(kGridIQ2S, (low & 255) | (high & 3) << 8, low >> 8 | high >> 2 << 8);
    expand_signed(points, read<u16>(block + 34 + 2 * place),
                  odd_multiple(read_half(block) * 0.125f, read_nibble(block + 74, place)), out);
  }
};

// 98 bytes: the half, 64 indices, and for each group a word with four times seven signs and a 4-bit scale.
struct IQ3XXS {
  template <class Out>
  static __device__ void decode(const u8* row, u32 unit, Out& out) {
    const u8* block = row + unit / 16 * 98;
    const u32 place = unit % 16, word = read_even_word(block + 66 + place / 2 * 4), signs = word >> place % 2 * 14;
    expand_signed(four_points(kGridIQ3XXS, read_even_word(block + 2 + 4 * place), 0), complete_signs(signs, signs >> 7),
                  odd_multiple(read_half(block) * 0.25f, word >> 28), out);
  }
};

// 110 bytes: the half, a low byte of each index, their ninth bits, all signs, and a 4-bit scale for each group.
struct IQ3S {
  template <class Out>
  static __device__ void decode(const u8* row, u32 unit, Out& out) {
    const u8* block = row + unit / 16 * 110;
    const u32 place = unit % 16, low = read_even_word(block + 2 + 4 * place);
    expand_signed(four_points(kGridIQ3S, low, read_nibble(block + 66, place)), read<u16>(block + 74 + 2 * place),
                  odd_multiple(read_half(block), read_nibble(block + 106, place / 2)), out);
  }
};

}  // namespace ktray
