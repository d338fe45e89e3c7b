// The weight types. A type names its GGUF id, the block it decodes to (FloatBlock or a QuantBlock) and the
// stored size of that block, and has a function that reads a Tile and fills the block or its streamed form.
#pragma once

#include "cpu/simd/multiply.h"
#include "cpu/types/floats.h"
#include "cpu/types/q4_k.h"
#include "cpu/types/q6_k.h"
#include "cpu/types/q8_0.h"

namespace ktray::KTRAY_ISA {

constexpr TypeKernels kTypes[] = {
    Product<F32>::kernels(),
    Product<F16>::kernels(),
    Product<BF16>::kernels(),
    Product<Q8_0>::kernels(),
    Product<Q4_K>::kernels(),
    Product<Q6_K>::kernels(),
};

}  // namespace ktray::KTRAY_ISA
