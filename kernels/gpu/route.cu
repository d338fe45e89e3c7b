// Chooses each token's experts, by the rule in ktray/ops/routing.py.
#include "common.cuh"

namespace ktray {

constexpr int kMostExperts = 512;

// How many keys come before keys[index]. Ties go to the lower index, so no two places are the same.
__device__ inline int place_among(const u32* keys, int count, int index) {
  const u32 own = keys[index];
  int place = 0;
#pragma unroll 8
  for (int i = 0; i < count; ++i) place += keys[i] >= own + (i >= index);
  return place;
}

__device__ inline u32 group_key(const u32* keys, int size, int terms) {
  u32 best = 0, second = 0;
  for (int i = 0; i < size; ++i) {
    second = max(second, min(best, keys[i]));
    best = max(best, keys[i]);
  }
  return terms == 1 || size == 1 ? best : order_key(from_order_key(best) + from_order_key(second));
}

// A block for each token and a thread for each expert, rounded up to whole warps. Every expert finds its own
// place, which is quicker than top_k rounds of searching.
__global__ void __launch_bounds__(kMostExperts)
    route(int* chosen, float* weights, const float* logits, int stride, const float* bias, int experts, int top_k,
          int sigmoid, int normalise, float scale, int groups, int top_groups, int group_terms) {
  __shared__ u32 keys[kMostExperts], group_keys[kMostExperts];
  const int expert = threadIdx.x;
  const bool real = expert < experts;
  const float logit = real ? logits[(i64)blockIdx.x * stride + expert] : minus_infinity();
  const float offset = real && bias ? bias[expert] : 0.f;

  float score;
  if (sigmoid) {
    score = 1.f / (1.f + expf(-logit));
  } else {
    score = expf(logit - from_order_key(block_reduce(order_key(logit), Max{})));
    score /= block_reduce(score, Sum{});
  }
  keys[expert] = order_key(score + offset);
  __syncthreads();

  if (groups > 1) {
    const int size = experts / groups;
    if (expert < groups) group_keys[expert] = group_key(keys + expert * size, size, group_terms);
    __syncthreads();
    if (real && place_among(group_keys, groups, expert / size) >= top_groups) keys[expert] = 0;
    __syncthreads();
  }

  const int place = real ? place_among(keys, experts, expert) : top_k;
  // The small term keeps the weights finite when every sigmoid underflows.
  if (normalise) score /= block_reduce(place < top_k ? score : 0.f, Sum{}) + 1e-20f;
  if (place < top_k) {
    chosen[blockIdx.x * top_k + place] = expert;
    weights[blockIdx.x * top_k + place] = score * scale;
  }
}

}  // namespace ktray
