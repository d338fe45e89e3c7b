// What block decoders share: moving bits and bytes about within a lane, and looking codes up in tables.
#pragma once

#include "cpu/simd/vector.h"

namespace ktray::KTRAY_ISA {

// The same byte four times, for masking quads.
constexpr uint32_t bytes_of(uint8_t byte) { return byte * 0x01010101u; }

KTRAY_INLINE Words add_to_bytes(Words quad, uint8_t amount) { return Words(Bytes(quad) + amount); }

// Moves bit `from` to bit `to`.
KTRAY_INLINE Words shift(Words words, int from, int to) {
  return from > to ? words >> (from - to) : words << (to - from);
}

// A quad of the four fields of `width` bits that start at bit `first`, `pitch` apart.
KTRAY_INLINE Words spread(Words words, int first, int pitch, int width) {
  Words quad = {};
  KTRAY_UNROLL for (int byte = 0; byte < 4; ++byte) {
    quad |= shift(words, first + pitch * byte, 8 * byte) & ((1u << width) - 1) << 8 * byte;
  }
  return quad;
}

// shuffle_bytes: for each byte of `order`, which is below 16, that byte of the same 16-byte piece of `pieces`
// repeat_piece:  the same 16 bytes in every piece
// repeat_byte:   one byte of each lane, four times
// load_entries:  table[indices[lane]]. Gather instructions are slow on AMD and on patched Intel processors before AMX.
#if defined(__AVX2__)

// Loads are what limits a lookup, so indices are read two at a time.
KTRAY_INLINE uint32_t index_in(const Words& indices, int lane) {
  uint64_t both = load<uint64_t>(reinterpret_cast<const char*>(&indices) + lane / 2 * 8);
  asm("" : "+r"(both));
  return both >> lane % 2 * 32;
}

#if defined(__AVX512F__)

KTRAY_INLINE Words shuffle_bytes(Words pieces, Words order) {
  return Words(_mm512_shuffle_epi8(__m512i(pieces), __m512i(order)));
}

KTRAY_INLINE Words repeat_piece(const void* from) {
  return Words(_mm512_maskz_broadcast_i32x4(kAllLanes, load<__m128i>(from)));
}

KTRAY_INLINE Words load_entries(const uint32_t* table, const Words& indices) {
#if defined(__AMX_INT8__)
  return Words(_mm512_mask_i32gather_epi32(__m512i{}, kAllLanes, __m512i(indices), table, sizeof *table));
#else
  __m512i all = {};
  KTRAY_UNROLL for (int piece = 0; piece < 4; ++piece) {
    __m512i four = _mm512_set1_epi32(table[index_in(indices, 4 * piece)]);
    KTRAY_UNROLL for (int lane = 1; lane < 4; ++lane) {
      // The compiler would take the entry through a general register.
      asm("vpbroadcastd %1, %0%{%2%}"
          : "+v"(four)
          : "m"(table[index_in(indices, 4 * piece + lane)]), "Yk"(__mmask16(0x1111 << lane)));
    }
    all = piece ? _mm512_mask_blend_epi32(0xf << 4 * piece, all, four) : four;
  }
  return Words(all);
#endif
}

#else

KTRAY_INLINE Words shuffle_bytes(Words pieces, Words order) {
  return Words(_mm256_shuffle_epi8(__m256i(pieces), __m256i(order)));
}

KTRAY_INLINE Words repeat_piece(const void* from) { return Words(_mm256_broadcastsi128_si256(load<__m128i>(from))); }

KTRAY_INLINE Words load_entries(const uint32_t* table, const Words& indices) {
  const auto entry = [&](int lane) { return _mm256_set1_epi32(table[index_in(indices, lane)]); };
  const auto two = [&](int lane) { return _mm256_blend_epi32(entry(lane), entry(lane + 1), 0xaa); };
  const auto four = [&](int lane) { return _mm256_blend_epi32(two(lane), two(lane + 2), 0xcc); };
  return Words(_mm256_blend_epi32(four(0), four(4), 0xf0));
}

#endif

KTRAY_INLINE Words repeat_byte(Words quad, int byte) {
  return shuffle_bytes(quad, Words((kLaneNumbers & 3) * 4 + byte) * bytes_of(1));
}

#else

// Without an instruction for this, each copy would be some fifty.
[[gnu::noinline]] inline Words shuffle_bytes(Words pieces, Words order) {
  return Words(__builtin_shuffle(Bytes(pieces), Bytes(order)));
}

KTRAY_INLINE Words repeat_piece(const void* from) { return load<Words>(from); }

KTRAY_INLINE Words load_entries(const uint32_t* table, const Words& indices) {
  return Words{table[indices[0]], table[indices[1]], table[indices[2]], table[indices[3]]};
}

KTRAY_INLINE Words repeat_byte(Words quad, int byte) { return (quad >> 8 * byte & 0xff) * bytes_of(1); }

#endif

// The eight bits of one byte, each as the top bit of a nibble: bits 0-3 in the low nibbles, and 4-7 in the high.
KTRAY_INLINE Words bits_to_nibbles(Words quad, int byte) {
  // Each nibble keeps its own bit, and the addition carries that to the top.
  return ((repeat_byte(quad, byte) & 0x88442211) + 0x00446677) & bytes_of(0x88);
}

// Sixteen bytes that hold a run's first 16 codes in their low nibbles and the rest in their high.
KTRAY_INLINE void split_nibbles(const Words* nibbles, Words (&codes)[8]) {
  KTRAY_UNROLL for (int quad = 0; quad < 8; ++quad) codes[quad] = nibbles[quad % 4] >> quad / 4 * 4 & bytes_of(0x0f);
}

// Turns 4-bit codes into the unsigned form of the weights that they stand for.
class Levels {
 public:
  KTRAY_INLINE Levels(const int8_t (&levels)[16], uint8_t zero) : table_(add_to_bytes(repeat_piece(levels), zero)) {}

  KTRAY_INLINE void translate(Words (&codes)[8]) const {
    KTRAY_UNROLL for (Words& quad : codes) quad = shuffle_bytes(table_, quad);
  }

 private:
  Words table_;
};

}  // namespace ktray::KTRAY_ISA
