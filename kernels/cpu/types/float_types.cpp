// Types that take float32 activations.
#include "cpu/simd/multiply.h"
#include "cpu/types/floats.h"
#include "cpu/types/fp8.h"
#include "cpu/types/registry.h"

namespace ktray::KTRAY_ISA {

const TypeKernels* find_float_type(int id) { return find_among<F32, F16, BF16, FP8>(id); }

}  // namespace ktray::KTRAY_ISA
