// Types with blocks of 32 weights.
#include "cpu/simd/multiply.h"
#include "cpu/types/iq4_nl.h"
#include "cpu/types/mxfp4.h"
#include "cpu/types/q4_0.h"
#include "cpu/types/q4_1.h"
#include "cpu/types/q5_0.h"
#include "cpu/types/q5_1.h"
#include "cpu/types/q8_0.h"
#include "cpu/types/registry.h"

namespace ktray::KTRAY_ISA {

const TypeKernels* find_short_type(int id) { return find_among<Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, IQ4_NL, MXFP4>(id); }

}  // namespace ktray::KTRAY_ISA
