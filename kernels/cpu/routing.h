// Chooses experts from a router's logits, by the rule in ktray/ops/routing.py.
#pragma once

#include <cstdint>

#include "cpu/pool.h"
#include "cpu/view.h"

namespace ktray {

struct Routing {
  int top_k;
  bool sigmoid;
  bool normalise;
  float scale;
  int groups;
  int top_groups;
  int group_terms;
};

// `bias` may be null. `ids` and `weights` are [tokens, top_k].
void route(Pool& pool, const View& logits, const float* bias, const Routing& routing, int32_t* ids, float* weights);

}  // namespace ktray
