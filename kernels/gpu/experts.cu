// What surrounds the products of routed experts. A pair is a token and one of its choices, and counts only if that
// falls in the bank: `slots` experts, from choice `first`. Each pair has a place, which is its row in every
// intermediate result. Unsorted, that is its own number.
#include "product.cuh"

namespace ktray {

// Twice the experts that a layer may have. A bank can have far more slots, so those in use are found by hashing.
constexpr int kEntries = 1024;
constexpr int kFree = -1;

__device__ inline int entry_of(int* keys, int slot) {
  for (int entry = slot % kEntries;; entry = (entry + 1) % kEntries) {
    int key = keys[entry];
    if (key == kFree) key = atomicCAS(&keys[entry], kFree, slot);
    if (key == slot || key == kFree) return entry;
  }
}

// Gives each slot's pairs consecutive places, in runs of up to `length`. Runs that are not needed are left empty.
// The order varies, but no product depends on its place. One block of kEntries threads.
__global__ void __launch_bounds__(kEntries) sort_pairs(Run* runs, int* places, int* sources, const int* choices,
                                                       int pairs, int top_k, int first, int slots, int length,
                                                       int run_count) {
  __shared__ int keys[kEntries], next[kEntries], places_taken, runs_taken;
  keys[threadIdx.x] = kFree;
  next[threadIdx.x] = 0;
  if (threadIdx.x == 0) places_taken = runs_taken = 0;
  take_turn();
  __syncthreads();
  for (int pair = threadIdx.x; pair < pairs; pair += kEntries) {
    const u32 slot = choices[pair] - first;
    if (slot < slots) atomicAdd(&next[entry_of(keys, slot)], 1);
  }
  __syncthreads();
  if (const int count = next[threadIdx.x]) {
    const int place = next[threadIdx.x] = atomicAdd(&places_taken, count);
    int run = atomicAdd(&runs_taken, (count + length - 1) / length);
    for (int done = 0; done < count; done += length) {
      runs[run++] = {keys[threadIdx.x], place + done, min(length, count - done)};
    }
  }
  __syncthreads();
  for (int run = runs_taken + threadIdx.x; run < run_count; run += kEntries) runs[run] = {0, 0, 0};
  for (int pair = threadIdx.x; pair < pairs; pair += kEntries) {
    const u32 slot = choices[pair] - first;
    if (slot >= slots) continue;
    const int place = atomicAdd(&next[entry_of(keys, slot)], 1);
    places[pair] = place;
    sources[place] = pair / top_k;
  }
}

constexpr int kChoicesAtOnce = 8;

// Adds each token's weighted results in the order of its choices. `places` is null if the pairs are not sorted.
// Grid: (tokens, any number of blocks to share a token's columns).
__global__ void __launch_bounds__(256)
    add_results(float* residual, int stride, const float4* results, const int* places, const int* choices,
                const float* weights, int top_k, int first, int slots, int hidden) {
  take_turn();
  float4* out = reinterpret_cast<float4*>(residual + (i64)blockIdx.x * stride);
  for (int done = 0; done < top_k; done += kChoicesAtOnce) {
    int place[kChoicesAtOnce];
    float weight[kChoicesAtOnce];
    bool any = false;
#pragma unroll
    for (int i = 0; i < kChoicesAtOnce; ++i) {
      const int pair = blockIdx.x * top_k + min(done + i, top_k - 1), sorted = places ? places[pair] : pair;
      const bool counts = (u32)(choices[pair] - first) < slots && done + i < top_k;
      const float given = weights[pair];
      place[i] = counts ? sorted : -1;
      weight[i] = counts ? given : 0.f;
      any |= counts;
    }
    if (!any) continue;
    for (int quad = blockIdx.y * blockDim.x + threadIdx.x; quad < hidden / 4; quad += gridDim.y * blockDim.x) {
      float4 parts[kChoicesAtOnce], sum = {};
#pragma unroll
      for (int i = 0; i < kChoicesAtOnce; ++i) {
        parts[i] = place[i] >= 0 ? results[(i64)place[i] * (hidden / 4) + quad] : float4{};
      }
      const float4 before = out[quad];
#pragma unroll
      for (int i = 0; i < kChoicesAtOnce; ++i) {
        const float w = weight[i];
        sum = {sum.x + w * parts[i].x, sum.y + w * parts[i].y, sum.z + w * parts[i].z, sum.w + w * parts[i].w};
      }
      out[quad] = {before.x + sum.x, before.y + sum.y, before.z + sum.z, before.w + sum.w};
    }
  }
}

}  // namespace ktray
