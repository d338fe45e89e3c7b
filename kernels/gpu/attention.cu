// What comes before FlashInfer's kernels: norms, RoPE and the cache store.
#include "heads.cuh"

namespace ktray {

// Grid: (tokens, (heads + 2 kv_heads) / blockDim.y).
__global__ void gqa_store(u16* queries, const GqaStep step, int size, const Rope rope) {
  const auto [keys, values, qkv, q_norm, k_norm, slots, stride, heads, kv_heads, eps] = step;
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
  take_turn();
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

}  // namespace ktray
