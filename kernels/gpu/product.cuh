// Describes a product with stored weights: y = scale x W^T, where W may depend on the head or on the token.
#pragma once

#include "inputs.cuh"

namespace ktray {

// Mirrored by `Product` in ktray/ops/cuda_linear.py.
struct Product {
  // Of one type and width, each [matrices, its rows, row_bytes]. W is their rows, one below the other.
  const u8 *first, *second, *third;
  float* y;  // [tokens, heads, rows]
  i64 y_stride;
  int second_start, third_start, rows, columns, row_bytes, tokens;
  int accumulate;  // add to y
  float scale;

  // Rows past the end repeat the last one, so that loads need no branches.
  __device__ const u8* weight_row(int matrix, int row) const {
    row = min(row, rows - 1);
    const u8* weight = row < second_start ? first : row < third_start ? second : third;
    const int start = row < second_start ? 0 : row < third_start ? second_start : third_start;
    const int end = row < second_start ? second_start : row < third_start ? third_start : rows;
    return weight + ((i64)matrix * (end - start) + row - start) * row_bytes;
  }

  __device__ float* result(int token, int row) const { return y + token * y_stride + (i64)blockIdx.z * rows + row; }
};

// Consecutive rows of y that share a matrix.
struct Run {
  int matrix, first, count;
};

// Which matrix a row of y uses, and which row of x. With null pointers they are the head's, blockIdx.z, and the row
// of the same number. Mirrored by `Selection` in ktray/ops/cuda_linear.py.
struct Selection {
  const int* choices;  // for gemv: row i uses matrix choices[i] - first, and is skipped unless that is below `count`
  const Run* runs;     // for gemm
  const int* sources;  // for gemm: the row of x for each row of y
  int first, count;
  int repeats;  // for gemv: how many consecutive rows of y share a row of x
};

}  // namespace ktray
