// Attention on tensor cores for a warp's queries, over tiles of float16 keys and values in shared memory.
//
// `Tiles` says what a tile is: kTokens lines of kPitch bytes, each with a key of kKeySize channels and, from byte
// kValueStart, a value of kValueSize. The pitch is an odd multiple of 16, which spreads the lines over the banks.
//
// A warp has kGroups groups of 16 queries. With two, it reads shared memory half as often for the same arithmetic.
// Where even one group would not fit in registers, two neighbouring warps take half of its channels each: kParts is 2.
#pragma once

#include "common.cuh"

namespace ktray {

constexpr float kLog2OfE = 1.44269504f;

// A lane has two rows of each group, `row(0)` to `row(kLaneRows - 1)`, and of each eight channels or tokens the two
// from `column`. Scores are in powers of two.
template <class Tiles>
struct Softmax {
  static constexpr int kParts = Tiles::kParts, kGroups = Tiles::kGroups;
  static constexpr int kTokens = Tiles::kTokens, kPitch = Tiles::kPitch;
  static constexpr int kKeyPart = Tiles::kKeySize / kParts, kValuePart = Tiles::kValueSize / kParts;
  static constexpr int kLaneRows = 2 * kGroups, kWarpRows = 16 * kGroups;
  static constexpr int kRows = Tiles::kThreads / kWarp / kParts * kWarpRows;  // of a block
  static constexpr float kBelowAnyScore = -1e30f;  // finite, so that a row may see nothing of a tile
  static_assert(kParts == 1 || kGroups == 1);

  const u32 lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp, part = warp % kParts, column = lane % 4 * 2;

  __device__ Softmax() {
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) largest[r] = kBelowAnyScore;
  }

  __device__ int first_row() const { return warp / kParts * kWarpRows; }

  __device__ int row(int r) const { return first_row() + lane / 4 + 8 * r; }

  // The weighted sum of row r's values in channel 8 j + column + i of this warp's part.
  __device__ float& sum(int r, int j, int i) { return sums[r / 2][j][r % 2 * 2 + i]; }

  __device__ void load_query(int r, const u16* query) {
    query += part * kKeyPart + column;
#pragma unroll
    for (int i = 0; i < kKeyPart / 8; ++i) queries[r / 2][i / 2][i % 2 * 2 + r % 2] = read<u32>(query + 8 * i);
  }

  // Row r sees the first `visible(r)` tokens, which is never fewer than row 0 sees, and all lines are finite. The whole
  // block calls this, but a warp may have nothing to do.
  template <class Visible>
  __device__ void add_tile(u32 tile, const Visible& visible, float scale, bool busy) {
    Scores scores = {};
    if (busy) multiply_keys(tile, scores);
    if constexpr (kParts == 2) add_other_part(scores[0]);
    if (!busy) return;
    if (__any_sync(kAllLanes, visible(0) < kTokens)) {  // only at the end of a context
#pragma unroll
      for (int r = 0; r < kLaneRows; ++r) hide_later_tokens(r, scores, visible(r) - (int)column);
    }
    exponentiate(scores, scale);
    add_values(tile, scores);
  }

  // Turns the row's sums into its mean, and returns the logarithm of its weight: 0 and -inf if it saw nothing.
  __device__ float finish(int r) {
    const float whole = quad_reduce(total[r], Sum{});
    scale_row(r, whole > 0.f ? 1.f / whole : 0.f);
    return largest[r] + log2f(whole);
  }

  // Goes on from what `finish` gave, once the row's sums hold its mean.
  __device__ void resume(int r, float weight) { largest[r] = weight, total[r] = 0.25f; }

 private:
  using Scores = float[kGroups][kTokens / 8][4];
  static constexpr int kLaneScores = kTokens / 4;  // of one row

  u32 queries[kGroups][kKeyPart / 16][4];
  float sums[kGroups][kValuePart / 8][4] = {};
  float largest[kLaneRows], total[kLaneRows] = {};  // a row's total is that of its four lanes

  __device__ static float& score(Scores& scores, int r, int i) { return scores[r / 2][i / 2][r % 2 * 2 + i % 2]; }

