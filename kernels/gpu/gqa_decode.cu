// Grouped-query attention for one new token of each sequence, in one launch: norms, RoPE, the cache store, the
// attention itself and the merge of a context that several blocks shared.
//
// A warp takes a page at a time, on tensor cores, and loads its operands straight from the cache: a product's
// channels may come in any order, as long as both operands agree on it.
#include "heads.cuh"

namespace ktray {

constexpr int kHeads = 8;                 // queries of a block, which share their keys and values
constexpr int kWarps = kHeads + 2;        // one prepares each query, and two the new key and value
constexpr int kPagesAhead = 2;            // how far prefetches run ahead of a warp
constexpr int kFewestPages = 2 * kWarps;  // of a block, since a second round is quicker than a merge

// Mirrored by `_Contexts` in ktray/attention/gpu.py.
struct Contexts {
  const int *lengths, *page_offsets, *pages;
  float* partial;  // [sequences, heads, gridDim.x, head size + 1]
  u32* arrivals;   // [sequences, gridDim.y]
  float scale;
};

// A warp's softmax and its weighted sum of values, so far. Scores are in powers of two. A lane's `team` is the
// query of `largest` and `total`, and its `member` stands for the two queries in `sums`.
template <int kSize>
struct Attending {
  const int team = threadIdx.x / 4, member = threadIdx.x % 4;
  float largest = minus_infinity(), total = 0.f;
  float sums[kSize / 16][4] = {};

  // The first `count` tokens of a page count. `stride` is from one token to the next.
  __device__ void add_page(const u16* query, const u16* keys, const u16* values, int stride, int count, float scale) {
    uint4 k[2][kSize / 32], v[4][kSize / 64];
#pragma unroll
    for (int i = 0; i < 2 * kSize / 32; ++i) {
      k[i % 2][i / 2] = read<uint4>(keys + (team + i % 2 * 8) * stride + i / 2 * 32 + member * 8);
    }
#pragma unroll
    for (int i = 0; i < 4 * kSize / 64; ++i) {
      v[i % 4][i / 4] = read<uint4>(values + token_of(i % 4) * stride + i / 4 * 64 + team * 8);
    }

    float products[2][4] = {};
#pragma unroll
    for (int i = 0; i < kSize / 32; ++i) {
      const uint4 q = read<uint4>(query + i * 32 + member * 8);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        mma_halves(products[half], {q.x, 0, q.y, 0}, k[half][i].x, k[half][i].y);
        mma_halves(products[half], {q.z, 0, q.w, 0}, k[half][i].z, k[half][i].w);
      }
    }

    float scores[4], top = largest;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      scores[i] = token_of(i) < count ? products[i / 2][i % 2] * scale : minus_infinity();
      top = fmaxf(top, scores[i]);
    }
    top = quad_reduce(top, Max{});
    const float fade = exp2f(largest - top);
    const u32 early = round_to_halves(exp2f(scores[0] - top), exp2f(scores[1] - top));
    const u32 late = round_to_halves(exp2f(scores[2] - top), exp2f(scores[3] - top));
    largest = top;
    total = total * fade + both(early) + both(late);

    const float fades[2] = {of_query(fade, 0), of_query(fade, 1)};
#pragma unroll
    for (int j = 0; j < kSize / 16; ++j) {
      u32 w[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint4 words = v[i][j / 4];
        w[i] = j % 4 == 0 ? words.x : j % 4 == 1 ? words.y : j % 4 == 2 ? words.z : words.w;
        sums[j][i] *= fades[i % 2];
      }
      const u32 transposed[4] = {__byte_perm(w[0], w[1], 0x5410), __byte_perm(w[0], w[1], 0x7632),
                                 __byte_perm(w[2], w[3], 0x5410), __byte_perm(w[2], w[3], 0x7632)};
      mma_halves(sums[j], transposed, early, late);
    }
  }

  // Each query's mean value, and the logarithm of its weight.
  __device__ void finish(u16 (&means)[kHeads][kSize + 8], float (&weights)[kHeads]) {
    total = quad_reduce(total, Sum{});
    if (member == 0) weights[team] = largest + log2f(total);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float share = of_query(total > 0.f ? 1.f / total : 0.f, i);
#pragma unroll
      for (int j = 0; j < kSize / 16; ++j) {
        u16* out = means[2 * member + i] + j / 4 * 64 + team * 8 + j % 4 * 2;
        *reinterpret_cast<u32*>(out) = saturate_to_halves(sums[j][i] * share, sums[j][i + 2] * share);
      }
    }
  }

 private:
  __device__ int token_of(int i) const { return 2 * member + i % 2 + i / 2 * 8; }

  __device__ float of_query(float value, int i) const { return __shfl_sync(kAllLanes, value, 4 * (2 * member + i)); }

  static __device__ float both(u32 halves) { return half_to_float((u16)halves) + half_to_float((u16)(halves >> 16)); }
};

