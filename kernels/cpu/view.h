// Activations as the kernels take them.
#pragma once

#include <cstddef>

namespace ktray {

// float32 [tokens, heads, columns] with contiguous columns. A matrix has one head.
struct View {
  float* data;
  int tokens, heads, columns;
  ptrdiff_t token_stride, head_stride;

  float* row(int token, int head = 0) const { return data + token * token_stride + head * head_stride; }
};

}  // namespace ktray
