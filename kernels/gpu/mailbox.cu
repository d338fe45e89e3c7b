// The GPU's side of an expert call. The mailbox is host memory, which these kernels read and write in place.
#include "../mailbox.h"

namespace ktray {

// One block, so that a barrier is enough to put the payload before the request.
__global__ void mailbox_send(volatile MailboxHeader* header, float4* x_slot, int* ids_slot, float* weights_slot,
                             const float4* x, const int* ids, const float* weights, int layer, int tokens, int hidden,
                             int top_k) {
  const unsigned previous = threadIdx.x == 0 ? header->request : 0;
  for (int i = threadIdx.x; i < tokens * hidden / 4; i += blockDim.x) x_slot[i] = x[i];
  for (int i = threadIdx.x; i < tokens * top_k; i += blockDim.x) {
    ids_slot[i] = ids[i];
    weights_slot[i] = weights[i];
  }
  if (threadIdx.x == 0) {
    header->layer = layer;
    header->tokens = tokens;
  }
  __syncthreads();
  if (threadIdx.x == 0) {
    __threadfence_system();
    header->request = previous + 1;
  }
}

// One block per token. Gives up after `patience` clock cycles without a heartbeat. The error stays set, so
// the rest of the step does not wait again, and the host finds it afterwards.
__global__ void mailbox_receive(volatile MailboxHeader* header, const float4* out_slot, float4* residual, int hidden,
                                long long patience) {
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
  const int row = blockIdx.x * hidden / 4;
  for (int i = row + threadIdx.x; i < row + hidden / 4; i += blockDim.x) {
    const float4 part = __ldcv(out_slot + i);  // not from a cache, which may hold the previous layer's
    const float4 sum = residual[i];
    residual[i] = make_float4(sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w);
  }
}

}  // namespace ktray
