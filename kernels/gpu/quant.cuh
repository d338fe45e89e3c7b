// The weight types. Each is one function, `decode`, which expands the `unit`-th run of 16 values in a row.
// The result is a `Unit`, or, unless the type stores floats, `Levels` if the caller asks for those.
// The kernels are generic over it. A type is named as in ktray/weights/quant.py, without underscores.
//
// A matrix starts on a 16-byte boundary, so a block is as well aligned as its size allows.
#pragma once

#include "quant_floats.cuh"
#include "quant_grids.cuh"
#include "quant_k.cuh"
#include "quant_linear.cuh"
#include "quant_nibbles.cuh"
