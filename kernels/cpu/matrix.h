// A weight, read in place.
#pragma once

#include <algorithm>
#include <stdexcept>
#include <string>

#include "cpu/isa.h"

namespace ktray {

struct Matrix {
  Matrix(int type_id, const uint8_t* data, ptrdiff_t stride, int rows, int columns)
      : type(find_type(type_id)), data(data), stride(stride), rows(rows), columns(columns) {
    if (columns % type->block_size) {
      throw std::invalid_argument("rows of " + std::to_string(columns) + " weights are not a multiple of " +
                                  std::to_string(type->block_size));
    }
  }

  // Up to `count` rows from `first` on.
  Panel panel(int first, int count = kPanelRows) const {
    return {data + first * stride, stride, std::min(count, rows - first),
            columns / type->block_size * type->block_bytes};
  }

  const TypeKernels* type;
  const uint8_t* data;
  ptrdiff_t stride;
  int rows;
  int columns;

 private:
  static const TypeKernels* find_type(int id) {
    if (const TypeKernels* type = kernels().find_type(id)) return type;
    throw std::invalid_argument("no CPU kernel reads weights of type " + std::to_string(id));
  }
};

}  // namespace ktray
