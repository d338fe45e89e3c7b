// Dense products.
#pragma once

#include <optional>
#include <vector>

#include "cpu/activations.h"
#include "cpu/pool.h"
#include "cpu/view.h"

namespace ktray {

class Linear {
 public:
  explicit Linear(Pool& pool) : pool_(pool) {}

  // Puts the products of `x` with each weight side by side in the rows of `out`; with `add_scale`, adds that
  // multiple of them instead. If `x` has several heads, each has its own weight.
  void run(const View& x, const std::vector<Matrix>& weights, const View& out, std::optional<float> add_scale);

 private:
  // Where a weight starts among all the weights' panels and rows.
  struct Start {
    int panel;
    int row;
  };

  Pool& pool_;
  Activations inputs_;
  std::vector<Start> starts_;
};

}  // namespace ktray
