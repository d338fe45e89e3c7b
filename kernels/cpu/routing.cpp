#include "cpu/routing.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <numeric>

#include "cpu/isa.h"

namespace ktray {
namespace {

// Keeps the `count` best of `candidates`, best first.
void keep_best(std::vector<int>& candidates, int count, const std::vector<float>& worth) {
  std::partial_sort(candidates.begin(), candidates.begin() + count, candidates.end(),
                    [&](int a, int b) { return worth[a] > worth[b] || (worth[a] == worth[b] && a < b); });
  candidates.resize(count);
}

float ordered(float value) { return std::isnan(value) ? -INFINITY : value; }

// Its vectors are kept from token to token, so that a step allocates nothing.
class Router {
 public:
  void route(const float* logits, int experts, const float* bias, const Routing& routing, int32_t* ids,
             float* weights) {
    score(logits, experts, routing.sigmoid);
    ranks_.resize(experts);
    for (int expert = 0; expert < experts; ++expert) {
      ranks_[expert] = ordered(scores_[expert] + (bias ? bias[expert] : 0));
    }
    choose_groups(routing);
    keep_best(candidates_, routing.top_k, ranks_);

    float total = 0;
    for (const int expert : candidates_) total += scores_[expert];
    const float divisor = routing.normalise ? std::max(total, FLT_MIN) : 1;
    for (const int expert : candidates_) {
      *ids++ = expert;
      *weights++ = scores_[expert] / divisor * routing.scale;
    }
  }

 private:
  void score(const float* logits, int experts, bool sigmoid) {
    scores_.resize(experts);
    if (sigmoid) {
      for (int expert = 0; expert < experts; ++expert) scores_[expert] = 1 / (1 + std::exp(-logits[expert]));
      return;
    }
    const float total = kernels().exponentials(logits, kernels().largest(logits, experts), 1, experts, scores_.data());
    for (float& score : scores_) score /= total;
  }

  // Leaves the experts of the best groups in candidates_.
  void choose_groups(const Routing& routing) {
    const int size = ranks_.size() / routing.groups;
    groups_.resize(routing.groups);
    std::iota(groups_.begin(), groups_.end(), 0);
    if (routing.groups > 1) {
      group_worth_.resize(routing.groups);
      for (const int group : groups_) {
        float best = -INFINITY, second = -INFINITY;
        for (int expert = group * size; expert < (group + 1) * size; ++expert) {
          second = std::max(second, std::min(best, ranks_[expert]));
          best = std::max(best, ranks_[expert]);
        }
        group_worth_[group] = routing.group_terms == 1 ? best : ordered(best + second);
      }
      keep_best(groups_, routing.top_groups, group_worth_);
    }
    candidates_.resize(groups_.size() * size);
    for (size_t index = 0; index < groups_.size(); ++index) {
      std::iota(candidates_.begin() + index * size, candidates_.begin() + (index + 1) * size, groups_[index] * size);
    }
  }

  std::vector<float> scores_, ranks_, group_worth_;
  std::vector<int> groups_, candidates_;
};

}  // namespace

void route(Pool& pool, const View& logits, const float* bias, const Routing& routing, int32_t* ids, float* weights) {
  if (routing.top_groups < 1 || routing.top_groups > routing.groups || routing.top_k < 1 ||
      routing.top_k > logits.columns / routing.groups * routing.top_groups) {
    throw std::invalid_argument("the routing asks for more experts or groups than there are");
  }
  // Choosing costs far more for each value than the arithmetic that for_rows has in mind.
  pool.for_rows(logits.tokens, 16 * logits.columns, [&](int token) {
    thread_local Router router;
    router.route(logits.row(token), logits.columns, bias, routing, ids + token * routing.top_k,
                 weights + token * routing.top_k);
  });
}

}  // namespace ktray
