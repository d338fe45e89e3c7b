// Products with a few tokens, in float32. `Job` says where the operands are, as `Product` does.
#pragma once

#include "quant.cuh"

namespace ktray {

constexpr int kRowsPerTeam = 4;  // an activation is four times the size of a quant or more, so it is reused
constexpr int kMostThreads = 256;

// A team of blockDim.x threads, a power of two, shares out the columns of four rows. Large teams keep every
// multiprocessor busy on a small matrix. Grid: (teams / blockDim.y, tokens / kTokens, heads).
template <class Type, int kTokens, class Job>
__device__ inline void gemv_block(const Job& p) {
  constexpr int kSums = kRowsPerTeam * kTokens;
  const int first_row = (blockIdx.x * blockDim.y + threadIdx.y) * kRowsPerTeam;
  const int first_token = blockIdx.y * kTokens;

  const u8* rows[kRowsPerTeam];
#pragma unroll
  for (int r = 0; r < kRowsPerTeam; ++r) rows[r] = p.weight_row(first_row + r);

  float sums[kSums] = {};  // [token][row]
#pragma unroll 1
  for (int unit = threadIdx.x; unit < p.columns / kUnit; unit += blockDim.x) {
    Unit w[kRowsPerTeam];
#pragma unroll
    for (int r = 0; r < kRowsPerTeam; ++r) Type::decode(rows[r], unit, w[r]);
#pragma unroll
    for (int t = 0; t < kTokens; ++t) {
      Unit x;
      F32::decode(reinterpret_cast<const u8*>(p.input(first_token + t)), unit, x);
#pragma unroll
      for (int i = 0; i < kUnit; ++i) {
#pragma unroll
        for (int r = 0; r < kRowsPerTeam; ++r) sums[t * kRowsPerTeam + r] += w[r][i] * x[i];
      }
    }
  }

  const int lanes = min((int)blockDim.x, kWarp);
#pragma unroll 1
  for (int step = lanes / 2; step > 0; step /= 2) {
#pragma unroll
    for (int s = 0; s < kSums; ++s) sums[s] += __shfl_xor_sync(kAllLanes, sums[s], step);
  }

  // Teams have at least eight threads.
  __shared__ float partial[kMostThreads / 8][kSums];
  const int warps = (blockDim.x + kWarp - 1) / kWarp;
  if (threadIdx.x % kWarp == 0) {
#pragma unroll
    for (int s = 0; s < kSums; ++s) partial[threadIdx.y * warps + threadIdx.x / kWarp][s] = sums[s];
  }
  __syncthreads();
#pragma unroll 1
  for (int s = threadIdx.x; s < kSums; s += blockDim.x) {
    float sum = 0.f;
#pragma unroll 1
    for (int warp = 0; warp < warps; ++warp) sum += partial[threadIdx.y * warps + warp][s];
    p.store(first_token + s / kRowsPerTeam, first_row + s % kRowsPerTeam, sum);
  }
}

}  // namespace ktray
