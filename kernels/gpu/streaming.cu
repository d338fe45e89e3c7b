// Helps a GPU to compute experts that live in host memory.
#include "common.cuh"

namespace ktray {

constexpr int kBytesInFlight = 64;  // of a thread

// A row of `SlotShape.targets` in ktray/experts/sources.py.
struct Target {
  u64 address, step, size;
};

template <class Word>
__device__ inline void copy_with_grid(u64 to_address, u64 from_address, u64 bytes) {
  const Word* from = reinterpret_cast<const Word*>(from_address);
  Word* to = reinterpret_cast<Word*>(to_address);
  constexpr int kLoads = kBytesInFlight / sizeof(Word);
  const int threads = gridDim.x * blockDim.x, size = bytes / sizeof(Word);
  for (int first = blockIdx.x * blockDim.x + threadIdx.x; first < size; first += kLoads * threads) {
    Word values[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      if (first + i * threads < size) values[i] = __ldcs(from + first + i * threads);
    }
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      if (first + i * threads < size) to[first + i * threads] = values[i];
    }
  }
}

// Copies experts from pinned memory into the first slots of a bank. A copy engine would be a little quicker, but it
// cannot be told from inside a graph what to copy. `pulled` is their number, and then the experts.
__global__ void pull_experts(const int* pulled, const u64* sources, const Target* targets, int parts) {
  const int count = pulled[0];
  for (int rank = 0; rank < count; ++rank) {
    for (int part = 0; part < parts; ++part) {
      const Target target = targets[part];
      const u64 from = sources[pulled[1 + rank] * parts + part], to = target.address + rank * target.step;
      if (from % sizeof(uint4)) copy_with_grid<uint2>(to, from, target.size);  // safetensors align to 8 bytes
      else copy_with_grid<uint4>(to, from, target.size);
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
