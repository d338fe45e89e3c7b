// Latent attention in its expanded form, for one sequence and one piece of its context: the piece's cache entries are
// gathered, their latents become each head's keys and values, and the new tokens attend to those.
#include "fp8_pages.cuh"
#include "softmax.cuh"

namespace ktray {

constexpr int kHeadSize = 128;            // of a value, and of the part of a key that is not rotated
constexpr int kExpanded = 2 * kHeadSize;  // both
constexpr int kEntry = kRank + kRopeSize;
constexpr int kThreads = 256;

// Mirrored by `_Piece` in ktray/attention/expanded.py.
struct Piece {
  u16* entries;     // [capacity, kEntry]
  u16* expanded;    // [heads, capacity, kExpanded]
  int capacity;     // a multiple of kProductTokens
  int start, size;  // the position of the first token, and how many there are
};

// Grid: the piece's tokens. A thread has eight channels.
__global__ void gather_entries(const Piece piece, u8* pages, const int* table, int fp8) {
  const u32 slot = slot_of(table, piece.start + blockIdx.x), channel = 8 * threadIdx.x;
  uint4& out = *(uint4*)(piece.entries + blockIdx.x * kEntry + channel);
  const MlaEntry entry(pages, slot);
  if (!fp8) {
    out = read<uint4>((const u16*)pages + (i64)slot * kEntry + channel);
  } else if (channel < kRank) {
    const uint2 codes = read<uint2>(entry.latent + channel);
    out = Widener(*entry.scale)(codes.x, codes.y);
  } else {
    out = read<uint4>(entry.rotated + (channel - kRank));
  }
}

constexpr int kProductTokens = 128, kDepth = 32, kStages = 3;
constexpr int kProductPitch = 2 * kDepth + 16, kStageBytes = (kProductTokens + kExpanded) * kProductPitch;

// Grid: (the piece's tokens / kProductTokens, heads). A warp has 64 tokens and 64 channels. `weights` is
// [heads, kExpanded, kRank]. Dynamic shared memory holds kStages steps, each with lines of latents and then of weights.
__global__ void __launch_bounds__(kThreads) expand_latents(const Piece piece, const u16* weights) {
  const u32 lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp, stages = shared_address(dynamic_shared_memory());
  const int first_token = blockIdx.x * kProductTokens;

  // A warp's channels are shuffled among its lines so that each lane ends up with runs of eight.
  const u32 line = threadIdx.x / 4, chunk = threadIdx.x % 4;
  const u32 shuffled = line / 32 * 32 + line % 8 / 2 * 8 + line / 8 % 4 * 2 + line % 2;
  const u16* own_weights = weights + (blockIdx.y * kExpanded + shuffled) * kRank + 8 * chunk;
  const auto start_step = [&](int step) {
    if (step < kRank / kDepth) {
      const u32 to = stages + step % kStages * kStageBytes + line * kProductPitch + 16 * chunk;
#pragma unroll
      for (int i = 0; i < kProductTokens; i += 64) {
        const int token = min(first_token + i + (int)line, piece.size - 1);
        start_copy(to + i * kProductPitch, piece.entries + token * kEntry + step * kDepth + 8 * chunk);
      }
#pragma unroll
      for (int i = 0; i < kExpanded; i += 64) {
        start_copy(to + (kProductTokens + i) * kProductPitch, own_weights + i * kRank + step * kDepth);
      }
    }
    end_copy_group();
  };
#pragma unroll
  for (int step = 0; step < kStages - 1; ++step) start_step(step);

  const u32 tokens_at = (warp / 4 * 64 + lane % 16) * kProductPitch + lane / 16 * 16;
  const u32 weights_line = kProductTokens + warp % 4 * 64 + lane % 8 + lane / 16 * 8;
  const u32 weights_at = weights_line * kProductPitch + lane / 8 % 2 * 16;
  float sums[4][8][4] = {};
#pragma unroll 1
  for (int step = 0; step < kRank / kDepth; ++step) {
    await_copies<kStages - 2>();
    __syncthreads();
    start_step(step + kStages - 1);
    const u32 stage = stages + step % kStages * kStageBytes;
#pragma unroll
    for (int k = 0; k < kDepth / 16; ++k) {
      u32 a[4][4], b[4][4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        load_matrices(a[i], stage + tokens_at + 16 * i * kProductPitch + 32 * k);
        load_matrices(b[i], stage + weights_at + 16 * i * kProductPitch + 32 * k);
      }
#pragma unroll
      for (int m = 0; m < 4; ++m) {
#pragma unroll
        for (int n = 0; n < 8; ++n) mma_halves(sums[m][n], a[m], b[n / 2][n % 2 * 2], b[n / 2][n % 2 * 2 + 1]);
      }
    }
  }

  const i64 first_row = (i64)blockIdx.y * piece.capacity + first_token + warp / 4 * 64 + lane / 4;
  u16* out = piece.expanded + first_row * kExpanded + warp % 4 * 64 + lane % 4 * 8;
#pragma unroll
  for (int r = 0; r < 8; ++r) {
    const auto pair = [&](int n) {
      return saturate_to_halves(sums[r / 2][n][r % 2 * 2], sums[r / 2][n][r % 2 * 2 + 1]);
    };
#pragma unroll
    for (int n = 0; n < 8; n += 4) {
      *(uint4*)(out + 8 * r * kExpanded + 8 * n) = {pair(n), pair(n + 1), pair(n + 2), pair(n + 3)};
    }
  }
}

// A line holds a key, its rotated part and a value. Dynamic shared memory holds two tiles.
struct ExpandedTiles {
  static constexpr int kThreads = ktray::kThreads, kTokens = 64, kParts = 1, kGroups = 1;
  static constexpr int kKeySize = kHeadSize + kRopeSize, kValueSize = kHeadSize, kValueStart = 2 * kKeySize;
  static constexpr int kPitch = 2 * (kKeySize + kValueSize) + 16;

