// Norms, RoPE and the conversion to halves, of one attention head.
// Only finite values are stored, so a stale slot of the cache times a zero probability is zero.
#pragma once

#include "common.cuh"

namespace ktray {

constexpr int kPage = 16;                   // tokens
constexpr int kRank = 512, kRopeSize = 64;  // of latent attention

// Mirrored by `_Rope` in ktray/attention/gpu.py.
struct Rope {
  const float* frequencies;
  const int* positions;
  int pairs, interleaved;
  float magnitude;
};

// These helpers are run by one warp on one head: the block's x dimension is the lane.

// A head's values, RMS-normalised if there is a weight.
struct Head {
  const float* x;
  const float* weight;
  float factor;

  __device__ float operator[](int i) const { return weight ? x[i] * factor * weight[i] : x[i]; }
};

__device__ inline Head plain(const float* x) { return {x, nullptr, 1.f}; }

__device__ inline Head normalised(const float* x, int size, const float* weight, float eps) {
  if (!weight) return plain(x);
  float squares = 0.f;
#pragma unroll 4
  for (int i = threadIdx.x; i < size; i += kWarp) squares += x[i] * x[i];
  return {x, weight, rsqrtf(warp_reduce(squares, Sum{}) / size + eps)};
}

__device__ inline void store(u16* out, const Head& head, int size) {
#pragma unroll 4
  for (int i = threadIdx.x; i < size; i += kWarp) out[i] = saturate_to_half(head[i]);
}

// Channels beyond the pairs are stored as they are.
__device__ inline void store_rotated(u16* out, const Head& head, int size, const Rope& rope, int token) {
  for (int i = 2 * rope.pairs + threadIdx.x; i < size; i += kWarp) out[i] = saturate_to_half(head[i]);
  const float position = (float)rope.positions[token];
  for (int pair = threadIdx.x; pair < rope.pairs; pair += kWarp) {
    const int first = rope.interleaved ? 2 * pair : pair;
    const int second = rope.interleaved ? first + 1 : first + rope.pairs;
    const float a = head[first] * rope.magnitude, b = head[second] * rope.magnitude;
    float sine, cosine;
    sincosf(position * rope.frequencies[pair], &sine, &cosine);
    out[first] = saturate_to_half(a * cosine - b * sine);
    out[second] = saturate_to_half(a * sine + b * cosine);
  }
}

// The values that `store_rotated` rounds, a channel at a time.
struct Rotated {
  Head head;
  Rope rope;
  int token;

  __device__ float operator[](int i) const {
    if (i >= 2 * rope.pairs) return head[i];
    const int pair = rope.interleaved ? i / 2 : i % rope.pairs, first = rope.interleaved ? 2 * pair : pair;
    const float a = head[first] * rope.magnitude;
    const float b = head[first + (rope.interleaved ? 1 : rope.pairs)] * rope.magnitude;
    float sine, cosine;
    sincosf((float)rope.positions[token] * rope.frequencies[pair], &sine, &cosine);
    return i == first ? a * cosine - b * sine : a * sine + b * cosine;
  }
};

// Mirrored by `_GqaStep` in ktray/attention/gpu.py.
struct GqaStep {
  u16 *keys, *values;  // the caches, each [slots, kv_heads, head size]
  const float* qkv;
  const float *q_norm, *k_norm;
  const int* slots;
  int stride, heads, kv_heads;
  float eps;
};

}  // namespace ktray