  __device__ void multiply_keys(u32 tile, Scores& scores) const {
    const u32 own = tile + (lane % 8 + lane / 16 * 8) * kPitch + lane / 8 % 2 * 16 + part * 2 * kKeyPart;
#pragma unroll
    for (int i = 0; i < kKeyPart / 16; ++i) {
#pragma unroll
      for (int n = 0; n < kTokens / 16; ++n) {
        u32 keys[4];
        load_matrices(keys, own + 16 * n * kPitch + 32 * i);
#pragma unroll
        for (int group = 0; group < kGroups; ++group) {
          mma_halves(scores[group][2 * n], queries[group][i], keys[0], keys[1]);
          mma_halves(scores[group][2 * n + 1], queries[group][i], keys[2], keys[3]);
        }
      }
    }
  }

  // The barrier that comes with the next tile keeps its scores from overwriting these too early.
  __device__ void add_other_part(float (&scores)[kTokens / 8][4]) const {
    __shared__ float4 exchange[kTokens / 8][Tiles::kThreads];
#pragma unroll
    for (int n = 0; n < kTokens / 8; ++n) {
      exchange[n][threadIdx.x] = {scores[n][0], scores[n][1], scores[n][2], scores[n][3]};
    }
    __syncthreads();
#pragma unroll
    for (int n = 0; n < kTokens / 8; ++n) {
      const float4 other = exchange[n][threadIdx.x ^ kWarp];
      scores[n][0] += other.x, scores[n][1] += other.y, scores[n][2] += other.z, scores[n][3] += other.w;
    }
  }

  __device__ static void hide_later_tokens(int r, Scores& scores, int visible) {
#pragma unroll
    for (int i = 0; i < kLaneScores; ++i) {
      if (i / 2 * 8 + i % 2 >= visible) score(scores, r, i) = minus_infinity();
    }
  }

  __device__ void exponentiate(Scores& scores, float scale) {
    float top[kLaneRows];
    bool has_risen = false;
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      top[r] = largest[r];
#pragma unroll
      for (int i = 0; i < kLaneScores; ++i) {
        // Fused with the subtraction below, this product would leave a huge top score a rounding error above itself.
        score(scores, r, i) = __fmul_rn(score(scores, r, i), scale);
        top[r] = fmaxf(top[r], score(scores, r, i));
      }
      top[r] = quad_reduce(top[r], Max{});
      has_risen |= top[r] > largest[r];
    }
    if (__any_sync(kAllLanes, has_risen)) {  // seldom, in a long context
#pragma unroll
      for (int r = 0; r < kLaneRows; ++r) {
        const float fade = power_of_two(largest[r] - top[r]);
        scale_row(r, fade);
        total[r] *= fade;
        largest[r] = top[r];
      }
    }
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
#pragma unroll
      for (int i = 0; i < kLaneScores; ++i) {
        total[r] += score(scores, r, i) = power_of_two(score(scores, r, i) - largest[r]);
      }
    }
  }

  __device__ void add_values(u32 tile, const Scores& weights) {
    const u32 own = tile + lane % 16 * kPitch + lane / 16 * 16 + Tiles::kValueStart + part * 2 * kValuePart;
#pragma unroll
    for (int n = 0; n < kTokens / 16; ++n) {
      u32 halves[kGroups][4];
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float* pair = weights[group][2 * n + i / 2] + i % 2 * 2;
          halves[group][i] = round_to_halves(pair[0], pair[1]);
        }
      }
#pragma unroll
      for (int j = 0; j < kValuePart / 16; ++j) {
        u32 values[4];
        load_matrices_transposed(values, own + 16 * n * kPitch + 32 * j);
#pragma unroll
        for (int group = 0; group < kGroups; ++group) {
          mma_halves(sums[group][2 * j], halves[group], values[0], values[1]);
          mma_halves(sums[group][2 * j + 1], halves[group], values[2], values[3]);
        }
      }
    }
  }

  __device__ void scale_row(int r, float factor) {
#pragma unroll
    for (int j = 0; j < kValuePart / 8; ++j) sum(r, j, 0) *= factor, sum(r, j, 1) *= factor;
  }
};

}  // namespace ktray
