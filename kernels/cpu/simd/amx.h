// The AMX instructions. There are eight matrix registers, each of up to 16 rows of 64 bytes.
//
// They are written out because GCC's intrinsics do not tell the compiler that they touch memory.
#pragma once

#include "cpu/simd/vector.h"

namespace ktray::KTRAY_ISA::tmm {

struct alignas(64) Config {
  uint8_t palette[16] = {1};
  uint16_t row_bytes[16] = {};
  uint8_t rows[16] = {};
};

// Registers 0-3 take sums, 4-5 `Depth` activations of 16 tokens, and 6-7 as many weights of 16 rows, a quad to a lane.
//
// Setting the shapes is slow, so they are left in place, and checked in case other code on this thread used AMX.
template <int Depth>
KTRAY_INLINE void configure() {
  static constexpr Config kWanted = {.row_bytes = {64, 64, 64, 64, Depth, Depth, 64, 64},
                                     .rows = {16, 16, 16, 16, 16, 16, Depth / 4, Depth / 4}};
  Config present;
  asm volatile("sttilecfg %0" : "=m"(present));
  if (std::memcmp(&present, &kWanted, sizeof present)) asm volatile("ldtilecfg %0" : : "m"(kWanted));
}

template <int To>
KTRAY_INLINE void clear() {
  asm volatile("tilezero %%tmm%c0" : : "i"(To));
}

template <int To>
KTRAY_INLINE void load(const Words* from) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(from), "r"(ptrdiff_t(64)), "i"(To) : "memory");
}

// For rows that would only push others out of the L1 cache.
template <int To>
KTRAY_INLINE void stream(const uint8_t* from, ptrdiff_t stride) {
  asm volatile("tileloaddt1 (%0,%1,1), %%tmm%c2" : : "r"(from), "r"(stride), "i"(To) : "memory");
}

template <int From>
KTRAY_INLINE void store(Ints (&to)[16]) {
  asm volatile("tilestored %%tmm%c3, (%1,%2,1)" : "=m"(to) : "r"(to), "r"(ptrdiff_t(64)), "i"(From));
}

// Sums += X times Weights. Activations are signed.
template <int Sums, int X, int Weights, bool IsSigned>
KTRAY_INLINE void multiply() {
  if constexpr (IsSigned) {
    asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(X), "i"(Weights));
  } else {
    asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(X), "i"(Weights));
  }
}

}  // namespace ktray::KTRAY_ISA::tmm
