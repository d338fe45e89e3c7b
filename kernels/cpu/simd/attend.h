// Attention of some queries to one cached head, with an online softmax.
//
// Keys are taken kKeysAtOnce at a time from the start of the sequence, and a key that a query cannot see adds
// an exact zero, so a result does not depend on which other queries are computed with it.
#pragma once

#include "cpu/simd/tile.h"

namespace ktray::KTRAY_ISA {

// c[rows][columns] += a[rows][depth] b[depth][columns], each sum in order of depth. b(step, column) reads a vector.
template <class Reader>
struct SmallProduct {
  const float* a;
  ptrdiff_t a_stride;
  Reader b;
  float* c;
  ptrdiff_t columns;
  int depth;

  template <int RowsAtOnce>
  [[gnu::noinline, gnu::flatten]] void add(int rows) const {
    constexpr int kVectors = kRegisters / 8, kWidth = kVectors * kLanes;
    int column = 0;
    for (; column + kWidth <= columns; column += kWidth) add_columns<RowsAtOnce, kVectors>(0, rows, column);
    for (; column < columns; column += kLanes) add_columns<RowsAtOnce, 1>(0, rows, column);
  }

 private:
  template <int Rows, int Vectors>
  void add_columns(int row, int rows, size_t column) const {
    for (; row + Rows <= rows; row += Rows) add_tile<Rows, Vectors>(row, column);
    if constexpr (Rows > 1) add_columns<(Rows > 4 ? 4 : Rows / 2), Vectors>(row, rows, column);
  }

  template <int Rows, int Vectors>
  void add_tile(int first_row, size_t column) const {
    float* out = c + first_row * columns + column;
    const float* left = a + first_row * a_stride;
    Floats sums[Rows][Vectors];
    KTRAY_UNROLL for (int row = 0; row < Rows; ++row) {
      KTRAY_UNROLL for (int v = 0; v < Vectors; ++v) sums[row][v] = load<Floats>(out + row * columns + v * kLanes);
    }
    KTRAY_ROLLED for (size_t step = 0; step < size_t(depth); ++step) {
      Floats right[Vectors];
      KTRAY_UNROLL for (int v = 0; v < Vectors; ++v) right[v] = b(step, column + v * kLanes);
      KTRAY_UNROLL for (int row = 0; row < Rows; ++row) {
        const Floats factor = splat(left[row * a_stride + step]);
        KTRAY_UNROLL for (int v = 0; v < Vectors; ++v) sums[row][v] = fma(right[v], factor, sums[row][v]);
      }
    }
    KTRAY_UNROLL for (int row = 0; row < Rows; ++row) {
      KTRAY_UNROLL for (int v = 0; v < Vectors; ++v) store(out + row * columns + v * kLanes, sums[row][v]);
    }
  }
};

struct Widened {
  const float* values;
  ptrdiff_t columns;

  Floats operator()(size_t step, size_t column) const { return load<Floats>(values + step * columns + column); }
};

// The pages of kKeysAtOnce keys. Reading from one fetches the same place in the page that will succeed it.
struct PageRun {
  static constexpr int kPages = kKeysAtOnce / kPageSize;

  ptrdiff_t starts[2 * kPages];

  // The sequence's last page stands in for those past its end.
  PageRun(const CachedHead& head, int first_key, int length) {
    for (int page = 0; page < 2 * kPages; ++page) {
      starts[page] = head.pages[min(first_key + page * kPageSize, length - 1) / kPageSize] * head.page_stride;
    }
  }

