#include "cpu/sampler.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <span>

#include "cpu/isa.h"
#include "sampling.h"

namespace ktray {
namespace {

using Logits = std::span<const float>;

// Its vectors are kept from row to row, so that a step allocates nothing.
class Sampler {
 public:
  int sample(Logits logits, const Draw& draw) {
    const float largest = kernels().largest(logits.data(), logits.size());
    if (!(draw.temperature > 0) || std::isinf(largest)) {
      return largest == -INFINITY ? 0 : std::ranges::find(logits, largest) - logits.begin();
    }
    odds_.resize(logits.size());
    double total = kernels().exponentials(logits.data(), largest, draw.temperature, logits.size(), odds_.data());

    float cutoff = -INFINITY;
    if (draw.top_k > 0 && draw.top_k < std::ssize(logits)) {
      cutoff = kth_largest(logits, draw.top_k);
      total = 0;
      for (size_t token = 0; token < logits.size(); ++token) {
        if (logits[token] >= cutoff) total += odds_[token];
      }
    }
    if (draw.top_p < 1) cutoff = nucleus_cutoff(logits, cutoff, total, draw.top_p);
    return race(logits, largest, cutoff, draw);
  }

 private:
  struct Candidate {
    float logit;
    float odds;  // relative to the likeliest token
  };

  // Collects what beats the k-th largest so far, and raises that bar whenever the collection has doubled.
  float kth_largest(Logits logits, size_t k) {
    float bar = -INFINITY;
    const auto raise_bar = [&] {
      std::nth_element(best_.begin(), best_.begin() + k - 1, best_.end(), std::greater());
      best_.resize(k);
      bar = best_.back();
    };
    best_.clear();
    for (const float logit : logits) {
      if (!(logit > bar)) continue;
      best_.push_back(logit);
      if (best_.size() == 2 * k) raise_bar();
    }
    if (best_.size() >= k) raise_bar();
    return bar;
  }

  // The smallest logit that top-p keeps, of those from `cutoff` up, whose odds sum to `total`.
  float nucleus_cutoff(Logits logits, float cutoff, double total, double top_p) {
    // Tokens below this are together less likely than what top-p drops.
    const float negligible = std::min((1 - top_p) * total / logits.size(), 1.0);
    candidates_.clear();
    for (size_t token = 0; token < logits.size(); ++token) {
      if (odds_[token] >= negligible && logits[token] >= cutoff) candidates_.push_back({logits[token], odds_[token]});
    }

    // Bisects by rank, with a partial ordering at each step in place of a sort.
    double missing = top_p * total;
    auto first = candidates_.begin(), last = candidates_.end();
    while (last - first > 1) {
      const auto middle = first + (last - first) / 2;
      std::nth_element(first, middle, last, [](Candidate a, Candidate b) { return a.logit > b.logit; });
      double upper = 0;
      for (auto candidate = first; candidate != middle; ++candidate) upper += candidate->odds;
      if (upper >= missing) {
        last = middle;
      } else {
        missing -= upper;
        first = middle;
      }
    }
    return first->logit;
  }

  // A token's noise is at most -log(u) for the uniform number u behind it, so the token can only lead if
  // odds / u > exp(best). That test spares nearly every token its two logarithms.
  int race(Logits logits, float largest, float cutoff, const Draw& draw) const {
    const unsigned long long key = noise_key(draw.seed, draw.position);
    const auto bar_for = [](float score) { return std::exp(score - kMargin) * 0x1p-63f; };
    float best = kBelowAnyNoise, bar = bar_for(best);
    int winner = 0;
    for (int token = 0; token < std::ssize(logits); ++token) {
      if (!(logits[token] >= cutoff)) continue;
      const int64_t uniform = scramble(key + kNoiseStep * (token + 1ull)) >> 1;
      if (odds_[token] <= bar * uniform) continue;
      const float score = (logits[token] - largest) / draw.temperature + gumbel_noise(key, token);
      if (score > best) {
        best = score;
        winner = token;
        bar = bar_for(best);
      }
    }
    return winner;
  }

  static constexpr float kBelowAnyNoise = -3;  // so the likeliest token scores more
  static constexpr float kMargin = 0.01f;      // far more than rounding moves a score

  std::vector<float> odds_, best_;
  std::vector<Candidate> candidates_;
};

}  // namespace

std::vector<int> sample(Pool& pool, const View& logits, const std::vector<Draw>& draws) {
  if (std::ssize(draws) != logits.tokens) throw std::invalid_argument("each row of logits needs its own settings");
  std::vector<int> tokens(draws.size());
  pool.run(logits.tokens, [&](Item item) {
    thread_local Sampler sampler;
    tokens[item.index] = sampler.sample(Logits(logits.row(item.index), logits.columns), draws[item.index]);
  });
  return tokens;
}

}  // namespace ktray
