// Types whose nibbles choose among 16 unevenly spaced levels. See quant.cuh. In each run of 16 bytes the low
// nibbles are the first 16 values.
#pragma once

#include "quant_bytes.cuh"
#include "tables.cuh"

namespace ktray {

// The levels stay in registers. A permutation chooses among eight bytes, so a third chooses between two others.
__device__ inline Bytes16 look_up(const Bytes16& levels, Bytes16 nibbles) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const u32 four = __byte_perm(nibbles.word[i] | nibbles.word[i] >> 4, 0, 0x4420);
    const u32 low = __byte_perm(levels.word[0], levels.word[1], four & 0x7777);
    const u32 high = __byte_perm(levels.word[2], levels.word[3], four & 0x7777);
    nibbles.word[i] = __byte_perm(low, high, 0x3210 | (four >> 1 & 0x4444));
  }
  return nibbles;
}

// 32 values in 18 bytes: a half scale, then nibbles.
struct IQ4NL {
  template <class Out>
  static __device__ void decode(const u8* row, u32 unit, Out& out) {
    const u8* block = row + unit / 2 * 18;
    expand_int8(look_up(iq4_levels(), field<4>(read_bytes<2>(block + 2), unit % 2)), read_half(block), out);
  }
};

// 256 values in 136 bytes: a half, 2 and 4 bytes with the high pairs and low nibbles of a scale for each 32
// values, then nibbles. Scales are offset by 32.
struct IQ4XS {
  template <class Out>
  static __device__ void decode(const u8* row, u32 unit, Out& out) {
    const u8* block = row + unit / 16 * 136;
    const u32 group = unit % 16 / 2;
    const uint2 head = read<uint2>(block);
    const int scale = (head.y >> 4 * group & 15) | (head.x >> (16 + 2 * group) & 3) << 4;
    const Bytes16 quants = look_up(iq4_levels(), field<4>(read_bytes<8>(block + 8 + group * 16), unit % 2));
    expand_int8(quants, half_to_float((u16)head.x) * (float)(scale - 32), out);
  }
};

// 32 values in 17 bytes: an exponent with a bias of 127, then E2M1 floats. Doubled, these are integers.
struct MXFP4 {
  template <class Out>
  static __device__ void decode(const u8* row, u32 unit, Out& out) {
    const u8* block = row + unit / 2 * 17;
    const Bytes16 doubled = {{0x03020100u, 0x0c080604u, 0xfdfeff00u, 0xf4f8fafcu}};
    const u32 exponent = read<u8>(block);
    const float halved = __uint_as_float(exponent > 1 ? (exponent - 1) << 23 : 1u << (21 + exponent));
    expand_int8(look_up(doubled, field<4>(read_bytes<1>(block + 1), unit % 2)), halved, out);
  }
};

}  // namespace ktray
