// Brings keys and values from the paged cache into shared memory, as the float16 tiles that softmax.cuh reads.
//
// There is one struct for each kind of cache. `start` begins to fetch the tile at a position, and `arrive` waits for it
// and returns its address. The whole block calls both, and may start the next tile before it has read this one.
#pragma once

#include "fp8_pages.cuh"

namespace ktray {

// What one block reads of a sequence.
struct Context {
  u8 *keys, *values;  // a layer's pages; only grouped-query attention in float16 keeps the two apart
  const int* table;   // the sequence's page numbers
  int kv_heads, kv_head;
  int end;  // lines from this position on repeat the token before it, so that all lines are finite

  __device__ u32 slot(int position) const { return slot_of(table, min(position, end - 1)); }
};

// Float16 is copied straight into one of two tiles, which take turns. Eight threads share a token.
template <int kThreadCount, int kTokenCount, int kLineBytes>
struct TwoTiles {
  static constexpr int kThreads = kThreadCount, kTokens = kTokenCount, kPitch = kLineBytes + 16;
  static constexpr int kTokensAtOnce = kThreads / 8;

  const u32 both = shared_address(dynamic_shared_memory()), line = threadIdx.x / 8, own = threadIdx.x % 8 * 16;

  __device__ u32 tile(u32 first) const { return both + first / kTokens % 2 * kTokens * kPitch; }

  __device__ void fetch(u32 to, const u8* from, int bytes) const {
#pragma unroll
    for (int i = 0; i < bytes; i += 128) start_copy(to + own + i, from + own + i);
  }

  __device__ u32 arrive(int first) const {
    await_copies<0>();
    __syncthreads();
    return tile(first);
  }
};

// A warp's tokens and groups are as many as its registers hold.
template <int kSize, int kTokenCount, int kGroupCount>
struct GqaTiles : TwoTiles<128, kTokenCount, 4 * kSize> {
  static constexpr int kKeySize = kSize, kValueSize = kSize, kValueStart = 2 * kSize;
  static constexpr int kParts = 1, kGroups = kGroupCount;

  __device__ void start(const Context& context, int first) const {
#pragma unroll
    for (int i = 0; i < kTokenCount; i += this->kTokensAtOnce) {
      const i64 head = (i64)context.slot(first + i + this->line) * context.kv_heads + context.kv_head;
      const u32 to = this->tile(first) + (i + this->line) * this->kPitch;
      this->fetch(to, context.keys + head * 2 * kSize, 2 * kSize);
      this->fetch(to + kValueStart, context.values + head * 2 * kSize, 2 * kSize);
    }
    end_copy_group();
  }
};

struct MlaTiles : TwoTiles<256, 32, 2 * (kRank + kRopeSize)> {
  static constexpr int kKeySize = kRank + kRopeSize, kValueSize = kRank, kValueStart = 0, kParts = 2, kGroups = 1;
  static_assert(kTokensAtOnce == kTokens);

  __device__ void start(const Context& context, int first) const {
    fetch(tile(first) + line * kPitch, context.keys + (i64)context.slot(first + line) * 2 * kKeySize, 2 * kKeySize);
    end_copy_group();
  }
};

// FP8 is widened to halves once for all rows of the block. Each thread copies some 16-byte chunks of one token to a
// place of its own, and later from there into the tile. Dynamic shared memory holds the tile, then those places.
template <int kThreadCount, int kLineBytes>
struct Staging {
  static constexpr int kThreads = kThreadCount, kTokens = 32, kPitch = kLineBytes + 16;
  static constexpr int kStep = 16 * kThreads / kTokens;  // bytes from one of a thread's chunks to the next

  const u32 token = threadIdx.x / 4 % kTokens, own = (threadIdx.x % 4 + threadIdx.x / (4 * kTokens) * 4) * 16;
  const u32 tile = shared_address(dynamic_shared_memory());

  // `at` and the others count the bytes of a token that are staged before these.
  __device__ void fetch(int at, const void* from, int bytes) const {
#pragma unroll
    for (int i = 0; i < bytes; i += kStep) start_copy(tile + place(at + i), (const u8*)from + own + i);
  }

  // Waits for the staged chunks and for the last reader of the tile, and then has `fill` write the tile.
  template <class Fill>
  __device__ u32 refill(const Fill& fill) const {
    await_copies<0>();
    __syncthreads();
    fill();
    __syncthreads();
    return tile;
  }

  __device__ void widen(int at, int to, int bytes, const Widener& widener) const {
    uint4* out = line(to + 2 * own);
#pragma unroll
    for (int i = 0; i < bytes; i += kStep) {
      const uint4 codes = staged(at + i);
      out[i / 8] = widener(codes.x, codes.y);
      out[i / 8 + 1] = widener(codes.z, codes.w);
    }
  }

  __device__ uint4 staged(int at) const { return read<uint4>(dynamic_shared_memory() + place(at)); }

  __device__ uint4* line(int byte) const { return (uint4*)(dynamic_shared_memory() + token * kPitch + byte); }

 private:
  __device__ u32 place(int at) const { return kTokens * kPitch + at * kTokens + threadIdx.x * 16; }
};

template <int kSize>
struct Fp8GqaTiles : Staging<128, 4 * kSize> {
  static constexpr int kKeySize = kSize, kValueSize = kSize, kValueStart = 2 * kSize, kParts = 1, kGroups = 1;
  float key_scale, value_scale;

  __device__ void start(const Context& context, int first) {
    const GqaEntry entry(context.keys, context.slot(first + this->token), context.kv_heads, context.kv_head, kSize);
    this->fetch(0, entry.key, kSize);
    this->fetch(kSize, entry.value, kSize);
    key_scale = *entry.key_scale, value_scale = *entry.value_scale;
    end_copy_group();
  }

  __device__ u32 arrive(int) const {
    return this->refill([&] {
      this->widen(0, 0, kSize, Widener(key_scale));
      this->widen(kSize, kValueStart, kSize, Widener(value_scale));
    });
  }
};

struct Fp8MlaTiles : Staging<256, 2 * (kRank + kRopeSize)> {
  static constexpr int kKeySize = kRank + kRopeSize, kValueSize = kRank, kValueStart = 0, kParts = 2, kGroups = 1;
  static_assert(2 * kRopeSize == kStep);
  float scale;

  __device__ void start(const Context& context, int first) {
    const MlaEntry entry(context.keys, context.slot(first + token));
    fetch(0, entry.latent, kRank);
    fetch(kRank, entry.rotated, 2 * kRopeSize);
    scale = *entry.scale;
    end_copy_group();
  }

  __device__ u32 arrive(int) const {
    return refill([&] {
      widen(0, 0, kRank, Widener(scale));
      *line(2 * kRank + own) = staged(kRank);
    });
  }
};

}  // namespace ktray
