#include "cpu/experts.h"

#include <utility>

namespace ktray {
namespace {

constexpr size_t kCachedInner = 768 << 10;  // activations that stay in the L2 cache while weights stream through it
constexpr int kWideStripsPerThread = 4;
constexpr size_t kMostStripSums = 512 << 10;
constexpr size_t kMostWishes = 16;

}  // namespace

Experts::Experts(std::vector<int> cpus, bool shares_cores, int hidden, int top_k, int max_tokens)
    : pool_(std::move(cpus), shares_cores),
      hidden_(hidden),
      top_k_(top_k),
      max_tokens_(max_tokens),
      scratch_(pool_.threads()) {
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
  for (Scratch& scratch : scratch_) scratch.inputs.reserve(layer.input_encodings, kTokensAtOnce, hidden_);
  const size_t groups = layer.experts.size() + size_t(max_tokens_) * top_k_ / kTokensAtOnce;
  if (countdowns_.size() < groups) countdowns_ = std::vector<Countdown>(groups);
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
  const int experts_read = group_by_expert(layer, tokens, ids, weights);
  if (std::ssize(visitors_) < tokens) {
    pool_.for_rows(tokens, hidden_, [&](int token) {
      if (!std::ranges::binary_search(visitors_, token)) std::fill_n(out + size_t(token) * hidden_, hidden_, 0.0f);
    });
  }
  if (visitors_.empty()) return 0;

  pool_.for_rows(visitors_.size(), hidden_, [&](int visitor) {
    inputs_.store(layer.input_encodings, visitor, x + size_t(visitors_[visitor]) * hidden_, hidden_);
  });

  const Strips strips = divide_columns();
  for (Scratch& scratch : scratch_) {
    scratch.gathered = nullptr;
    scratch.sums.reserve(visitors_.size() * strips.widest());
  }
  pool_.run(panels_, [&](Item item) {
    activate(item, layer.input_encodings);
    if (!item.has_next) wish_for_strip(strips, item);
  });
  pool_.run(strips.count, [&](Item item) {
    project(strips.start(item.index), std::min(hidden_, strips.start(item.index + 1)), item, out);
  });
  return experts_read;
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
// Returns the number of experts that have any.
int Experts::group_by_expert(const Layer& layer, int tokens, const int32_t* ids, const float* weights) {
  const int experts = layer.experts.size();
  ids_.assign(ids, ids + tokens * top_k_);  // another process could change the originals after the check
  cursors_.assign(experts, 0);
  for (int32_t& id : ids_) {
    if (id < kElsewhere || id >= experts) {
      throw std::invalid_argument("expert " + std::to_string(id) + " was chosen, but the layer has " +
                                  std::to_string(experts));
    }
    if (id == kElsewhere || !layer.experts[id].width()) {
      id = kElsewhere;
    } else {
      ++cursors_[id];
    }
  }

  groups_.clear();
  panels_ = 0;
  int first_visit = 0, experts_read = 0;
  for (int id = 0; id < experts; ++id) {
    const Expert& expert = layer.experts[id];
    int left = std::exchange(cursors_[id], first_visit);
    experts_read += left > 0;
    for (int parts = (left + kTokensAtOnce - 1) / kTokensAtOnce; parts; --parts) {
      const int visits = std::min(left, (left + parts * kRowsLoaded - 1) / (parts * kRowsLoaded) * kRowsLoaded);
      const int panels = (expert.width() + kPanelRows - 1) / kPanelRows;
      countdowns_[groups_.size()].left.store(panels, std::memory_order_relaxed);
      groups_.push_back({&expert, first_visit, visits, panels_});
      panels_ += panels;
      first_visit += visits;
      left -= visits;
    }
  }

  visits_.resize(first_visit);
  visitors_.clear();
  for (int token = 0, index = 0; token < tokens; ++token) {
    for (int choice = 0; choice < top_k_; ++choice, ++index) {
      if (ids_[index] == kElsewhere) continue;
      if (visitors_.empty() || visitors_.back() != token) visitors_.push_back(token);
      visits_[cursors_[ids_[index]]++] = {int(visitors_.size()) - 1, weights[index]};
    }
  }
  return experts_read;
}

// One panel of an expert's gate and the same of its up, for one group.
void Experts::activate(Item item, unsigned encodings) {
  const Group* group = &std::ranges::upper_bound(groups_, item.index, {}, &Group::first_panel)[-1];
  const auto& [gate, up, down] = *group->expert;
  const int first_row = (item.index - group->first_panel) * kPanelRows;
  const Panel gate_panel = gate.panel(first_row), up_panel = up.panel(first_row);
  Panel next;
  if (item.has_next) {
    next = first_row + kPanelRows < gate.rows ? gate.panel(first_row + kPanelRows) : group[1].expert->gate.panel(0);
  }

  const Visit* visits = &visits_[group->first_visit];
  const bool alone = group->visits == 1;
  Scratch& scratch = scratch_[item.thread];
  if (!alone && std::exchange(scratch.gathered, group) != group) {
    for (int index = 0; index < group->visits; ++index) {
      scratch.inputs.copy(encodings, index, inputs_, visits[index].visitor);
    }
  }
  const Activations& inputs = alone ? inputs_ : scratch.inputs;
  const int first_input = alone ? visits->visitor : 0;

  alignas(64) float gates[kTokensAtOnce][kPanelRows], ups[kTokensAtOnce][kPanelRows];
  inputs.multiply(*gate.type, gate_panel, first_input, group->visits, gates, up_panel);
  inputs.multiply(*up.type, up_panel, first_input, group->visits, ups, next);
  const auto inner_row = [&](int index) {
    return reinterpret_cast<float*>(inner_.row(kFloat32, group->first_visit + index));
  };
  const auto swiglu = kernels().swiglu;
  for (int index = 0; index < group->visits; ++index) {
    swiglu(gates[index], ups[index], gate_panel.rows, inner_row(index) + first_row);
  }

  // Quantising needs whole rows. Whoever completes them does it, which saves a barrier.
  if (down.type->encoding != kFloat32 && --countdowns_[group - groups_.data()].left == 0) {
    for (int index = 0; index < group->visits; ++index) {
      inner_.store(Activations::encoding_of(down), group->first_visit + index, inner_row(index), down.columns);
    }
  }
}

// The narrowest strips balance best. But each reads the activations of every visit, so with many they are wider.
Experts::Strips Experts::divide_columns() const {
  const int tile_rows = groups_[0].expert->down.type->rows_at_once, tiles = (hidden_ + tile_rows - 1) / tile_rows;
  if (visits_.size() * max_width_ <= kCachedInner) return {tiles, tiles, tile_rows};
  const int to_fit = (visitors_.size() * tiles * tile_rows - 1) / (kMostStripSums * pool_.threads()) + 1;
  return {std::min(tiles, pool_.threads() * std::max(kWideStripsPerThread, to_fit)), tiles, tile_rows};
}

// Keeps memory busy across the barrier, with the start of the first strip that this thread will get.
void Experts::wish_for_strip(const Strips& strips, Item item) {
  std::vector<Panel>& wishes = pool_.wishes(item);
  const int row = strips.start(pool_.first_item(strips.count, item.thread));
  while (row < hidden_ && wishes.size() < std::min(groups_.size(), kMostWishes)) {
    wishes.push_back(groups_[wishes.size()].expert->down.panel(row, strips.tile_rows));
  }
}

// These rows of every expert's down, summed into those columns of `out`.
void Experts::project(int first_row, int end_row, Item item, float* out) const {
  // The rows of `out` are so far apart that they would compete for a few cache sets.
  const size_t rows = end_row - first_row;
  float* strip = scratch_[item.thread].sums.data();
  std::fill_n(strip, visitors_.size() * rows, 0.0f);

  const auto panel_of = [&](const Group& group, int row, int end) {
    return group.expert->down.panel(row, std::min(kPanelRows, end - row));
  };
  const auto add_scaled = kernels().add_scaled;
  for (auto group = groups_.begin(); group != groups_.end(); ++group) {
    for (int row = first_row; row < end_row; row += kPanelRows) {
      const Panel panel = panel_of(*group, row, end_row);
      const Panel next = row + kPanelRows < end_row   ? panel_of(*group, row + kPanelRows, end_row)
                         : group + 1 != groups_.end() ? panel_of(group[1], first_row, end_row)
                         : item.has_next              ? panel_of(groups_[0], end_row, end_row + rows)
                                                      : Panel{};
      alignas(64) float sums[kTokensAtOnce][kPanelRows];
      inner_.multiply(*group->expert->down.type, panel, group->first_visit, group->visits, sums, next);
      for (int index = 0; index < group->visits; ++index) {
        const Visit& visit = visits_[group->first_visit + index];
        add_scaled(sums[index], visit.weight, panel.rows, strip + visit.visitor * rows + (row - first_row));
      }
    }
  }
  for (const int token : visitors_) {
    std::copy_n(strip, rows, out + size_t(token) * hidden_ + first_row);
    strip += rows;
  }
}

}  // namespace ktray
