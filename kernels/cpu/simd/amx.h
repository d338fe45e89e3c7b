// The AMX instructions. There are eight matrix registers, each of up to 16 rows of 64 bytes.
//
// They are written out because GCC's intrinsics do not tell the compiler that they touch memory.
#pragma once

#include "cpu/simd/vector.h"

namespace ktray::KTRAY_ISA::tmm {

// Shapes the registers while it lives: 0-3 take sums, 4-5 `depth` activations of 16 tokens, and 6-7 as many weights
// of 16 rows, a quad to a lane.
class Registers {
 public:
  KTRAY_INLINE explicit Registers(int depth) {
    Config config;
    for (int index = 0; index < 8; ++index) {
      config.row_bytes[index] = index / 2 == 2 ? depth : 64;
      config.rows[index] = index / 2 == 3 ? depth / 4 : 16;
    }
    asm volatile("ldtilecfg %0" : : "m"(config));
  }

  KTRAY_INLINE ~Registers() { asm volatile("tilerelease"); }

 private:
  struct alignas(64) Config {
    uint8_t palette[16] = {1};
    uint16_t row_bytes[16] = {};
    uint8_t rows[16] = {};
  };
};

template <int To>
KTRAY_INLINE void clear() {
  asm volatile("tilezero %%tmm%c0" : : "i"(To));
}

template <int To>
KTRAY_INLINE void load(const void* from, ptrdiff_t stride = 64) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(from), "r"(stride), "i"(To) : "memory");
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
