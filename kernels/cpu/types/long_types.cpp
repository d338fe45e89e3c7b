// Types with blocks of 256 weights, and a code for each.
#include "cpu/simd/multiply.h"
#include "cpu/types/iq4_xs.h"
#include "cpu/types/q2_k.h"
#include "cpu/types/q3_k.h"
#include "cpu/types/q4_k.h"
#include "cpu/types/q5_k.h"
#include "cpu/types/q6_k.h"
#include "cpu/types/registry.h"

namespace ktray::KTRAY_ISA {

const TypeKernels* find_long_type(int id) { return find_among<Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ4_XS>(id); }

}  // namespace ktray::KTRAY_ISA
