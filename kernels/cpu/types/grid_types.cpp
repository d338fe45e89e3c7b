// Types with blocks of 256 weights, and an index into a grid for every four or eight.
#include "cpu/simd/multiply.h"
#include "cpu/types/iq1_m.h"
#include "cpu/types/iq1_s.h"
#include "cpu/types/iq2_s.h"
#include "cpu/types/iq2_xs.h"
#include "cpu/types/iq2_xxs.h"
#include "cpu/types/iq3_s.h"
#include "cpu/types/iq3_xxs.h"
#include "cpu/types/registry.h"

namespace ktray::KTRAY_ISA {

const TypeKernels* find_grid_type(int id) {
  return find_among<IQ1_S, IQ1_M, IQ2_XXS, IQ2_XS, IQ2_S, IQ3_XXS, IQ3_S>(id);
}

}  // namespace ktray::KTRAY_ISA
