// Operations that treat each token's row on its own. ktray/ops/base.py says what they compute.
#pragma once

#include <cmath>

#include "cpu/matrix.h"
#include "cpu/pool.h"
#include "cpu/view.h"

namespace ktray {

inline void embed(Pool& pool, const Matrix& table, const int32_t* tokens, float scale, const View& out) {
  for (int index = 0; index < out.tokens; ++index) {
    if (tokens[index] < 0 || tokens[index] >= table.rows) {
      throw std::invalid_argument("token " + std::to_string(tokens[index]) + " is outside the vocabulary of " +
                                  std::to_string(table.rows));
    }
  }
  pool.for_rows(out.tokens, out.columns, [&](int index) {
    float* row = out.row(index);
    table.type->dequantise(table.data + tokens[index] * table.stride, table.columns, row);
    for (int column = 0; column < table.columns; ++column) row[column] *= scale;
  });
}

inline void rms_norm(Pool& pool, const View& x, const float* weight, float eps, const View& out) {
  const auto kernel = kernels().rms_norm;
  pool.for_rows(x.tokens, x.columns, [&](int token) { kernel(x.row(token), weight, eps, x.columns, out.row(token)); });
}

inline void add_bias(Pool& pool, const View& x, const float* bias) {
  const auto kernel = kernels().add_scaled;
  pool.for_rows(x.tokens, x.columns, [&](int token) { kernel(bias, 1, x.columns, x.row(token)); });
}

// `openness` may be null.
inline void swiglu(Pool& pool, const View& x, const float* openness, const View& out) {
  const auto kernel = kernels().swiglu;
  pool.for_rows(x.tokens, x.columns, [&](int token) {
    float* row = out.row(token);
    kernel(x.row(token), x.row(token) + out.columns, out.columns, row);
    if (!openness) return;
    const float factor = 1 / (1 + std::exp(-openness[token]));
    for (int column = 0; column < out.columns; ++column) row[column] *= factor;
  });
}

}  // namespace ktray
