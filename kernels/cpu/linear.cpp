#include "cpu/linear.h"

namespace ktray {

void Linear::run(const View& x, const std::vector<Matrix>& weights, const View& out, std::optional<float> add_scale) {
  unsigned encodings = 0;
  Start end{0, 0};
  starts_.clear();
  for (const Matrix& weight : weights) {
    if (weight.columns != x.columns) {
      throw std::invalid_argument("a weight has " + std::to_string(weight.columns) + " columns and its input " +
                                  std::to_string(x.columns));
    }
    encodings |= Activations::encoding_of(weight);
    starts_.push_back(end);
    end = {end.panel + (weight.rows + kPanelRows - 1) / kPanelRows, end.row + weight.rows};
  }
  if (out.tokens != x.tokens || out.heads * out.columns != end.row || (x.heads > 1 && x.heads != std::ssize(weights))) {
    throw std::invalid_argument("the shapes of a product's input, weights and result do not agree");
  }

  inputs_.reserve(encodings, size_t(x.heads) * x.tokens, x.columns);
  pool_.for_rows(x.heads * x.tokens, x.columns, [&](int row) {
    inputs_.store(encodings, row, x.row(row % x.tokens, row / x.tokens), x.columns);
  });

  // A chunk of tokens meets every panel before the next chunk starts, so it should fit the L2 cache.
  const int chunk = encodings & 1u << kFloat32 ? kTokensAtOnce * 3 / 4 : kTokensAtOnce;
  const auto locate = [&](int panel) {
    const int index = std::ranges::upper_bound(starts_, panel, {}, &Start::panel) - starts_.begin() - 1;
    return std::pair(index, (panel - starts_[index].panel) * kPanelRows);
  };
  const auto add_scaled = kernels().add_scaled;
  pool_.run((x.tokens + chunk - 1) / chunk * end.panel, [&](Item item) {
    const auto [index, row] = locate(item.index % end.panel);
    const auto [next_index, next_row] = locate((item.index + 1) % end.panel);
    const Panel panel = weights[index].panel(row);
    const Panel next = item.has_next ? weights[next_index].panel(next_row) : Panel{};
    const int first = item.index / end.panel * chunk, count = std::min(chunk, x.tokens - first);
    const int first_input = (x.heads > 1 ? index * x.tokens : 0) + first;

    alignas(64) float sums[kTokensAtOnce][kPanelRows];
    inputs_.multiply(*weights[index].type, panel, first_input, count, sums, next);
    for (int token = 0; token < count; ++token) {
      float* to = out.row(first + token) + starts_[index].row + row;
      if (add_scale) {
        add_scaled(sums[token], *add_scale, panel.rows, to);
      } else {
        std::copy_n(sums[token], panel.rows, to);
      }
    }
  });
}

}  // namespace ktray
