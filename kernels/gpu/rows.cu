// Operations on one token's row at a time. The token is blockIdx.x, and strides count floats.
#include "quant.cuh"

namespace ktray {

template <class Type>
__global__ void embed(float* out, const u8* table, const int* tokens, int columns, int row_bytes, float scale) {
  const u8* row = table + (i64)tokens[blockIdx.x] * row_bytes;
  out += (i64)blockIdx.x * columns;
  for (int unit = threadIdx.x; unit < columns / kUnit; unit += blockDim.x) {
    Unit values;
    Type::decode(row, unit, values);
#pragma unroll
    for (int i = 0; i < kUnit; ++i) out[unit * kUnit + i] = values[i] * scale;
  }
}

__global__ void __launch_bounds__(1024)
    rms_norm(float* __restrict__ out, const float* __restrict__ x, int stride, const float* __restrict__ weight,
             int columns, float eps) {
  x += (i64)blockIdx.x * stride;
  out += (i64)blockIdx.x * columns;
  float squares = 0.f;
#pragma unroll 4
  for (int i = threadIdx.x; i < columns; i += blockDim.x) squares += x[i] * x[i];
  const float factor = rsqrtf(block_reduce(squares, Sum{}) / columns + eps);
#pragma unroll 4
  for (int i = threadIdx.x; i < columns; i += blockDim.x) out[i] = x[i] * factor * weight[i];
}

// Grid: (tokens, columns / blockDim.x).
__global__ void add_bias(float* x, int stride, const float* bias, int columns) {
  const int i = blockIdx.y * blockDim.x + threadIdx.x;
  if (i < columns) x[(i64)blockIdx.x * stride + i] += bias[i];
}

// Grid: (tokens, columns / blockDim.x). `openness` may be null.
__global__ void swiglu(float* out, const float* x, int stride, const float* openness, int columns) {
  const int i = blockIdx.y * blockDim.x + threadIdx.x;
  if (i >= columns) return;
  x += (i64)blockIdx.x * stride;
  const float factor = openness ? 1.f / (1.f + expf(-openness[blockIdx.x])) : 1.f;
  out[(i64)blockIdx.x * columns + i] = x[i] / (1.f + expf(-x[i])) * x[columns + i] * factor;
}

}  // namespace ktray
