// The weight types. A type names its GGUF id, the block it decodes to (a FloatBlock or a QuantBlock) and the
// stored size of that block, and has a function that reads a Tile and fills the block or its streamed form.
//
// Each is listed in one of the .cpp files here, which are several only so that they compile in parallel.
#pragma once

#include "cpu/kernels.h"

namespace ktray::KTRAY_ISA {

const TypeKernels* find_float_type(int id);
const TypeKernels* find_short_type(int id);
const TypeKernels* find_long_type(int id);
const TypeKernels* find_grid_type(int id);

inline const TypeKernels* find_type(int id) {
  using Finder = const TypeKernels* (*)(int);
  constexpr Finder kFinders[] = {find_float_type, find_short_type, find_long_type, find_grid_type};
  for (const Finder find : kFinders) {
    if (const TypeKernels* type = find(id)) return type;
  }
  return nullptr;
}

}  // namespace ktray::KTRAY_ISA
