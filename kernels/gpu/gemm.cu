// Products with many tokens, on tensor cores. The inputs are already 16-bit floats (see `pack`).
//
// Stored weights and inputs are copied to shared memory ahead of use. A thread then decodes whole units straight into
// its operand registers: a product's columns may come in any order, as long as both operands agree on it.
#include "product.cuh"
#include "quant.cuh"

namespace ktray {

// bfloat16 has the range that activations need. Only F16 weights, which it would round, use halves.
template <class Type>
struct Operands {
  static __device__ u32 pack(float first, float second) { return round_to_bfloats(first, second); }
  static __device__ void mma(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) { mma_bfloats(c, a, b0, b1); }
};

template <>
struct Operands<F16> {
  static __device__ u32 pack(float first, float second) { return round_to_halves(first, second); }
  static __device__ void mma(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) { mma_halves(c, a, b0, b1); }
};

constexpr int kThreads = 128;
constexpr int kRowsPerThread = 4;
constexpr int kRows = kThreads;               // of a block: four threads share each four rows
constexpr int kDepth = 4 * kUnit;             // columns in a step
constexpr int kInputPitch = 2 * kDepth + 16;  // bytes, padded against bank conflicts
constexpr int kGroup = 32;                    // tokens that are multiplied or skipped together
constexpr int kChunk = 16;                    // bytes in a copy

// The four rows of a team of four threads, which copy them to shared memory a slab of kSlabBytes at a time. There a
// row keeps its offset from a 16-byte boundary.
template <int kSlabBytes, int kPitch>
struct TeamRows {
  const u8* rows[kRowsPerThread];
  u8* lines;  // of the first row in the first buffer
  u32 lines_address;

  __device__ TeamRows(const Product& p, int matrix, u8* buffers) {
    const u32 team = threadIdx.x / 4;
#pragma unroll
    for (int r = 0; r < kRowsPerThread; ++r) rows[r] = p.weight_row(matrix, blockIdx.x * kRows + team * 4 + r);
    // Neighbouring teams read together, so their lines are four apart, which puts them in different banks.
    lines = buffers + (team / 8 * kWarp + team % 2 * 4 + team % 8 / 2) * kPitch;
    lines_address = shared_address(lines);
  }

  __device__ void copy(u32 slab, int row_bytes) const {
    const int start = slab * kSlabBytes, bytes = min(kSlabBytes, row_bytes - start), own = threadIdx.x % 4 * kChunk;
#pragma unroll
    for (int r = 0; r < kRowsPerThread; ++r) {
      const int first = own - skew(slab, r);
      const u8* from = rows[r] + (start + first);
      const u32 to = lines_address + line_offset(slab, r) + own;
#pragma unroll
      for (int i = 0; i < kPitch; i += 4 * kChunk) {
        if (first + i < bytes) start_copy(to + i, from + i);
      }
    }
  }

  __device__ const u8* row(u32 slab, int r) const { return lines + line_offset(slab, r) + skew(slab, r); }

 private:
  static __device__ u32 line_offset(u32 slab, int r) { return (slab % 2 * kRows + 8 * r) * kPitch; }

  __device__ u32 skew(u32 slab, int r) const {
    return kPitch == kSlabBytes ? 0 : ((u32)(u64)rows[r] + slab * kSlabBytes) % kChunk;
  }
};

// A thread's share of copying the inputs to shared memory, a step at a time. Columns past the last become zeros.
template <int kTile>
struct TileInputs {
  static constexpr int kChunks = 2 * kDepth / kChunk, kTokensAtOnce = kThreads / kChunks;
  static constexpr int kPasses = kTile / kTokensAtOnce;
  const uint4* data;
  u32 starts[kPasses];  // of this thread's tokens in `data`
  u32 lines_address;
  int passes;

  __device__ TileInputs(const Inputs& x, const Run& run, const int* sources, u8* buffers) {
    const int first = threadIdx.x / kChunks;
    data = static_cast<const uint4*>(x.data) + blockIdx.z * x.head_stride / 8;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int token = run.first + min(first + pass * kTokensAtOnce, run.count - 1);
      starts[pass] = (sources ? sources[token] : token) * (u32)(x.token_stride / 8);
    }
    lines_address = shared_address(buffers + first * kInputPitch + threadIdx.x % kChunks * kChunk);
    passes = (run.count - first + kTokensAtOnce - 1) / kTokensAtOnce;
  }

  __device__ void copy(u32 step, u32 columns) const {
    const u32 chunk = step * kChunks + threadIdx.x % kChunks, to = lines_address + step % 2 * kTile * kInputPitch;
    const bool inside = chunk < columns / 8;
    const uint4* from = data + (inside ? chunk : 0);
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      if (pass < passes) start_copy(to + pass * kTokensAtOnce * kInputPitch, from + starts[pass], inside);
    }
  }
};

// For four rows and eight tokens: [pair of rows][the mma instruction's four results].
using Sums = float[kRowsPerThread / 2][4];