  Floats read(const uint16_t* place, size_t key) const {
    __builtin_prefetch(place + starts[key / kPageSize + kPages], 0, 2);
    return load_halves(place + starts[key / kPageSize]);
  }
};

// c += a b for a `b` in the cache. Many rows share one float32 copy of it; a few read it where it is.
template <class Reader>
void add_cached(const SmallProduct<Reader>& product, int rows, float* scratch) {
  if (rows <= 8) return product.template add<4>(rows);
  for (int step = 0; step < product.depth; ++step) {
    for (int column = 0; column < product.columns; column += kLanes) {
      store(scratch + step * product.columns + column, product.b(step, column));
    }
  }
  const Widened copy{scratch, product.columns};
  SmallProduct<Widened>{product.a, product.a_stride, copy, product.c, product.columns, product.depth}.add<6>(rows);
}

// Turns a page of latents so that its keys lie in lanes.
inline void widen_latent_keys(const uint16_t* page, int key_dim, float* to) {
  Prefetcher nothing({});
  for (int key = 0; key < kPageSize; key += kLanes) {
    const Tile tile(reinterpret_cast<const uint8_t*>(page + key * key_dim), 2 * key_dim, nothing, 1);
    for (int channel = 0; channel < key_dim; channel += 8) {
      Words pairs[4];
      tile.read(2 * channel, pairs);
      KTRAY_UNROLL for (int index = 0; index < 8; ++index) {
        store(to + (channel + index) * kKeysAtOnce + key, low_halves(pairs[index / 2] >> index % 2 * 16));
      }
    }
  }
}

// One query's softmax so far.
struct Softmax {
  float largest;
  Floats sums;

  // Turns scores into weights, of which the first `visible` count, and brings `result` to their scale.
  KTRAY_INLINE void extend(float* scores, int visible, float* result, int value_dim) {
    Floats masked[kKeysAtOnce / kLanes], best = splat(largest);
    KTRAY_UNROLL for (int v = 0; v < kKeysAtOnce / kLanes; ++v) {
      masked[v] = kLaneNumbers < visible - v * kLanes ? load<Floats>(scores + v * kLanes) : splat(-kInfinity);
      best = max(masked[v], best);
    }
    if (const float raised = max_of(best); raised > largest) {
      const Floats shrink = exp(splat(largest - raised));
      for (int at = 0; at < value_dim; at += kLanes) store(result + at, load<Floats>(result + at) * shrink);
      sums *= shrink;
      largest = raised;
    }
    for (int v = 0; v < kKeysAtOnce / kLanes; ++v) {
      const Floats weights = exp(masked[v] - largest);
      store(scores + v * kLanes, weights);
      sums += weights;
    }
  }
};

inline void attend(const CachedHead& head, const Queries& queries, float* scratch) {
  const int length = queries.visible[queries.count - 1];
  const int key_dim = head.key_dim, value_dim = head.value_dim;
  const int value_stride = head.latent ? key_dim : value_dim;

  alignas(64) float scores[kQueriesAtOnce][kKeysAtOnce];
  Softmax softmaxes[kQueriesAtOnce];
  for (int query = 0; query < queries.count; ++query) softmaxes[query] = {-kInfinity, Floats{}};
  std::memset(queries.results, 0, queries.count * value_dim * sizeof(float));

  for (int first = 0; first < length; first += kKeysAtOnce) {
    const PageRun pages(head, first, length);
    std::memset(scores, 0, queries.count * sizeof scores[0]);
    if (head.latent) {
      for (int page = 0; page < PageRun::kPages; ++page) {
        widen_latent_keys(head.keys + pages.starts[page], key_dim, scratch + page * kPageSize);
      }
      const Widened keys{scratch, kKeysAtOnce};
      SmallProduct{queries.values, key_dim, keys, scores[0], kKeysAtOnce, key_dim}.add<6>(queries.count);
    } else {
      const auto keys = [&](size_t channel, size_t key) {
        return pages.read(head.keys + channel * kPageSize + key % kPageSize, key);
      };
      add_cached(SmallProduct{queries.values, key_dim, keys, scores[0], kKeysAtOnce, key_dim}, queries.count, scratch);
    }

    for (int query = 0; query < queries.count; ++query) {
      softmaxes[query].extend(scores[query], queries.visible[query] - first, queries.results + query * value_dim,
                              value_dim);
    }

    const auto values = [&](size_t key, size_t channel) {
      return pages.read(head.values + key % kPageSize * value_stride + channel, key);
    };
    const int depth = min(kKeysAtOnce, length - first);
    add_cached(SmallProduct{scores[0], kKeysAtOnce, values, queries.results, value_dim, depth}, queries.count, scratch);
  }

  for (int query = 0; query < queries.count; ++query) {
    const float inverse = 1 / sum_of(softmaxes[query].sums);
    float* result = queries.results + query * value_dim;
    for (int at = 0; at < value_dim; at += kLanes) store(result + at, load<Floats>(result + at) * inverse);
  }
}

}  // namespace ktray::KTRAY_ISA
