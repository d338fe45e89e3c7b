#include "cpu/experts.h"

namespace ktray {

Experts::Experts(std::vector<int> cpus, bool shares_cores, int hidden, int top_k, int max_tokens)
    : pool_(std::move(cpus), shares_cores), hidden_(hidden), top_k_(top_k), max_tokens_(max_tokens) {
  if (hidden < 1 || top_k < 1 || max_tokens < 1) {
    throw std::invalid_argument("hidden, top_k and max_tokens must be positive");
  }
}

void Experts::add_layer(int number, std::vector<Expert> experts) {
  Layer layer{std::move(experts)};
  for (const Expert& expert : layer.experts) {
    const auto& [gate, up, down] = expert;
    if (gate.columns != hidden_ || up.columns != hidden_ || down.rows != hidden_ || up.rows != gate.rows ||
        down.columns != gate.rows) {
      throw std::invalid_argument("layer " + std::to_string(number) + ": gate and up must be [width, " +
                                  std::to_string(hidden_) + "] and down the reverse");
    }
    layer.input_encodings |= Activations::encoding_of(gate) | Activations::encoding_of(up);
    inner_encodings_ |= Activations::encoding_of(down);
    max_width_ = std::max(max_width_, expert.width());
  }
  inputs_.reserve(layer.input_encodings, max_tokens_, hidden_);
  inner_.reserve(inner_encodings_, size_t(max_tokens_) * top_k_, max_width_);
  if (countdowns_.size() < layer.experts.size()) countdowns_ = std::vector<Countdown>(layer.experts.size());
  layers_[number] = std::move(layer);
}

int Experts::run(int number, int tokens, const float* x, const int32_t* ids, const float* weights, float* out) {
  const auto found = layers_.find(number);
  if (found == layers_.end()) throw std::invalid_argument("no experts for layer " + std::to_string(number));
  if (tokens < 0 || tokens > max_tokens_) {
    throw std::invalid_argument(std::to_string(tokens) + " tokens, but the experts have room for " +
                                std::to_string(max_tokens_));
  }
  const Layer& layer = found->second;
  group_by_expert(layer, tokens, ids, weights);
  if (groups_.empty()) {
    pool_.for_rows(tokens, hidden_, [&](int token) { std::fill_n(out + size_t(token) * hidden_, hidden_, 0.0f); });
    return 0;
  }

  if (std::ssize(visitors_) < tokens) {
    pool_.for_rows(tokens, hidden_, [&](int token) {
      if (!std::ranges::binary_search(visitors_, token)) std::fill_n(out + size_t(token) * hidden_, hidden_, 0.0f);
    });
  }
  pool_.for_rows(visitors_.size(), hidden_, [&](int index) {
    const int token = visitors_[index];
    inputs_.store(layer.input_encodings, token, x + size_t(token) * hidden_, hidden_);
  });
  pool_.run(panels_, [&](Item item) { activate(item); });

  // An item owns some output columns across all experts, so no two threads add to the same sum. With few visits
  // the smallest items balance best; with many, larger ones reuse an expert's activations while they are cached.
  const bool crowded = visits_.size() >= 4 * groups_.size();
  const int step = crowded ? kPanelRows : groups_[0].expert->down.type->rows_at_once;
  const int rows = crowded ? step * std::clamp(hidden_ / (step * 4 * pool_.threads()), 1, 4) : step;
  pool_.run((hidden_ + rows - 1) / rows, [&](Item item) {
    const int first = item.index * rows;
    project(first, std::min(rows, hidden_ - first), step, item.has_next, out);
  });
  return groups_.size();
}

double Experts::read_bandwidth(double seconds) {
  std::vector<Panel> matrices;
  for (const auto& [number, layer] : layers_) {
    for (const auto& [gate, up, down] : layer.experts) {
      for (const Matrix* matrix : {&gate, &up, &down}) matrices.push_back(matrix->panel(0, matrix->rows));
    }
  }
  if (matrices.empty()) throw std::invalid_argument("there are no experts to read");

  using Clock = std::chrono::steady_clock;
  const auto elapsed = [start = Clock::now()] { return std::chrono::duration<double>(Clock::now() - start).count(); };
  std::atomic<size_t> bytes = 0;
  pool_.run(pool_.threads(), [&](Item) {
    do {
      bytes += kernels().read(matrices[matrices_read_++ % matrices.size()]);
    } while (elapsed() < seconds);
  });
  pool_.rest();
  return bytes / elapsed();
}

// Groups are in the order of their experts, which fixes the order of a token's sum whatever the batch holds.
void Experts::group_by_expert(const Layer& layer, int tokens, const int32_t* ids, const float* weights) {
  const int experts = layer.experts.size();
  ids_.assign(ids, ids + tokens * top_k_);  // another process could change the originals after the check
  cursors_.assign(experts, 0);
  for (const int32_t id : ids_) {
    if (id == kElsewhere) continue;
    if (id < 0 || id >= experts) {
      throw std::invalid_argument("expert " + std::to_string(id) + " was chosen, but the layer has " +
                                  std::to_string(experts));
    }
    ++cursors_[id];
  }

  groups_.clear();
  panels_ = 0;
  int first_visit = 0;
  for (int id = 0; id < experts; ++id) {
    const int visits = cursors_[id];
    const Expert& expert = layer.experts[id];
    cursors_[id] = first_visit;
    if (visits && expert.width()) {
      const int panels = (expert.width() + kPanelRows - 1) / kPanelRows;
      countdowns_[groups_.size()].left.store(panels, std::memory_order_relaxed);
      groups_.push_back({&expert, first_visit, visits, panels_});
      panels_ += panels;
    }
    first_visit += visits;
  }

  visits_.resize(first_visit);
  visitors_.clear();
  for (int token = 0, index = 0; token < tokens; ++token) {
    for (int choice = 0; choice < top_k_; ++choice, ++index) {
      if (ids_[index] == kElsewhere) continue;
      visits_[cursors_[ids_[index]]++] = {token, weights[index]};
      if (visitors_.empty() || visitors_.back() != token) visitors_.push_back(token);
    }
  }
}

// One panel of an expert's gate and the same of its up, for all its visitors.
void Experts::activate(Item item) {
  const auto group = std::ranges::upper_bound(groups_, item.index, {}, &Group::first_panel) - 1;
  const auto& [gate, up, down] = *group->expert;
  const int first_row = (item.index - group->first_panel) * kPanelRows;
  const Panel gate_panel = gate.panel(first_row), up_panel = up.panel(first_row);
  Panel next;
  if (item.has_next) {
    next = first_row + kPanelRows < gate.rows ? gate.panel(first_row + kPanelRows) : group[1].expert->gate.panel(0);
  }

  const auto inner_row = [&](int visit) { return reinterpret_cast<float*>(inner_.row(kFloat32, visit)); };
  const auto swiglu = kernels().swiglu;
  const int end = group->first_visit + group->visits;
  for (int first = group->first_visit; first < end; first += kTokensAtOnce) {
    const int count = std::min(kTokensAtOnce, end - first);
    const auto token_of = [&](int index) { return visits_[first + index].token; };
    alignas(64) float gates[kTokensAtOnce][kPanelRows], ups[kTokensAtOnce][kPanelRows];
    inputs_.multiply(*gate.type, gate_panel, count, token_of, gates, up_panel);
    inputs_.multiply(*up.type, up_panel, count, token_of, ups, next);
    for (int index = 0; index < count; ++index) {
      swiglu(gates[index], ups[index], gate_panel.rows, inner_row(first + index) + first_row);
    }
  }

  // Quantising needs whole rows. Whoever completes them does it, which saves a barrier.
  if (down.type->encoding != kFloat32 && --countdowns_[group - groups_.begin()].left == 0) {
    for (int visit = group->first_visit; visit < end; ++visit) {
      inner_.store(Activations::encoding_of(down), visit, inner_row(visit), down.columns);
    }
  }
}

// `rows` rows of every expert's down, `step` at a time, summed into those columns of `out`.
void Experts::project(int first_row, int rows, int step, bool has_next, float* out) const {
  for (const int token : visitors_) std::fill_n(out + size_t(token) * hidden_ + first_row, rows, 0.0f);
  const int end_row = first_row + rows;
  const auto add_scaled = kernels().add_scaled;
  for (auto group = groups_.begin(); group != groups_.end(); ++group) {
    const Matrix& down = group->expert->down;
    for (int row = first_row; row < end_row; row += step) {
      const Panel panel = down.panel(row, step);
      const Panel next = row + step < end_row          ? down.panel(row + step, step)
                         : group + 1 != groups_.end() ? group[1].expert->down.panel(first_row, step)
                         : has_next                   ? groups_[0].expert->down.panel(end_row, step)
                                                      : Panel{};
      const int end = group->first_visit + group->visits;
      for (int first = group->first_visit; first < end; first += kTokensAtOnce) {
        const int count = std::min(kTokensAtOnce, end - first);
        alignas(64) float sums[kTokensAtOnce][kPanelRows];
        inner_.multiply(*down.type, panel, count, [&](int index) { return first + index; }, sums, next);
        for (int index = 0; index < count; ++index) {
          const Visit& visit = visits_[first + index];
          add_scaled(sums[index], visit.weight, panel.rows, out + size_t(visit.token) * hidden_ + row);
        }
      }
    }
  }
}

}  // namespace ktray
