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
//
// Few tokens matter, so it notes the largest logit of each chunk and passes over the chunks that are too low.
class Sampler {
 public:
  int sample(Logits logits, const Draw& draw) {
    logits_ = logits;
    peaks_.resize((logits.size() + kChunk - 1) / kChunk);
    const Kernels& table = kernels();
    for (size_t index = 0; index < peaks_.size(); ++index) {
      peaks_[index] = table.largest(chunk(index).data(), chunk(index).size());
    }
    const float largest = table.largest(peaks_.data(), peaks_.size());
    if (!(draw.temperature > 0) || std::isinf(largest)) {
      int best = -1;
      for_tokens_from(largest, [&](int token) { best = best < 0 ? token : best; });
      return largest == -INFINITY ? 0 : best;
    }

    const bool has_top_k = draw.top_k > 0 && draw.top_k < std::ssize(logits);
    float cutoff = has_top_k ? kth_largest(draw.top_k) : -INFINITY;
    odds_.resize(logits.size());
    double total = 0;
    for (size_t index = 0; index < peaks_.size(); ++index) {
      if (peaks_[index] < cutoff) continue;
      total += table.exponentials(chunk(index).data(), largest, draw.temperature, chunk(index).size(),
                                  odds_.data() + index * kChunk);
    }
    if (has_top_k) {
      total = 0;
      for_tokens_from(cutoff, [&](int token) { total += odds_[token]; });
    }
    if (draw.top_p < 1) {
      // Tokens with lower odds than this are together less likely than what top-p drops.
      const double negligible = std::min((1 - draw.top_p) * total / logits.size(), 1.0);
      const float floor = largest + draw.temperature * (std::log(negligible) - kMargin);
      cutoff = nucleus_cutoff(std::max(cutoff, std::nextafter(floor, -INFINITY)), draw.top_p * total);
    }
    return race(largest, cutoff, draw);
  }

 private:
  static constexpr size_t kChunk = 128;
  static constexpr float kBelowAnyNoise = -3;  // so the likeliest token scores more
  static constexpr float kMargin = 0.01f;      // far more than rounding moves a score

  struct Candidate {
    float logit;
    float odds;
  };

  Logits chunk(size_t index) const {
    return logits_.subspan(index * kChunk, std::min(kChunk, logits_.size() - index * kChunk));
  }

  // Visits the tokens whose logit is at least `floor`, in order.
  template <class Visit>
  void for_tokens_from(float floor, const Visit& visit) const {
    for (size_t index = 0; index < peaks_.size(); ++index) {
      if (peaks_[index] < floor) continue;
      int token = index * kChunk;
      for (const float logit : chunk(index)) {
        if (logit >= floor) visit(token);
        ++token;
      }
    }
  }

  float kth_largest(size_t k) {
    const auto kth_of_best = [&] {
      if (best_.size() < k) return -INFINITY;
      std::nth_element(best_.begin(), best_.begin() + k - 1, best_.end(), std::greater());
      return best_[k - 1];
    };
    // The k-th largest peak is a lower bound.
    best_ = peaks_;
    const float floor = kth_of_best();
    best_.clear();
    for_tokens_from(floor, [&](int token) { best_.push_back(logits_[token]); });
    return kth_of_best();
  }

  // The logit at which the odds, summed from the top, reach `missing`. It is known to be at least `floor`.
  float nucleus_cutoff(float floor, double missing) {
    candidates_.clear();
    for_tokens_from(floor, [&](int token) { candidates_.push_back({logits_[token], odds_[token]}); });

    // Bisects by rank, with a partial ordering at each step in place of a sort.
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
  int race(float largest, float cutoff, const Draw& draw) const {
    const unsigned long long key = noise_key(draw.seed, draw.position);
    const auto bar_for = [](float score) { return std::exp(score - kMargin) * 0x1p-63f; };
    float best = kBelowAnyNoise, bar = bar_for(best);
    int winner = 0;
    for_tokens_from(cutoff, [&](int token) {
      const int64_t uniform = scramble(key + kNoiseStep * (token + 1ull)) >> 1;
      if (odds_[token] <= bar * uniform) return;
      const float score = (logits_[token] - largest) / draw.temperature + gumbel_noise(key, token);
      if (score > best) {
        best = score;
        winner = token;
        bar = bar_for(best);
      }
    });
    return winner;
  }

  Logits logits_;
  std::vector<float> odds_;  // relative to the likeliest token
  std::vector<float> peaks_, best_;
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
