// Draws tokens by the rule in kernels/sampling.h, in time linear in the vocabulary.
#pragma once

#include <cstdint>
#include <vector>

#include "cpu/pool.h"
#include "cpu/view.h"

namespace ktray {

struct Draw {
  float temperature;
  int64_t top_k;
  double top_p;
  uint64_t seed;
  int position;
};

// One token for each row of `logits`.
std::vector<int> sample(Pool& pool, const View& logits, const std::vector<Draw>& draws);

}  // namespace ktray
