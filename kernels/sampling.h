// The sampling rule, shared by the CPU and the GPU so that both draw the same token.
//
// Temperature 0 takes the largest logit. Otherwise top-k keeps the logits no smaller than the k-th largest,
// and top-p then keeps the fewest of those, from the top, whose share of the kept probability (after
// temperature) reaches p; equal logits stay or go together. The token is the kept one with the largest
// (logit - largest logit) / temperature + gumbel_noise. Ties go to the lower token, and NaN counts as -inf.
//
// The noise depends only on (seed, position, token), so neither the rest of the batch nor a preemption
// changes what a request draws.
#pragma once

#ifdef __CUDACC__
#define KTRAY_SAMPLING_FN __device__ inline
#else
#include <math.h>
#define KTRAY_SAMPLING_FN static inline
#endif

namespace ktray {

// SplitMix64's output function.
KTRAY_SAMPLING_FN unsigned long long scramble(unsigned long long x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9ull;
  x = (x ^ (x >> 27)) * 0x94d049bb133111ebull;
  return x ^ (x >> 31);
}

constexpr unsigned long long kNoiseStep = 0x9e3779b97f4a7c15ull;

KTRAY_SAMPLING_FN unsigned long long noise_key(unsigned long long seed, int position) {
  return scramble(scramble(seed + kNoiseStep) + kNoiseStep * (position + 1ull));
}

// Lies between -2.82 and 44.4. The uniform number is drawn as its distance from 1, where float32 is fine
// enough for the rare large noise that an unlikely token needs.
KTRAY_SAMPLING_FN float gumbel_noise(unsigned long long key, int token) {
  const float distance = (float)(scramble(key + kNoiseStep * (token + 1ull)) | 1) * 5.421010862e-20f;
  return -logf(-log1pf(-fminf(distance, 0.99999994f)));
}

}  // namespace ktray
