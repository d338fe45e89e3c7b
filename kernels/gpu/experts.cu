// Routed experts whose weights are on the GPU. A pair is a token and one expert that it chose. Pairs are sorted by
// expert into places, which number the rows of every intermediate result, and a run is some places of one expert.
#include "gemm.cuh"
#include "gemv.cuh"

namespace ktray {

constexpr int kMostExperts = 512;

struct Run {
  int expert, first, count;
};

// One block of kMostExperts threads. Runs hold up to `length` places, and those not needed are left empty. The order
// within an expert varies, but no product depends on its place.
__global__ void __launch_bounds__(kMostExperts)
    sort_pairs(Run* runs, int* places, int* sources, const int* ids, int pairs, int top_k, int length, int run_count,
               int first_id, int slots) {
  __shared__ int counts[kMostExperts], runs_needed[kMostExperts], next[kMostExperts];
  const int expert = threadIdx.x;
  counts[expert] = 0;
  for (int run = threadIdx.x; run < run_count; run += kMostExperts) runs[run] = {0, 0, 0};
  __syncthreads();
  for (int pair = threadIdx.x; pair < pairs; pair += kMostExperts) {
    const u32 slot = ids[pair] - first_id;
    if (slot < slots) atomicAdd(&counts[slot], 1);
  }
  __syncthreads();
  const int count = counts[expert];
  runs_needed[expert] = (count + length - 1) / length;
  __syncthreads();

  if (count) {
    int first = 0, run = 0;
    for (int earlier = 0; earlier < expert; ++earlier) first += counts[earlier], run += runs_needed[earlier];
    for (int done = 0; done < count; done += length) runs[run++] = {expert, first + done, min(length, count - done)};
    next[expert] = first;
  }
  __syncthreads();
  for (int pair = threadIdx.x; pair < pairs; pair += kMostExperts) {
    const u32 slot = ids[pair] - first_id;
    const int place = slot < slots ? atomicAdd(&next[slot], 1) : -1;
    places[pair] = place;
    if (place >= 0) sources[place] = pair / top_k;
  }
}

// Mirrored by `_ExpertProduct` in ktray/ops/cuda_experts.py. Strides count floats.
struct ExpertProduct {
  const u8* weights;  // [experts, rows, row_bytes]
  const float* x;     // in rows aligned to 16 bytes
  float* y;           // [places, rows]
  const Run* runs;
  const int* sources;  // the row of x for each place, or null where that is the place itself
  int x_stride, y_stride, rows, columns, row_bytes;
};

// The part of a product that belongs to run blockIdx.z. Rows and tokens past the end repeat the last one.
struct RunProduct : ExpertProduct {
  Run run;

  __device__ explicit RunProduct(const ExpertProduct& whole) : ExpertProduct(whole), run(whole.runs[blockIdx.z]) {}

  __device__ const u8* weight_row(int row) const {
    return weights + ((i64)run.expert * rows + min(row, rows - 1)) * row_bytes;
  }

  __device__ const float* input(int token) const {
    const int place = run.first + min(token, run.count - 1);
    return x + (i64)(sources ? read<int>(sources + place) : place) * x_stride;
  }

  __device__ void store(int token, int row, float sum) const {
    if (token < run.count && row < rows) y[(i64)(run.first + token) * y_stride + row] = sum;
  }
};

// For runs of one place.
template <class Type>
__global__ void __launch_bounds__(kMostThreads) expert_gemv(const ExpertProduct whole) {
  const RunProduct p(whole);
  if (p.run.count) gemv_block<Type, 1>(p);
}

// For runs of up to kTile places.
template <class Type, int kTile>
__global__ void __launch_bounds__(kThreads, 2) expert_gemm(const ExpertProduct whole) {
  const RunProduct p(whole);
  if (p.run.count) gemm_block<Type, kTile>(p);
}

// Adds each token's weighted results in the order of its choices. Grid: (tokens, hidden / blockDim.x).
__global__ void add_results(float* residual, int stride, const float* results, const int* places, const float* weights,
                            int top_k, int hidden) {
  const int column = blockIdx.y * blockDim.x + threadIdx.x;
  if (column >= hidden) return;
  float sum = 0.f;
  for (int choice = 0; choice < top_k; ++choice) {
    const int pair = blockIdx.x * top_k + choice;
    if (places[pair] >= 0) sum += weights[pair] * results[(i64)places[pair] * hidden + column];
  }
  residual[(i64)blockIdx.x * stride + column] += sum;
}

}  // namespace ktray
