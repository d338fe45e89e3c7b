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
constexpr int kRows = kThreads;          // of a block: four threads share each four rows
constexpr int kDepth = 4 * kUnit;        // columns in a step
constexpr int kInputPitch = 2 * kDepth + 16;  // bytes, padded against bank conflicts
constexpr int kGroup = 32;               // tokens that are multiplied or skipped together
constexpr int kChunk = 16;               // bytes in a copy

// Where a block's row lies in shared memory, so that the rows which a warp reads together are in different banks.
__device__ inline int line_of(int row) {
  const int team = row / kRowsPerThread % 8;
  return row / kWarp * kWarp + row % kRowsPerThread * 8 + team % 2 * 4 + team / 2;
}

// A slab is kSlabBytes of each row. A row keeps its offset from a 16-byte boundary.
template <int kSlabBytes, int kPitch>
__device__ inline void copy_slab(const u8* const* rows, int row_bytes, int slab, u8* lines) {
  constexpr int kChunks = kPitch / kChunk;
  const int start = slab * kSlabBytes, bytes = min(kSlabBytes, row_bytes - start);
#pragma unroll 3
  for (u32 i = threadIdx.x; i < kRows * kChunks; i += kThreads) {
    const u8* first = rows[i / kChunks] + start;
    const int offset = (int)(i % kChunks * kChunk) - (int)((u64)first % kChunk);
    if (offset < bytes) start_copy(lines + i * kChunk, first + offset);
  }
}

// Columns past the last become zeros.
template <int kTile>
__device__ inline void copy_inputs(const u16* const* tokens, int count, int columns, int step, u8* lines) {
  constexpr int kChunks = 2 * kDepth / kChunk, kTokensAtOnce = kThreads / kChunks;
  const int chunk = threadIdx.x % kChunks, column = step * kDepth + chunk * (kChunk / 2);
  const bool inside = column < columns;
#pragma unroll
  for (int pass = 0; pass < kTile / kTokensAtOnce; ++pass) {
    const int token = pass * kTokensAtOnce + threadIdx.x / kChunks;
    const u16* source = tokens[token] + (inside ? column : 0);
    if (token < count) start_copy(lines + token * kInputPitch + chunk * kChunk, source, inside);
  }
}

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
  __shared__ const u8* rows[kRows];              // by line
  __shared__ const u16* tokens[kTile];
  u8* const inputs = dynamic_shared_memory();           // [2][kTile][kInputPitch]
  u8* const slabs = inputs + 2 * kTile * kInputPitch;  // [2][kRows][kPitch]

  take_turn();
  const int first = blockIdx.y * kTile;
  const Run run = selection.runs ? selection.runs[blockIdx.y] : Run{(int)blockIdx.z, first, min(kTile, p.tokens - first)};
  if (run.count == 0) return;
  rows[line_of(threadIdx.x)] = p.weight_row(run.matrix, blockIdx.x * kRows + threadIdx.x);
  if (threadIdx.x < kTile) {
    const int token = run.first + min((int)threadIdx.x, run.count - 1);
    const int source = selection.sources ? selection.sources[token] : token;
    tokens[threadIdx.x] = static_cast<const u16*>(x.data) + source * x.token_stride + blockIdx.z * x.head_stride;
  }
  __syncthreads();

  const int team = threadIdx.x / 4, member = threadIdx.x % 4, line = line_of(team * kRowsPerThread);
  u32 skews[kRowsPerThread];
#pragma unroll
  for (int r = 0; r < kRowsPerThread; ++r) skews[r] = kPitch == kSlabBytes ? 0 : (u32)(u64)rows[line + 8 * r];

  copy_inputs<kTile>(tokens, run.count, p.columns, 0, inputs);
  copy_slab<kSlabBytes, kPitch>(rows, p.row_bytes, 0, slabs);
  end_copy_group();
  end_copy_group();

  Sums sums[kTile / kGroup][kGroup / 8] = {};
  const u32 steps = (p.columns + kDepth - 1) / kDepth, last_unit = p.columns / kUnit - 1;
#pragma unroll 1
  for (u32 step = 0; step < steps; ++step) {
    // Each step starts a group of inputs and then one of weights, which may take a step longer if a slab has two.
    const u32 slab = step / kSteps;
    await_copies<(kSteps > 1)>();
    __syncthreads();
    if (step + 1 < steps) {
      copy_inputs<kTile>(tokens, run.count, p.columns, step + 1, inputs + (step + 1) % 2 * kTile * kInputPitch);
    }
    end_copy_group();
    if (step % kSteps == 0 && step + kSteps < steps) {
      copy_slab<kSlabBytes, kPitch>(rows, p.row_bytes, slab + 1, slabs + (slab + 1) % 2 * kRows * kPitch);
    }
    end_copy_group();

    // A unit past the end repeats the last, which is finite, and meets inputs of zero.
    const u32 unit = min(4 * step + member, last_unit) % (kSlabColumns / kUnit);
    u32 a[kRowsPerThread / 2][4][4];  // [pair of rows][instruction][register]
#pragma unroll
    for (int r = 0; r < kRowsPerThread; ++r) {
      Unit w;
      Type::decode(slabs + (slab % 2 * kRows + line + 8 * r) * kPitch + (skews[r] + slab * kSlabBytes) % kChunk, unit, w);
#pragma unroll
      for (int i = 0; i < kUnit; i += 2) a[r / 2][i / 4][r % 2 + i % 4] = Operands<Type>::pack(w[i], w[i + 1]);
    }

    const u8* own = inputs + (step % 2 * kTile + team % 8) * kInputPitch + member * 2 * kUnit;
#pragma unroll
    for (int group = 0; group < kTile / kGroup; ++group) {
      if (group && group * kGroup >= run.count) break;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        Bytes16 b[kGroup / 8];
#pragma unroll
        for (int n = 0; n < kGroup / 8; ++n) b[n] = read_bytes<16>(own + (group * kGroup + 8 * n) * kInputPitch + 16 * half);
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