// Lane i has the logarithm of part i's weight, or -inf. Sets `merged`, whose entry j is channel lane + 32 j, to the
// weighted mean of `part(i, channel)`, and returns the logarithm of the whole weight.
template <int kPerLane, class Part>
__device__ inline float merge(float weight, int parts, Part part, float (&merged)[kPerLane]) {
  const float top = warp_reduce(weight, Max{}), relative = exp2f(weight - top), total = warp_reduce(relative, Sum{});
  const float share = relative / total;
#pragma unroll
  for (int j = 0; j < kPerLane; ++j) merged[j] = 0.f;
#pragma unroll 4
  for (int i = 0; i < parts; ++i) {
    const float factor = __shfl_sync(kAllLanes, share, i);
#pragma unroll
    for (int j = 0; j < kPerLane; ++j) merged[j] += factor * part(i, threadIdx.x + kWarp * j);
  }
  return top + log2f(total);
}

// Grid: (up to 32 blocks that may share a context, kv_heads times the blocks that a group's queries need, sequences).
// Block: (32, kWarps). `out` is [sequences, heads, kSize].
template <int kSize>
__global__ void __launch_bounds__(kWarp * kWarps)
    gqa_decode(u16* out, const GqaStep step, const Contexts contexts, const Rope rope) {
  __shared__ alignas(16) u16 queries[kHeads][kSize + 32], means[kWarps][kHeads][kSize + 8];
  __shared__ float weights[kWarps][kHeads];
  const int sequence = blockIdx.z, warp = threadIdx.y, lane = threadIdx.x;
  const int group = step.heads / step.kv_heads, blocks_per_group = gridDim.y / step.kv_heads;
  const int kv_head = blockIdx.y / blocks_per_group, in_group = blockIdx.y % blocks_per_group * kHeads + warp;
  const int head = kv_head * group + min(in_group, group - 1), stride = step.kv_heads * kSize;

  admit_next();
  const int length = contexts.lengths[sequence], pages = (length + kPage - 1) / kPage;
  const int* table = contexts.pages + contexts.page_offsets[sequence];
  const i64 slot = step.slots[sequence];
  const int blocks = min((int)gridDim.x, (pages + kFewestPages - 1) / kFewestPages);
  if (blockIdx.x >= blocks) return;

  const int first_page = blockIdx.x * kWarps + warp, page_step = blocks * kWarps;
  const auto start_of = [&](int page) { return (i64)table[page] * kPage * stride + kv_head * kSize; };
  const auto prefetch_page = [&](int page) {
    if (page >= pages) return;
    const i64 start = start_of(page) + lane / 2 * stride + lane % 2 * 16;
#pragma unroll
    for (int i = 0; i < kSize; i += 32) prefetch(step.keys + start + i), prefetch(step.values + start + i);
  };
#pragma unroll
  for (int i = 0; i < kPagesAhead; ++i) prefetch_page(first_page + i * page_step);
  const float* norm = warp < kHeads ? step.q_norm : step.k_norm;
  if (norm && 8 * lane < kSize) prefetch(norm + 8 * lane);
  await_previous();

  // The new token is on the last page, which only one of the blocks that share a context reads.
  const float* qkv = step.qkv + (i64)sequence * step.stride;
  if (warp < kHeads || (pages - 1) / kWarps % blocks == blockIdx.x) {
    const i64 cached = slot * stride + kv_head * kSize;
    if (warp <= kHeads) {
      const float* x = qkv + (warp < kHeads ? head : step.heads + kv_head) * kSize;
      u16* to = warp < kHeads ? queries[warp] : step.keys + cached;
      store_rotated(to, normalised(x, kSize, norm, step.eps), kSize, rope, sequence);
    } else {
      store(step.values + cached, plain(qkv + (step.heads + step.kv_heads + kv_head) * kSize), kSize);
    }
  }
  __syncthreads();

  Attending<kSize> attending;
#pragma unroll 1
  for (int page = first_page; page < pages; page += page_step) {
    const i64 start = start_of(page);
    prefetch_page(page + kPagesAhead * page_step);
    attending.add_page(queries[lane / 4], step.keys + start, step.values + start, stride, length - page * kPage,
                       contexts.scale * 1.44269504f);
  }
  attending.finish(means[warp], weights[warp]);
  __syncthreads();

  // From here on, a warp has one query.
  const bool real = warp < kHeads && in_group < group;
  const i64 query = (i64)sequence * step.heads + head;
  float* partial = contexts.partial + query * gridDim.x * (kSize + 1);
  float merged[kSize / kWarp];
  if (real) {
    const auto of_warp = [&](int i, int channel) { return half_to_float(means[i][warp][channel]); };
    const float weight = merge(lane < kWarps ? weights[lane][warp] : minus_infinity(), kWarps, of_warp, merged);
    if (blocks > 1) {
      float* own = partial + blockIdx.x * (kSize + 1);
#pragma unroll
      for (int j = 0; j < kSize / kWarp; ++j) own[lane + kWarp * j] = merged[j];
      if (lane == 0) own[kSize] = weight;
    }
  }
  if (blocks > 1 && !arrives_last(contexts.arrivals + sequence * gridDim.y + blockIdx.y, blocks)) return;
  if (!real) return;
  if (blocks > 1) {
    const auto of_block = [&](int i, int channel) { return __ldcg(partial + i * (kSize + 1) + channel); };
    merge(lane < blocks ? of_block(lane, kSize) : minus_infinity(), blocks, of_block, merged);
  }
#pragma unroll
  for (int j = 0; j < kSize / kWarp; ++j) out[query * kSize + lane + kWarp * j] = saturate_to_half(merged[j]);
}

}  // namespace ktray
