// Products with many tokens, on tensor cores. Weights are decoded one tile at a time into shared memory.
// `Job` says where the operands are, as `Product` does.
#pragma once

#include "quant.cuh"

namespace ktray {

// bfloat16 has the range that activations need. Only F16 weights, which it would round, use halves.
template <class Type>
struct Operands {
  static __device__ u32 pack(float first, float second) { return round_to_bfloats(first, second); }
  static __device__ void mma(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) { mma_bfloats(c, a, b0, b1); }
};

template <>
struct Operands<F16> {
  static __device__ u32 pack(float first, float second) { return saturate_to_halves(first, second); }
  static __device__ void mma(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) { mma_halves(c, a, b0, b1); }
};

constexpr int kThreads = 256;
constexpr int kDepth = 64;  // columns in a tile

// A tile's row, padded so that the eight rows of a matrix fall into different banks.
struct alignas(16) TileRow {
  u16 value[kDepth + 8];
};

// Both loaders give zeros past the last column.
template <class Type, int kTile, class Job>
__device__ inline void load_inputs(const Job& p, int first_token, int first_column, TileRow* tile) {
  constexpr int kPerRow = kDepth / 4;
  const int column = threadIdx.x % kPerRow * 4;
  const bool inside = first_column + column < p.columns;
#pragma unroll
  for (int pass = 0; pass < kTile * kPerRow / kThreads; ++pass) {
    const int row = (pass * kThreads + threadIdx.x) / kPerRow;
    const float4 x = read<float4>(p.input(first_token + row) + (inside ? first_column + column : 0));
    const uint2 packed = {Operands<Type>::pack(x.x, x.y), Operands<Type>::pack(x.z, x.w)};
    *reinterpret_cast<uint2*>(tile[row].value + column) = inside ? packed : uint2{};
  }
}

template <class Type, int kTile, class Job>
__device__ inline void load_weights(const Job& p, int first_row, int first_column, TileRow* tile) {
  constexpr int kPerRow = kDepth / kUnit;
  const int column = threadIdx.x % kPerRow * kUnit;
  const bool inside = first_column + column < p.columns;
#pragma unroll
  for (int pass = 0; pass < kTile * kPerRow / kThreads; ++pass) {
    const int row = (pass * kThreads + threadIdx.x) / kPerRow;
    Unit w;
    Type::decode(p.weight_row(first_row + row), inside ? (first_column + column) / kUnit : 0, w);
#pragma unroll
    for (int i = 0; i < kUnit; i += 8) {
      const uint4 packed = {Operands<Type>::pack(w[i], w[i + 1]), Operands<Type>::pack(w[i + 2], w[i + 3]),
                            Operands<Type>::pack(w[i + 4], w[i + 5]), Operands<Type>::pack(w[i + 6], w[i + 7])};
      *reinterpret_cast<uint4*>(tile[row].value + column + i) = inside ? packed : uint4{};
    }
  }
}

// A block computes kTile tokens by kTile rows, its warps in two by four. Two blocks share a multiprocessor, so
// that one loads while the other multiplies. Grid: (rows / kTile, tokens / kTile, heads).
template <class Type, int kTile, class Job>
__device__ inline void gemm_block(const Job& p) {
  constexpr int kTokenSteps = kTile / 2 / 16, kRowSteps = kTile / 4 / 16;
  __shared__ TileRow inputs[kTile], weights[kTile];
  const int first_token = blockIdx.y * kTile, first_row = blockIdx.x * kTile;
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  const int warp_token = warp / 4 * (kTile / 2), warp_row = warp % 4 * (kTile / 4);

  float sums[kTokenSteps][2 * kRowSteps][4] = {};
  for (int column = 0; column < p.columns; column += kDepth) {
    load_inputs<Type, kTile>(p, first_token, column, inputs);
    load_weights<Type, kTile>(p, first_row, column, weights);
    __syncthreads();
#pragma unroll
    for (int k = 0; k < kDepth; k += 16) {
      u32 b[kRowSteps][4];
#pragma unroll
      for (int n = 0; n < kRowSteps; ++n) {
        load_matrices(b[n], weights[warp_row + 16 * n + lane % 16].value + k + lane / 16 * 8);
      }
#pragma unroll
      for (int m = 0; m < kTokenSteps; ++m) {
        u32 a[4];
        load_matrices(a, inputs[warp_token + 16 * m + lane % 16].value + k + lane / 16 * 8);
#pragma unroll
        for (int n = 0; n < 2 * kRowSteps; ++n) {
          Operands<Type>::mma(sums[m][n], a, b[n / 2][n % 2], b[n / 2][n % 2 + 2]);
        }
      }
    }
    __syncthreads();
  }

#pragma unroll
  for (int m = 0; m < kTokenSteps; ++m) {
#pragma unroll
    for (int n = 0; n < 2 * kRowSteps; ++n) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        p.store(first_token + warp_token + 16 * m + lane / 4 + i / 2 * 8,
                first_row + warp_row + 8 * n + lane % 4 * 2 + i % 2, sums[m][n][i]);
      }
    }
  }
}

}  // namespace ktray
