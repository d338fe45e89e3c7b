// Draws a token from each row of logits, by the rule in sampling.h.
// Grid: (rows, blocks that share a row). They all find the cut-off, and share out the noise, which costs the most.
#include "../sampling.h"
#include "common.cuh"

namespace ktray {

constexpr int kThreads = 1024;
constexpr int kMostRows = 64;

// Mirrored by `_Draw` in ktray/ops/cuda_sample.py.
struct Draw {
  u64 seed;
  int position, top_k;
  float temperature, top_p;
};

// Passed by value, which saves an upload.
struct Draws {
  Draw row[kMostRows];
};

// Where the blocks of a row meet. Both are zero between launches, which therefore must not overlap.
__device__ u64 winners[kMostRows];
__device__ u32 arrivals[kMostRows];

struct Logits {
  const float* values;
  int count;

  // Calls visit(token, order key) for this thread's share of one part. Loading in batches hides the latency.
  template <class Visit>
  __device__ void each(Visit visit, int part = 0, int parts = 1) const {
    constexpr int kBatch = 8;
    for (int first = part * kBatch * kThreads + threadIdx.x; first < count; first += parts * kBatch * kThreads) {
      float batch[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) batch[i] = read<float>(values + min(first + i * kThreads, count - 1));
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (first + i * kThreads < count) visit(first + i * kThreads, order_key(batch[i]));
      }
    }
  }
};

// The largest of these has the largest key, and among equal keys the lowest token.
__device__ inline u64 candidate(u32 key, int token) { return (u64)key << 32 | ~(u32)token; }
__device__ inline int token_of(u64 candidate) { return (int)~(u32)candidate; }

constexpr int kDigitBits = 7, kBins = 1 << kDigitBits;

// Sums are integers, so the order of the additions cannot change a draw. Each lane has its own column, because
// most logits share their leading digit. 64-bit atomics on shared memory are slow, hence two words.
struct Histogram {
  u32 low[kBins][kWarp], high[kBins][kWarp];
  u64 totals[kBins];

  __device__ void clear() {
    for (int bin = threadIdx.x / kWarp; bin < kBins; bin += kThreads / kWarp) {
      low[bin][threadIdx.x % kWarp] = high[bin][threadIdx.x % kWarp] = 0;
    }
    __syncthreads();
  }

  __device__ void add(int bin, u64 weight) {
    const int lane = threadIdx.x % kWarp;
    const u32 before = atomicAdd(&low[bin][lane], (u32)weight);
    const u32 carry = (u32)((weight + before) >> 32);
    if (carry) atomicAdd(&high[bin][lane], carry);
  }

  // Replaces the columns by, for each bin, the total of that bin and those above it.
  __device__ void accumulate() {
    const int lane = threadIdx.x % kWarp;
    __syncthreads();
    for (int bin = threadIdx.x / kWarp; bin < kBins; bin += kThreads / kWarp) {
      const u64 total = warp_reduce((u64)high[bin][lane] << 32 | low[bin][lane], Sum{});
      if (lane == 0) totals[bin] = total;
    }
    __syncthreads();
    u64 total = 0;
    for (int bin = threadIdx.x; bin < kBins; ++bin) total += totals[bin];
    __syncthreads();
    if (threadIdx.x < kBins) totals[threadIdx.x] = total;
    __syncthreads();
  }
};

// Among the keys from `floor` up, the largest such that it and those above it weigh at least
// target(their whole weight), which must be from 1 to that weight. Finds one digit in each pass.
template <class Weigh, class Target>
__device__ inline u32 cut_off(const Logits& logits, Histogram& histogram, u32 floor, Weigh weigh, Target target) {
  u32 prefix = 0;
  u64 missing = 0;
#pragma unroll 1
  for (int shift = 4 * kDigitBits; shift >= 0; shift -= kDigitBits) {
    histogram.clear();
    logits.each([&](int, u32 key) {
      if (key >= floor && key >> shift >> kDigitBits == prefix) histogram.add((key >> shift) % kBins, weigh(key));
    });
    histogram.accumulate();
    if (shift == 4 * kDigitBits) missing = target(histogram.totals[0]);
    int digit = 0;
    for (int step = kBins / 2; step > 0; step /= 2) {
      if (histogram.totals[digit + step] >= missing) digit += step;
    }
    if (digit + 1 < kBins) missing -= histogram.totals[digit + 1];
    prefix = prefix << kDigitBits | digit;
  }
  return prefix;
}

__global__ void __launch_bounds__(kThreads)
    sample(int* tokens, const float* rows, int stride, int vocabulary, const Draws draws) {
  __shared__ Histogram histogram;
  const Draw draw = draws.row[blockIdx.x];
  const Logits logits = {rows + (i64)blockIdx.x * stride, vocabulary};

  u64 best = 0;
  logits.each([&](int token, u32 key) { best = Max{}(best, candidate(key, token)); });
  best = block_reduce(best, Max{});

  if (draw.temperature > 0.f) {
    const u32 top = (u32)(best >> 32);
    // Comparing first keeps an infinite largest logit from giving NaN.
    const auto gap = [&](u32 key) {
      return key == top ? 0.f : (from_order_key(key) - from_order_key(top)) / draw.temperature;
    };

    u32 floor = 0;
    if (draw.top_k > 0 && draw.top_k < vocabulary) {
      floor = cut_off(logits, histogram, floor, [](u32) { return 1ull; }, [&](u64) { return (u64)draw.top_k; });
    }
    if (draw.top_p < 1.f) {
      floor = cut_off(
          logits, histogram, floor, [&](u32 key) { return (u64)(expf(gap(key)) * 0x1p40f); },
          [&](u64 total) { return Max{}((u64)ceil((double)total * draw.top_p), 1ull); });
    }

    // The noise spans less than this, so a token further from the top cannot win.
    constexpr float kReach = 48.f;
    const u64 noise = noise_key(draw.seed, draw.position);
    best = 0;
    const auto compete = [&](int token, u32 key) {
      if (key >= floor && gap(key) > -kReach) {
        best = Max{}(best, candidate(order_key(gap(key) + gumbel_noise(noise, token)), token));
      }
    };
    logits.each(compete, blockIdx.y, gridDim.y);
    best = block_reduce(best, Max{});
  }
  if (threadIdx.x == 0) atomicMax(winners + blockIdx.x, best);
  if (arrives_last(arrivals + blockIdx.x, gridDim.y) && threadIdx.x == 0) {
    tokens[blockIdx.x] = token_of(atomicExch(winners + blockIdx.x, 0ull));
  }
}

}  // namespace ktray
