// Who serves each expert that a captured step has chosen: the GPU's cache, the GPU after pulling it from host
// memory, or the shards.
#pragma once

#include "common.cuh"

namespace ktray {

constexpr int kDivisionThreads = 1024;  // more than there are experts

// Mirrored by `Server` in ktray/experts/gpu/captured.py.
enum Server : int { kNobody, kShards, kLink, kCache };

// Mirrored by `_Division` there.
struct Division {
  const short* slots;  // [experts]: in the cache, or -1
  const short* pulls;  // [experts + 1]: how many to pull, by the number that the cache misses
  int* choices;        // [tokens, top_k]: a slot of the cache, or cache_size + the rank of a pull, or -1
  int* pulled;         // how many experts are to be pulled, and then which
  u16* uses;           // [experts], in host memory: tokens + 256 * server
  int experts, cache_size;
};

// One thread's expert.
struct Share {
  int tokens, server, rank;
  int pulls, for_shards;  // how many experts of the layer
};

// For one block, with a thread for each expert. Fills `numbers`, in shared memory, with the experts' choices.
__device__ inline Share divide(const Division& d, const int* ids, int pairs, int* numbers) {
  __shared__ int counts[kDivisionThreads], pulls[kDivisionThreads], missed_by_warp[kWarp];
  const int expert = threadIdx.x, warp = expert / kWarp, lane = expert % kWarp;
  const int slot = expert < d.experts ? d.slots[expert] : -1;
  const int first_id = threadIdx.x < pairs ? ids[threadIdx.x] : -1;
  pulls[expert] = expert <= d.experts ? d.pulls[expert] : 0;
  counts[expert] = 0;
  __syncthreads();
  if (first_id >= 0) atomicAdd(&counts[first_id], 1);
  for (int pair = threadIdx.x + kDivisionThreads; pair < pairs; pair += kDivisionThreads) {
    atomicAdd(&counts[ids[pair]], 1);
  }
  __syncthreads();

  const int tokens = counts[expert];
  const bool missed = tokens && slot < 0;
  const u32 ballot = __ballot_sync(kAllLanes, missed);
  if (lane == 0) missed_by_warp[warp] = __popc(ballot);
  const int misses = __syncthreads_count(missed);
  const int rank = warp_reduce(lane < warp ? missed_by_warp[lane] : 0, Sum{}) + __popc(ballot & ((1u << lane) - 1));
  const int server = !tokens ? kNobody : !missed ? kCache : rank < pulls[misses] ? kLink : kShards;
  numbers[expert] = server == kLink ? d.cache_size + rank : slot;
  __syncthreads();
  return {tokens, server, rank, pulls[misses], misses - pulls[misses]};
}

__device__ inline void report(const Division& d, const Share& share, const int* ids, int pairs, const int* numbers) {
  for (int pair = threadIdx.x; pair < pairs; pair += kDivisionThreads) d.choices[pair] = numbers[ids[pair]];
  if (threadIdx.x == 0) d.pulled[0] = share.pulls;
  if (share.server == kLink) d.pulled[1 + share.rank] = threadIdx.x;
  if (threadIdx.x < d.experts) d.uses[threadIdx.x] = share.tokens + 256 * share.server;
}

}  // namespace ktray
