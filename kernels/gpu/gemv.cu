// Products with a few tokens, without tensor cores.
#include "product.cuh"
#include "spans.cuh"

namespace ktray {

constexpr int kThreads = 256;
constexpr int kRowsPerTeam = 4;  // an activation is four times the size of a quant or more, so it is reused
constexpr int kSpansAhead = 2;   // how far prefetches run ahead of a thread
constexpr int kSmallestTeam = 4;

// Evaluates columns [start, end) of the block's tokens, each by warps of its own. Returns this thread's squares.
template <int kTokens, class Staged, int kSpans>
__device__ inline float stage_inputs(const Inputs& x, int token, int start, int end, Staged (&spans)[kSpans]) {
  constexpr int kStep = 4 * kThreads / kTokens;
  const u32 own = (threadIdx.y * blockDim.x + threadIdx.x) % (kThreads / kTokens) * 4;
  float squares = 0.f;
#pragma unroll 1
  for (int first = start; first < end; first += kQuads * kStep) {
    Quads values;
    squares += x.load(token, blockIdx.z, first + own, kStep, end, values);
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      if (first + i * kStep >= end) break;
      const u32 column = first + i * kStep + own;
      spans[column / kSpan % kSpans].put(own % kSpan / 4, values[i], column < end);
    }
  }
  return squares;
}

// A team of blockDim.x threads, a power of two, shares out the columns of four rows. Large teams keep every
// multiprocessor busy on a small matrix. The inputs pass through shared memory kChunk columns at a time.
// Grid: (teams / blockDim.y, tokens / kTokens, heads).
template <class Type, int kTokens, int kChunk>
__global__ void __launch_bounds__(kThreads, 2) gemv(const Inputs x, const Product p, const Selection selection) {
  constexpr int kSums = kRowsPerTeam * kTokens, kWarpsPerToken = kThreads / kWarp / kTokens;
  using Staged = Span<kStoresFloats<Type>>;
  __shared__ Staged inputs[kTokens][kChunk / kSpan];
  __shared__ float warp_squares[kThreads / kWarp];
  const int thread = threadIdx.y * blockDim.x + threadIdx.x, own_token = thread / (kThreads / kTokens);
  const int first_row = (blockIdx.x * blockDim.y + threadIdx.y) * kRowsPerTeam, first_token = blockIdx.y * kTokens;

  admit_next();
  u32 matrix = blockIdx.z;
  int source = min(first_token + own_token, p.tokens - 1);
  if (kTokens == 1 && selection.choices) {
    await_previous();
    matrix = selection.choices[first_token] - selection.first;
    if (matrix >= selection.count) return;
    source /= selection.repeats;
  }
  const u8* rows[kRowsPerTeam];
#pragma unroll
  for (int r = 0; r < kRowsPerTeam; ++r) rows[r] = settled(p.weight_row(matrix, first_row + r));

  const u32 spans = p.columns / kSpan, eight_spans_bytes = 8 * p.row_bytes / spans;
  const auto prefetch_span = [&](u32 span) {
    if (span >= spans) return;
#pragma unroll
    for (int r = 0; r < kRowsPerTeam; ++r) prefetch(rows[r] + span * eight_spans_bytes / 8);
  };
#pragma unroll
  for (int i = 0; i < kSpansAhead; ++i) prefetch_span(threadIdx.x + i * blockDim.x);
  if (x.norm && blockIdx.x == 0) {
#pragma unroll 1
    for (int column = 8 * thread; column < p.columns; column += 8 * kThreads) prefetch(x.norm + column);
  }
  await_previous();

  float sums[kSums] = {}, squares = 0.f;  // [token][row]
#pragma unroll 1
  for (int start = 0; start < p.columns; start += kChunk) {
    const int end = min(start + kChunk, p.columns);
    if (start) __syncthreads();
    squares += stage_inputs<kTokens>(x, settled(source), start, end, inputs[own_token]);
    __syncthreads();
#pragma unroll 1
    for (u32 span = start / kSpan + threadIdx.x; span < end / kSpan; span += blockDim.x) {
      prefetch_span(span + kSpansAhead * blockDim.x);
#pragma unroll
      for (int unit = 0; unit < kSpan / kUnit; ++unit) {
        typename Staged::Weights w[kRowsPerTeam];
        // Written as bits, the two units are seen to lie in one block, whose scales are then decoded once.
#pragma unroll
        for (int r = 0; r < kRowsPerTeam; ++r) Type::decode(rows[r], span << 1 | unit, w[r]);
#pragma unroll
        for (int s = 0; s < kSums; ++s) {
          sums[s] = inputs[s / kRowsPerTeam][span % (kChunk / kSpan)].add_product(sums[s], unit, w[s % kRowsPerTeam]);
        }
      }
    }
  }

  if (x.norm) {
    squares = warp_reduce(squares, Sum{});
    if (thread % kWarp == 0) warp_squares[thread / kWarp] = squares;
  }
#pragma unroll 1
  for (int step = min((int)blockDim.x, kWarp) / 2; step > 0; step /= 2) {
#pragma unroll
    for (int s = 0; s < kSums; ++s) sums[s] += __shfl_xor_sync(kAllLanes, sums[s], step);
  }
  const int warps = (blockDim.x + kWarp - 1) / kWarp;
  // The inputs' memory is used again.
  static_assert(sizeof(inputs) >= kThreads / kSmallestTeam * sizeof(sums));
  const auto partial = reinterpret_cast<float(*)[kSums]>(inputs);
  __syncthreads();
  if (threadIdx.x % kWarp == 0) {
#pragma unroll
    for (int s = 0; s < kSums; ++s) partial[threadIdx.y * warps + threadIdx.x / kWarp][s] = sums[s];
  }
  __syncthreads();
#pragma unroll 1
  for (int s = threadIdx.x; s < kSums; s += blockDim.x) {
    const int token = s / kRowsPerTeam, row = first_row + s % kRowsPerTeam;
    if (first_token + token >= p.tokens || row >= p.rows) continue;
    float* out = p.result(first_token + token, row);
    const float before = p.accumulate ? *out : 0.f;
    float sum = 0.f;
#pragma unroll 1
    for (int warp = 0; warp < warps; ++warp) sum += partial[threadIdx.y * warps + warp][s];
    if (x.norm) {
      squares = 0.f;
#pragma unroll
      for (int warp = 0; warp < kWarpsPerToken; ++warp) squares += warp_squares[token * kWarpsPerToken + warp];
      sum *= x.norm_factor(squares, p.columns);
    }
    *out = fmaf(sum, p.scale, before);
  }
}

}  // namespace ktray
