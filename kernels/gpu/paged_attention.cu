// Causal attention over the paged cache, for new tokens of any number: grouped-query, and latent in its absorbed form.
//
// A block has some rows, which are pairs of a token and a head that read the same keys, and a share of their context.
// It works on one tile of that share while the next is on its way.
#include "page_tiles.cuh"
#include "softmax.cuh"

namespace ktray {

// Mirrored by `_Work` in ktray/attention/paged.py.
struct Work {
  const int *query_offsets, *page_offsets, *lengths, *pages;
  // Each [sequences + 1], and running totals: of blocks, of the tokens whose contexts are shared out, and of those
  // tokens times their shares.
  const int *block_offsets, *merge_offsets, *part_offsets;
  u16* part_means;      // [parts, heads, value size]
  float* part_weights;  // [parts, heads]
  int sequences, heads, kv_heads;
  float scale;
};

// The last sequence whose offset is at most `index`.
__device__ inline int sequence_at(const int* offsets, int sequences, int index) {
  int low = 0;
  for (int high = sequences; high - low > 1;) {
    const int middle = (low + high) / 2;
    (offsets[middle] <= index ? low : high) = middle;
  }
  return low;
}

// Grid: at least the blocks of all sequences, times kv_heads. `queries` and `out` are [tokens, heads, channels].
template <class Tiles>
__global__ void __launch_bounds__(Tiles::kThreads)
    attend_pages(u16* out, const u16* queries, u8* keys, u8* values, const Work work) {
  constexpr int kRows = Softmax<Tiles>::kRows, kTokens = Tiles::kTokens;
  const int item = blockIdx.x / work.kv_heads, kv_head = blockIdx.x % work.kv_heads;
  if (item >= work.block_offsets[work.sequences]) return;
  const int sequence = sequence_at(work.block_offsets, work.sequences, item);
  const int first_token = work.query_offsets[sequence], tokens = work.query_offsets[sequence + 1] - first_token;
  const int known = work.lengths[sequence] - tokens, group = work.heads / work.kv_heads, rows = tokens * group;
  const int block = item - work.block_offsets[sequence], row_blocks = (rows + kRows - 1) / kRows;
  const int shares = (work.block_offsets[sequence + 1] - work.block_offsets[sequence]) / row_blocks;
  // Later rows see more, so they go first.
  const int share = block / row_blocks, first_row = (row_blocks - 1 - block % row_blocks) * kRows;
  const int reach = known + (min(rows, first_row + kRows) - 1) / group + 1;
  const int span = ((reach + kTokens - 1) / kTokens + shares - 1) / shares * kTokens;
  const int begin = share * span, end = min(reach, begin + span);

  Tiles tiles;
  const Context context{keys, values, work.pages + work.page_offsets[sequence], work.kv_heads, kv_head, end};
  if (begin < end) tiles.start(context, begin);

  Softmax<Tiles> softmax;
  // Among the heads of all tokens, if the sequence's first is token `origin`.
  const auto index_of = [&](int origin, int row) {
    return (i64)(origin + row / group) * work.heads + kv_head * group + row % group;
  };
  const auto own_row = [&](int r) { return min(first_row + softmax.row(r), rows - 1); };
#pragma unroll
  for (int r = 0; r < softmax.kLaneRows; ++r) {
    softmax.load_query(r, queries + index_of(first_token, own_row(r)) * Tiles::kKeySize);
  }

  const bool busy = first_row + softmax.first_row() < rows;
  const int least_reach = known + own_row(0) / group + 1;
#pragma unroll 1
  for (int first = begin; first < end; first += kTokens) {
    const u32 tile = tiles.arrive(first);
    if (first + kTokens < end) tiles.start(context, first + kTokens);
    // Registers are short, so the other rows' reach is worked out again in the few tiles that need it.
    const auto visible = [&](int r) { return (r ? known + settled(own_row(r)) / group + 1 : least_reach) - first; };
    softmax.add_tile(tile, visible, work.scale * kLog2OfE, busy);
  }

  const int origin = shares > 1 ? work.part_offsets[sequence] + share * tokens : first_token;
#pragma unroll
  for (int r = 0; r < softmax.kLaneRows; ++r) {
    const float weight = softmax.finish(r);
    const int row = first_row + softmax.row(r);
    if (row >= rows) continue;
    const i64 index = index_of(origin, row);
    if (shares > 1 && softmax.part == 0 && softmax.column == 0) work.part_weights[index] = weight;
    u16* mean = (shares > 1 ? work.part_means : out) + index * Tiles::kValueSize;
    mean += softmax.part * softmax.kValuePart + softmax.column;
#pragma unroll
    for (int j = 0; j < softmax.kValuePart / 8; ++j) {
      *(u32*)(mean + 8 * j) = saturate_to_halves(softmax.sum(r, j, 0), softmax.sum(r, j, 1));
    }
  }
}

// Grid: (at least the tokens whose contexts were shared out, heads). A thread has two channels.
__global__ void merge_shares(u32* out, const Work work) {
  if (blockIdx.x >= work.merge_offsets[work.sequences]) return;
  const int sequence = sequence_at(work.merge_offsets, work.sequences, blockIdx.x);
  const int token = blockIdx.x - work.merge_offsets[sequence];
  const int tokens = work.merge_offsets[sequence + 1] - work.merge_offsets[sequence];
  const int shares = (work.part_offsets[sequence + 1] - work.part_offsets[sequence]) / tokens;
  const int first = (work.part_offsets[sequence] + token) * work.heads + blockIdx.y, step = tokens * work.heads;

  float top = minus_infinity();
  for (int i = threadIdx.x % kWarp; i < shares; i += kWarp) top = fmaxf(top, work.part_weights[first + i * step]);
  top = warp_reduce(top, Max{});
  float total = 0.f, low = 0.f, high = 0.f;
#pragma unroll 8
  for (int i = 0; i < shares; ++i) {
    const float weight = exp2f(work.part_weights[first + i * step] - top);
    const u32 pair = ((const u32*)work.part_means)[(i64)(first + i * step) * blockDim.x + threadIdx.x];
    total += weight, low += weight * half_to_float((u16)pair), high += weight * half_to_float((u16)(pair >> 16));
  }
  const i64 index = (i64)(work.query_offsets[sequence] + token) * work.heads + blockIdx.y;
  out[index * blockDim.x + threadIdx.x] = saturate_to_halves(low / total, high / total);
}

}  // namespace ktray
