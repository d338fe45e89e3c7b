// Products with stored weights: y = scale x W^T, for head blockIdx.z.
#include "gemm.cuh"
#include "gemv.cuh"

namespace ktray {

// Mirrored by `_Product` in ktray/ops/cuda_linear.py. Strides count floats.
struct Product {
  const u8* weights[3];  // of one type and width; W is their rows, one below the other
  const float* x;        // [tokens, heads, columns], in rows aligned to 16 bytes
  float* y;              // [tokens, heads, rows]
  i64 x_token_stride, x_head_stride, y_token_stride;
  int starts[2];  // the rows of W at which the second and the third weight start
  int rows, columns, row_bytes, tokens;
  int accumulate;  // add to y
  float scale;

  // Rows and tokens past the end repeat the last one, so that loads need no branches.
  __device__ const u8* weight_row(int row) const {
    row = min(row, rows - 1);
    const u8* weight = row < starts[0] ? weights[0] : row < starts[1] ? weights[1] : weights[2];
    const int start = row < starts[0] ? 0 : row < starts[1] ? starts[0] : starts[1];
    return weight + ((i64)blockIdx.z * rows + row - start) * row_bytes;
  }

  __device__ const float* input(int token) const {
    return x + min(token, tokens - 1) * x_token_stride + blockIdx.z * x_head_stride;
  }

  __device__ void store(int token, int row, float sum) const {
    if (token >= tokens || row >= rows) return;
    float* out = y + token * y_token_stride + (i64)blockIdx.z * rows + row;
    *out = accumulate ? fmaf(sum, scale, *out) : sum * scale;
  }
};

template <class Type, int kTokens>
__global__ void __launch_bounds__(kMostThreads) gemv(const Product p) {
  gemv_block<Type, kTokens>(p);
}

template <class Type, int kTile>
__global__ void __launch_bounds__(kThreads, 2) gemm(const Product p) {
  gemm_block<Type, kTile>(p);
}

}  // namespace ktray
