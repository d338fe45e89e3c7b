// Attention of some queries to one cached head, with an online softmax.
//
// Keys are taken kKeysAtOnce at a time from the start of the sequence, and a key that a query cannot see adds
// an exact zero, so a result does not depend on which other queries are computed with it.
#pragma once

#include "cpu/simd/tile.h"

namespace ktray::KTRAY_ISA {

// c[rows][columns] += a[rows][depth] b[depth][columns], each sum in order of depth.
struct SmallProduct {
  const float* a;
  ptrdiff_t a_stride;
  const float* b;
  float* c;
  int columns;  // also the stride of b and c
  int depth;

  void add(int rows) const {
    constexpr int kVectors = kRegisters / 8;
    int column = 0;
    for (; column + kVectors * kLanes <= columns; column += kVectors * kLanes) add_columns<6, kVectors>(0, rows, column);
    for (; column < columns; column += kLanes) add_columns<6, 1>(0, rows, column);
  }

 private:
  template <int Rows, int Vectors>
  void add_columns(int row, int rows, int column) const {
    for (; row + Rows <= rows; row += Rows) add_tile<Rows, Vectors>(row, column);
    if constexpr (Rows > 1) add_columns<(Rows > 4 ? 4 : Rows / 2), Vectors>(row, rows, column);
  }

  template <int Rows, int Vectors>
  KTRAY_INLINE void add_tile(int first_row, int column) const {
    float* out = c + first_row * columns + column;
    const float* left = a + first_row * a_stride;
    const float* right = b + column;
    Floats sums[Rows][Vectors];
    KTRAY_UNROLL for (int row = 0; row < Rows; ++row) {
      KTRAY_UNROLL for (int v = 0; v < Vectors; ++v) sums[row][v] = load<Floats>(out + row * columns + v * kLanes);
    }
    for (int step = 0; step < depth; ++step, ++left, right += columns) {
      KTRAY_UNROLL for (int row = 0; row < Rows; ++row) {
        const Floats factor = splat(left[row * a_stride]);
        KTRAY_UNROLL for (int v = 0; v < Vectors; ++v) {
          sums[row][v] = fma(load<Floats>(right + v * kLanes), factor, sums[row][v]);
        }
      }
    }
    KTRAY_UNROLL for (int row = 0; row < Rows; ++row) {
      KTRAY_UNROLL for (int v = 0; v < Vectors; ++v) store(out + row * columns + v * kLanes, sums[row][v]);
    }
  }
};

// Widens `rows` rows of `columns` float16. Meanwhile fetches the same part of the page that is `ahead` further on.
inline void widen(const uint16_t* from, int from_stride, ptrdiff_t ahead, int rows, int columns, float* to,
                  int to_stride) {
  for (int row = 0; row < rows; ++row, from += from_stride, to += to_stride) {
    for (int at = 0; at < columns; at += kPageSize) {
      __builtin_prefetch(from + ahead + at, 0, 2);
      KTRAY_UNROLL for (int lane = 0; lane < kPageSize; lane += kLanes) {
        store(to + at + lane, load_halves(from + at + lane));
      }
    }
  }
}

// The same for a page of latents, turned so that its keys lie in lanes.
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
  const auto page_at = [&](int key) { return head.pages[min(key, length - 1) / kPageSize] * head.page_stride; };

  alignas(64) float scores[kQueriesAtOnce][kKeysAtOnce];
  Softmax softmaxes[kQueriesAtOnce];
  for (int query = 0; query < queries.count; ++query) softmaxes[query] = {-kInfinity, Floats{}};
  std::memset(queries.results, 0, queries.count * value_dim * sizeof(float));

  for (int first = 0; first < length; first += kKeysAtOnce) {
    const int keys = min(kKeysAtOnce, length - first);
    for (int key = 0; key < kKeysAtOnce; key += kPageSize) {
      const ptrdiff_t page = page_at(first + key), ahead = page_at(first + key + kKeysAtOnce) - page;
      if (head.latent) {
        widen_latent_keys(head.keys + page, key_dim, scratch + key);
      } else {
        widen(head.keys + page, kPageSize, ahead, key_dim, kPageSize, scratch + key, kKeysAtOnce);
      }
    }
    std::memset(scores, 0, queries.count * sizeof scores[0]);
    SmallProduct{queries.values, key_dim, scratch, scores[0], kKeysAtOnce, key_dim}.add(queries.count);

    for (int query = 0; query < queries.count; ++query) {
      softmaxes[query].extend(scores[query], queries.visible[query] - first, queries.results + query * value_dim,
                              value_dim);
    }

    for (int key = 0; key < keys; key += kPageSize) {
      const ptrdiff_t page = page_at(first + key), ahead = page_at(first + key + kKeysAtOnce) - page;
      widen(head.values + page, value_stride, ahead, min(kPageSize, keys - key), value_dim,
            scratch + key * value_dim, value_dim);
    }
    SmallProduct{scores[0], kKeysAtOnce, scratch, queries.results, value_dim, keys}.add(queries.count);
  }

  for (int query = 0; query < queries.count; ++query) {
    const float inverse = 1 / sum_of(softmaxes[query].sums);
    float* result = queries.results + query * value_dim;
    for (int at = 0; at < value_dim; at += kLanes) store(result + at, load<Floats>(result + at) * inverse);
  }
}

}  // namespace ktray::KTRAY_ISA