  const u32 both = shared_address(dynamic_shared_memory());

  __device__ u32 tile(u32 first) const { return both + first / kTokens % 2 * kTokens * kPitch; }

  // Lines past the piece's end repeat its last token.
  __device__ void start(const Piece& piece, int first) const {
    const int line = threadIdx.x / 4, own = threadIdx.x % 4 * 8, token = min(first + line, piece.size - 1);
    const u16* expanded = piece.expanded + ((i64)blockIdx.y * piece.capacity + token) * kExpanded + own;
    const u16* rotated = piece.entries + token * kEntry + kRank + own;
    const u32 to = tile(first) + line * kPitch + 2 * own;
#pragma unroll
    for (int i = 0; i < kHeadSize; i += 32) {
      start_copy(to + 2 * i, expanded + i);
      start_copy(to + kValueStart + 2 * i, expanded + kHeadSize + i);
      if (i < kRopeSize) start_copy(to + 2 * (kHeadSize + i), rotated + i);
    }
    end_copy_group();
  }
};

// Grid: (tokens / 128, heads). The new tokens follow `known` others. `means` is [tokens, heads, kHeadSize] and
// `weights` [tokens, heads]; they hold the result of the pieces so far.
__global__ void __launch_bounds__(kThreads) attend_piece(float* means, float* weights, const u16* queries,
                                                         const Piece piece, int tokens, int known, float scale) {
  using Tiles = ExpandedTiles;
  constexpr int kRows = Softmax<Tiles>::kRows;
  // Later rows see more, so they go first.
  const int first_row = (gridDim.x - 1 - blockIdx.x) * kRows, ahead = known - piece.start + 1;
  const int end = min(piece.size, ahead + min(tokens, first_row + kRows) - 1);
  if (end <= 0) return;
  const Tiles tiles;
  tiles.start(piece, 0);

  Softmax<Tiles> softmax;
  const auto index_of = [&](int row) { return (i64)row * gridDim.y + blockIdx.y; };
  int reach[2];
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const int row = min(first_row + softmax.row(r), tokens - 1);
    softmax.load_query(r, queries + index_of(row) * Tiles::kKeySize);
    reach[r] = min(piece.size, ahead + row);
    if (piece.start == 0) continue;
    softmax.resume(r, weights[index_of(row)]);
#pragma unroll
    for (int j = 0; j < kHeadSize / 8; ++j) {
      const float2 mean = read<float2>(means + index_of(row) * kHeadSize + 8 * j + softmax.column);
      softmax.sum(r, j, 0) = mean.x, softmax.sum(r, j, 1) = mean.y;
    }
  }

  const int warp_row = first_row + softmax.first_row();
  const int warp_end = warp_row < tokens ? ahead + warp_row + softmax.kWarpRows - 1 : 0;
#pragma unroll 1
  for (int first = 0; first < end; first += Tiles::kTokens) {
    await_copies<0>();
    __syncthreads();
    if (first + Tiles::kTokens < end) tiles.start(piece, first + Tiles::kTokens);
    softmax.add_tile(tiles.tile(first), [&](int r) { return reach[r] - first; }, scale * kLog2OfE, first < warp_end);
  }

#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const float weight = softmax.finish(r);
    const int row = first_row + softmax.row(r);
    if (row >= tokens) continue;
    if (softmax.column == 0) weights[index_of(row)] = weight;
#pragma unroll
    for (int j = 0; j < kHeadSize / 8; ++j) {
      float* mean = means + index_of(row) * kHeadSize + 8 * j + softmax.column;
      *(float2*)mean = {softmax.sum(r, j, 0), softmax.sum(r, j, 1)};
    }
  }
}

}  // namespace ktray
