// What surrounds FlashInfer's kernels: norms, RoPE and the cache store before them, float32 after them.
// Only finite values are stored, so a stale slot times a zero probability is zero.
#include "common.cuh"

namespace ktray {

// Mirrored by `_Rope` in ktray/attention/flashinfer.py.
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

__device__ inline void store(u16* __restrict__ out, const Head& head, int size) {
#pragma unroll 4
  for (int i = threadIdx.x; i < size; i += kWarp) out[i] = saturate_to_half(head[i]);
}

// Channels beyond the pairs are stored as they are.
__device__ inline void store_rotated(u16* __restrict__ out, const Head& head, int size, const Rope& rope, int token) {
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

// Grid: (tokens, (heads + 2 kv_heads) / blockDim.y). The caches are [slots, kv_heads, head size].
__global__ void gqa_store(u16* queries, u16* keys, u16* values, const float* qkv, int stride, const float* q_norm,
                          const float* k_norm, float eps, const int* slots, int heads, int kv_heads, int size,
                          const Rope rope) {
  const int token = blockIdx.x, head = blockIdx.y * blockDim.y + threadIdx.y;
  if (head >= heads + 2 * kv_heads) return;
  const float* x = qkv + (i64)token * stride + head * size;
  const i64 cached = (i64)slots[token] * kv_heads + head - heads;
  if (head < heads) {
    store_rotated(queries + ((i64)token * heads + head) * size, normalised(x, size, q_norm, eps), size, rope, token);
  } else if (head < heads + kv_heads) {
    store_rotated(keys + cached * size, normalised(x, size, k_norm, eps), size, rope, token);
  } else {
    store(values + (cached - kv_heads) * size, plain(x), size);
  }
}

// Grid: (tokens, (heads + 1) / blockDim.y); the extra head is the token's cache entry. A query and an entry
// both hold the latent part, then the rotated part.
__global__ void mla_store(u16* queries, u16* cache, const float* q_latent, int latent_token_stride,
                          int latent_head_stride, const float* q_rope, int rope_token_stride,
                          int rope_head_stride, const float* kv, int kv_stride, const float* norm, float eps,
                          const int* slots, int heads, int rank, const Rope rope) {
  const int token = blockIdx.x, head = blockIdx.y * blockDim.y + threadIdx.y, size = rank + 2 * rope.pairs;
  if (head < heads) {
    u16* out = queries + ((i64)token * heads + head) * size;
    store(out, plain(q_latent + (i64)token * latent_token_stride + (i64)head * latent_head_stride), rank);
    store_rotated(out + rank, plain(q_rope + (i64)token * rope_token_stride + (i64)head * rope_head_stride),
                  size - rank, rope, token);
  } else if (head == heads) {
    const float* x = kv + (i64)token * kv_stride;
    u16* out = cache + (i64)slots[token] * size;
    store(out, normalised(x, rank, norm, eps), rank);
    store_rotated(out + rank, plain(x + rank), size - rank, rope, token);
  }
}

// A thread converts four values.
__global__ void widen(float4* out, const uint2* halves, int count) {
  const i64 i = (i64)blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= count) return;
  const uint2 h = halves[i];
  out[i] = {half_to_float((u16)h.x), half_to_float((u16)(h.x >> 16)), half_to_float((u16)h.y),
            half_to_float((u16)(h.y >> 16))};
}

}  // namespace ktray