// A thread holds `row` to `row + 3` of the tokens `token` and `token + 1`, and of those 8, 16 and 24 further on.
__device__ inline void store_group(const Product& p, int token, int end, int row, const Sums (&sums)[kGroup / 8]) {
  const bool whole = row + 4 <= p.rows && p.y_stride % 4 == 0 && (u64)p.result(0, row) % sizeof(float4) == 0;
  float4 values[kGroup / 4];
#pragma unroll
  for (int i = 0; i < kGroup / 4; ++i) {
    const int at = token + i / 2 * 8 + i % 2;
    const float4 before = whole && p.accumulate && at < end ? read<float4>(p.result(at, row)) : float4{};
    const Sums& s = sums[i / 2];
    values[i] = {fmaf(s[0][i % 2], p.scale, before.x), fmaf(s[0][i % 2 + 2], p.scale, before.y),
                 fmaf(s[1][i % 2], p.scale, before.z), fmaf(s[1][i % 2 + 2], p.scale, before.w)};
  }
#pragma unroll
  for (int i = 0; i < kGroup / 4; ++i) {
    const int at = token + i / 2 * 8 + i % 2;
    if (at >= end) break;
    float* out = p.result(at, row);
    if (whole) {
      *reinterpret_cast<float4*>(out) = values[i];
      continue;
    }
    float4 rest = values[i];
#pragma unroll 1
    for (int r = 0; r < min(4, p.rows - row); ++r, rest = {rest.y, rest.z, rest.w, 0.f}) {
      out[r] = p.accumulate ? out[r] + rest.x : rest.x;
    }
  }
}

// A block computes kRows rows of up to kTile tokens. `_gemm_kernel` in ktray/ops/cuda_types.py chooses the slabs and
// sizes the shared memory. Grid: (rows / kRows, runs or tokens / kTile, heads).
template <class Type, int kTile, int kSlabColumns, int kSlabBytes, int kPitch>
__global__ void __launch_bounds__(kThreads, kTile > kGroup ? 2 : 4)
    gemm(const Inputs x, const Product p, const Selection selection) {
  constexpr int kSteps = kSlabColumns / kDepth;  // in a slab
  u8* const buffers = dynamic_shared_memory();  // [2][kTile][kInputPitch], then [2][kRows][kPitch]

  const int first = blockIdx.y * kTile;
  Run run = {(int)blockIdx.z, first, min(kTile, p.tokens - first)};
  if (selection.runs) run = selection.runs[blockIdx.y];
  if (run.count == 0) return;
  const TeamRows<kSlabBytes, kPitch> weights(p, run.matrix, buffers + 2 * kTile * kInputPitch);
  weights.copy(0, p.row_bytes);
  const TileInputs<kTile> inputs(x, run, selection.sources, buffers);
  inputs.copy(0, p.columns);
  end_copy_group();
  end_copy_group();

  Sums sums[kTile / kGroup][kGroup / 8] = {};
  const u32 team = threadIdx.x / 4, member = threadIdx.x % 4;
  const u32 steps = (p.columns + kDepth - 1) / kDepth, last_unit = p.columns / kUnit - 1;
#pragma unroll 1
  for (u32 step = 0; step < steps; ++step) {
    // Each step starts a group of inputs and then one of weights, which may take a step longer if a slab has two.
    const u32 slab = step / kSteps;
    await_copies<(kSteps > 1)>();
    __syncthreads();
    if (step + 1 < steps) inputs.copy(step + 1, p.columns);
    end_copy_group();
    if (step % kSteps == 0 && step + kSteps < steps) weights.copy(slab + 1, p.row_bytes);
    end_copy_group();

    // A unit past the end repeats the last, which is finite, and meets inputs of zero.
    const u32 unit = min(4 * step + member, last_unit) % (kSlabColumns / kUnit);
    u32 a[kRowsPerThread / 2][4][4];  // [pair of rows][instruction][register]
#pragma unroll
    for (int r = 0; r < kRowsPerThread; ++r) {
      Unit w;
      Type::decode(weights.row(slab, r), unit, w);
#pragma unroll
      for (int i = 0; i < kUnit; i += 2) a[r / 2][i / 4][r % 2 + i % 4] = Operands<Type>::pack(w[i], w[i + 1]);
    }

    const u8* own = buffers + (step % 2 * kTile + team % 8) * kInputPitch + member * 2 * kUnit;
#pragma unroll
    for (int group = 0; group < kTile / kGroup; ++group) {
      if (group && group * kGroup >= run.count) break;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        Bytes16 b[kGroup / 8];
#pragma unroll
        for (int n = 0; n < kGroup / 8; ++n) {
          b[n] = read_bytes<16>(own + (group * kGroup + 8 * n) * kInputPitch + 16 * half);
        }
#pragma unroll
        for (int k = 0; k < 2; ++k) {
#pragma unroll
          for (int n = 0; n < kGroup / 8; ++n) {
#pragma unroll
            for (int m = 0; m < kRowsPerThread / 2; ++m) {
              Operands<Type>::mma(sums[group][n][m], a[m][2 * half + k], b[n].word[2 * k], b[n].word[2 * k + 1]);
            }
          }
        }
      }
    }
  }

  const int row = blockIdx.x * kRows + team * kRowsPerThread;
#pragma unroll
  for (int group = 0; group < kTile / kGroup; ++group) {
    if (group * kGroup >= run.count) break;
    store_group(p, run.first + group * kGroup + 2 * member, run.first + run.count, row, sums[group]);
  }
}

}  // namespace ktray
