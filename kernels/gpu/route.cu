// Chooses each token's experts, by the rule in ktray/ops/routing.py.
#include "common.cuh"

namespace ktray {

constexpr int kMostExperts = 512;

// How many keys come before keys[index]. Ties go to the lower index, so no two places are the same.
__device__ inline int place_among(const u32* keys, int count, int index) {
  const u32 own = keys[index];
  int place = 0;
#pragma unroll 16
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

// Mirrored by `_Rule` in ktray/ops/cuda_route.py.
struct Rule {
  const float* bias;
  int experts, top_k, sigmoid, normalise, groups, top_groups, group_terms;
  float scale;
};

// Run by a block of whole warps, with a thread for each expert at least. Every expert finds its own place, which is
// quicker than top_k rounds of searching.
__device__ inline void route_token(int* chosen, float* weights, const float* logits, const Rule& rule) {
  const auto [bias, experts, top_k, sigmoid, normalise, groups, top_groups, group_terms, scale] = rule;
  __shared__ u32 keys[kMostExperts], group_keys[kMostExperts];
  const int expert = threadIdx.x;
  const bool real = expert < experts;
  const float logit = real ? __ldcg(logits + expert) : minus_infinity();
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
    chosen[place] = expert;
    weights[place] = score * scale;
  }
}

// A block for each token.
__global__ void __launch_bounds__(kMostExperts)
    route(int* chosen, float* weights, const float* logits, int stride, const Rule rule) {
  take_turn();
  const i64 token = blockIdx.x;
  route_token(chosen + token * rule.top_k, weights + token * rule.top_k, logits + token * stride, rule);
}

constexpr int kExpertsPerBlock = 2;

// The norm, the router's product and the choice in one launch, for a few tokens. The block that finishes a token's
// logits chooses its experts. Grid: (experts / kExpertsPerBlock, tokens).
__global__ void __launch_bounds__(kMostExperts)
    norm_route(float4* normalised, int* chosen, float* weights, float* logits, u32* arrivals, const float* input,
               int stride, const float4* norm, float eps, const float4* router, int columns, const Rule rule) {
  constexpr int kSums = kExpertsPerBlock + 1;  // the last is of squares
  __shared__ float partial[kMostExperts / kWarp][kSums];
  const int token = blockIdx.y, first = blockIdx.x * kExpertsPerBlock, quads = columns / 4;
  const float4* x = reinterpret_cast<const float4*>(input + (i64)token * stride);

  admit_next();
  const float4* rows[kExpertsPerBlock];
#pragma unroll
  for (int r = 0; r < kExpertsPerBlock; ++r) {
    rows[r] = router + (i64)min(first + r, rule.experts - 1) * quads;
    for (int i = 2 * threadIdx.x; i < quads; i += 2 * blockDim.x) prefetch(rows[r] + i);
  }
  if (blockIdx.x == 0) {
    for (int i = 2 * threadIdx.x; i < quads; i += 2 * blockDim.x) prefetch(norm + i);
    if (rule.bias && threadIdx.x < rule.experts) prefetch(rule.bias + threadIdx.x);
  }
  await_previous();

  float sums[kSums] = {};
#pragma unroll 2
  for (int i = threadIdx.x; i < quads; i += blockDim.x) {
    const float4 value = x[i], weighted = times(value, norm[i]);
#pragma unroll
    for (int r = 0; r < kExpertsPerBlock; ++r) sums[r] += dot(weighted, rows[r][i]);
    sums[kExpertsPerBlock] += dot(value, value);
  }
  const int lane = threadIdx.x % kWarp;
#pragma unroll
  for (int s = 0; s < kSums; ++s) {
    sums[s] = warp_reduce(sums[s], Sum{});
    if (lane == 0) partial[threadIdx.x / kWarp][s] = sums[s];
  }
  __syncthreads();
#pragma unroll
  for (int s = 0; s < kSums; ++s) sums[s] = warp_reduce(lane < blockDim.x / kWarp ? partial[lane][s] : 0.f, Sum{});

  const float factor = rsqrtf(sums[kExpertsPerBlock] / columns + eps);
  logits += token * rule.experts;
#pragma unroll
  for (int r = 0; r < kExpertsPerBlock; ++r) {
    if (threadIdx.x == 0 && first + r < rule.experts) logits[first + r] = sums[r] * factor;
  }
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < quads; i += gridDim.x * blockDim.x) {
    normalised[token * quads + i] = times(times(x[i], {factor, factor, factor, factor}), norm[i]);
  }
  if (arrives_last(arrivals + token, gridDim.x)) {
    route_token(chosen + token * rule.top_k, weights + token * rule.top_k, logits, rule);
  }
}

}  // namespace ktray
