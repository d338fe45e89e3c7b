// The GPU's side of an expert call. The mailbox is host memory, which these kernels read and write in place.
#include "../mailbox.h"
#include "division.cuh"

namespace ktray {

// What a layer's kernels leave for each other, and their times so far in nanoseconds.
struct Calls {
  u64 in_rounds;   // from a layer's first send to its last receive
  u64 in_kernels;  // sending and receiving
  u64 started;
  u64 posted;
};

__device__ inline u64 nanoseconds() {
  u64 time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

// One block, so that a barrier is enough to put the payload before the request. Each shard's launch divides the
// experts anew, which is quicker than a launch for that, and the first reports the division.
__global__ void __launch_bounds__(kDivisionThreads)
    mailbox_send(volatile MailboxHeader* header, float4* x_slot, int* ids_slot, float* weights_slot, const float4* x,
                 const int* ids, const float* weights, const Division division, Calls* calls, int is_first,
                 int always_post, int layer, int tokens, int hidden, int top_k) {
  __shared__ int numbers[kDivisionThreads];
  take_turn();
  const u64 start = nanoseconds();
  const unsigned previous = threadIdx.x == 0 ? header->request : 0;
  const int pairs = tokens * top_k;
  for (int i = threadIdx.x; i < tokens * hidden / 4; i += kDivisionThreads) x_slot[i] = x[i];
  const Share share = divide(division, ids, pairs, numbers);
  for (int i = threadIdx.x; i < pairs; i += kDivisionThreads) {
    ids_slot[i] = numbers[ids[i]] < 0 ? ids[i] : -1;
    weights_slot[i] = weights[i];
  }
  if (threadIdx.x == 0) {
    header->layer = layer;
    header->tokens = tokens;
  }
  __syncthreads();
  if (threadIdx.x == 0) {
    const bool post = share.for_shards || always_post;
    if (post) {
      __threadfence_system();
      header->request = previous + 1;
    }
    calls->posted = post;
    if (is_first) calls->started = start;
    atomicAdd(&calls->in_kernels, nanoseconds() - start);
  }
  if (is_first) report(division, share, ids, pairs, numbers);
}

// One block per token, once the shard is done.
__device__ inline void add_answer(const float4* out_slot, float4* residual, int hidden) {
  const i64 row = (i64)blockIdx.x * hidden / 4;
  for (i64 i = row + threadIdx.x; i < row + hidden / 4; i += blockDim.x) {
    const float4 part = __ldcv(out_slot + i);  // not from a cache, which may hold the previous layer's
    const float4 sum = residual[i];
    residual[i] = make_float4(sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w);
  }
}

__global__ void mailbox_add(const float4* out_slot, float4* residual, int hidden) {
  add_answer(out_slot, residual, hidden);
}

// Gives up after `patience` clock cycles without a heartbeat. The error stays set, so the rest of the step does not
// wait again, and the host finds it afterwards. `times`, in host memory, is given for a layer's last shard.
__global__ void __launch_bounds__(1024) mailbox_receive(volatile MailboxHeader* header, const float4* out_slot,
                                                        float4* residual, Calls* calls, u64* times, int hidden,
                                                        long long patience) {
  take_turn();
  const u64 start = nanoseconds();
  const Calls before = *calls;
  if (before.posted) {
    if (threadIdx.x == 0) {
      const unsigned request = header->request;
      unsigned heartbeat = 0;
      long long last_beat = clock64();
      // Every read crosses the bus, so the other words are looked at only now and then.
      for (unsigned polls = 1; header->done != request; ++polls) {
        if (polls % 1024) continue;
        if (header->error) break;
        const unsigned beat = header->heartbeat;
        if (beat != heartbeat) last_beat = clock64();
        heartbeat = beat;
        if (clock64() - last_beat > patience) header->error = kServerSilent;
      }
      __threadfence_system();
    }
    __syncthreads();
    add_answer(out_slot, residual, hidden);
  }
  if (blockIdx.x == 0 && threadIdx.x == 0) {
    const u64 end = nanoseconds();
    calls->in_kernels = before.in_kernels + end - start;
    if (times) {
      times[0] = calls->in_rounds = before.in_rounds + end - before.started;
      times[1] = before.in_kernels + end - start;
    }
  }
}

}  // namespace ktray
