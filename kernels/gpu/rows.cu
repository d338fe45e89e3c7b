// Operations on one token's row at a time. The token is blockIdx.x, and strides count floats.
#include "inputs.cuh"
#include "quant.cuh"

namespace ktray {

template <class Type>
__global__ void embed(float* out, const u8* table, const int* tokens, int columns, int row_bytes, float scale) {
  take_turn();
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
    rms_norm(float* out, const float* x, int stride, const float* weight, int columns, float eps) {
  take_turn();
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
  take_turn();
  const int i = blockIdx.y * blockDim.x + threadIdx.x;
  if (i < columns) x[(i64)blockIdx.x * stride + i] += bias[i];
}

// Evaluates `x` once for all the tiles of a product on tensor cores. `out` is [tokens, heads, columns].
__global__ void __launch_bounds__(256) pack(uint2* out, const Inputs x, int heads, int columns, int to_halves) {
  take_turn();
  const int token = blockIdx.x;
  float factor = 1.f;
  if (x.norm) {
    float squares = 0.f;
    for (int column = 4 * threadIdx.x; column < columns; column += 4 * kQuads * blockDim.x) {
      Quads values;
      squares += x.load(token, 0, column, 4 * blockDim.x, columns, values);
    }
    factor = x.norm_factor(block_reduce(squares, Sum{}), columns);
  }
  // Heads are short, so each gets a warp.
  const int team = heads > 1 ? kWarp : blockDim.x;
  for (int head = threadIdx.x / team; head < heads; head += blockDim.x / team) {
    uint2* row = out + ((i64)token * heads + head) * (columns / 4);
    for (int column = threadIdx.x % team * 4; column < columns; column += 4 * kQuads * team) {
      Quads values;
      x.load(token, head, column, 4 * team, columns, values);
#pragma unroll
      for (int i = 0; i < kQuads; ++i) {
        if (column + 4 * team * i >= columns) break;
        const float4 v = {values[i].x * factor, values[i].y * factor, values[i].z * factor, values[i].w * factor};
        row[column / 4 + team * i] = to_halves ? uint2{saturate_to_halves(v.x, v.y), saturate_to_halves(v.z, v.w)}
                                               : uint2{round_to_bfloats(v.x, v.y), round_to_bfloats(v.z, v.w)};
      }
    }
  }
}

}  // namespace ktray
