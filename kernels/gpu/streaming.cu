// Helps a GPU to compute experts that live in host memory.
#include "common.cuh"

namespace ktray {

constexpr int kLoadsInFlight = 4;

// A row of `SlotShape.targets` in ktray/experts/sources.py.
struct Target {
  u64 address, step, size;
};

// Copies experts from pinned memory into the first slots of a bank. A copy engine would be a little quicker, but it
// cannot be told from inside a graph what to copy. `pulled` is their number, and then the experts.
__global__ void pull_experts(const int* pulled, const u64* sources, const Target* targets, int parts) {
  const int threads = gridDim.x * blockDim.x, count = pulled[0];
  for (int rank = 0; rank < count; ++rank) {
    for (int part = 0; part < parts; ++part) {
      const Target target = targets[part];
      const uint4* from = reinterpret_cast<const uint4*>(sources[pulled[1 + rank] * parts + part]);
      uint4* to = reinterpret_cast<uint4*>(target.address + rank * target.step);
      const int size = target.size / sizeof(uint4);
      for (int first = blockIdx.x * blockDim.x + threadIdx.x; first < size; first += kLoadsInFlight * threads) {
        uint4 values[kLoadsInFlight];
#pragma unroll
        for (int i = 0; i < kLoadsInFlight; ++i) {
          if (first + i * threads < size) values[i] = __ldcs(from + first + i * threads);
        }
#pragma unroll
        for (int i = 0; i < kLoadsInFlight; ++i) {
          if (first + i * threads < size) to[first + i * threads] = values[i];
        }
      }
    }
  }
}

// It comes as an argument, because a copy would queue behind the experts' uploads.
struct Numbers {
  short of[512];
};

__global__ void renumber(int* choices, const int* ids, const __grid_constant__ Numbers numbers, int pairs) {
  const int pair = blockIdx.x * blockDim.x + threadIdx.x;
  if (pair < pairs) choices[pair] = numbers.of[ids[pair]];
}

}  // namespace ktray
