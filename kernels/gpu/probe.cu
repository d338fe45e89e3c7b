// Loops that do nothing but read or multiply, to measure a GPU's limits. They store a result so as not to be removed.
#include "common.cuh"

namespace ktray {

__global__ void probe_reads(u32* result, const uint4* data, int count, int passes) {
  u32 bits = 0;
  for (int pass = 0; pass < passes; ++pass) {
#pragma unroll 4
    for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) {
      const uint4 value = __ldcs(data + i);
      bits += value.x ^ value.y ^ value.z ^ value.w;
    }
  }
  if (bits == 1) *result = bits;
}

// Each warp does 8 * `rounds` products of 16 x 16 by 16 x 8.
__global__ void probe_products(float* result, int rounds) {
  const u32 pair = round_to_bfloats(0.37f + threadIdx.x, -0.61f * threadIdx.x);
  const u32 a[4] = {pair, pair ^ 0x8000u, pair ^ 0x35u, pair ^ 0x530000u};
  float sums[8][4] = {};
  for (int round = 0; round < rounds; ++round) {
#pragma unroll
    for (int i = 0; i < 8; ++i) mma_bfloats(sums[i], a, pair + i, pair - i);
  }
  float total = 0.f;
#pragma unroll
  for (int i = 0; i < 8; ++i) total += sums[i][0] + sums[i][1] + sums[i][2] + sums[i][3];
  if (total == 1.f) *result = total;
}

}  // namespace ktray
