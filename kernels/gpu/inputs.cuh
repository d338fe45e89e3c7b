// The activations of a product. A norm or a gate before the product is applied as they are read.
#pragma once

#include "common.cuh"

namespace ktray {

constexpr int kQuads = 4;  // loads that a thread has in flight
using Quads = float4[kQuads];

__device__ inline float silu(float x) { return __fdividef(x, 1.f + expf(-x)); }

// Mirrored by `Inputs` in ktray/ops/cuda_inputs.py. Strides count values.
struct Inputs {
  const void* data;       // [tokens, heads, columns], in rows aligned to four values
  const float* norm;      // the weights of an RMS norm, or null
  const float* openness;  // for each token a logit, whose sigmoid multiplies gated values; or null
  i64 token_stride, head_stride;
  int halves;  // `data` is float16, not float32
  int up;      // unless 0, a value is silu(data[i]) data[i + up]
  float eps;

  // Four values at each of `column`, `column + step` and so on, and zeros from `end`. They lack the norm's factor,
  // which follows from the sum of all that this returns for a row.
  __device__ float load(int token, int head, int column, int step, int end, Quads& values) const {
    const i64 start = token * token_stride + head * head_stride;
    Quads others;
    if (halves) {
      uint2 words[kQuads];
      load_quads(static_cast<const u16*>(data) + start, column, step, end, words);
#pragma unroll
      for (int i = 0; i < kQuads; ++i) {
        values[i] = {half_to_float((u16)words[i].x), half_to_float((u16)(words[i].x >> 16)),
                     half_to_float((u16)words[i].y), half_to_float((u16)(words[i].y >> 16))};
      }
      return 0.f;
    }
    const float* row = static_cast<const float*>(data) + start;
    load_quads(row, column, step, end, values);
    if (!norm && !up) return 0.f;
    load_quads(norm ? norm : row + up, column, step, end, others);
    float squares = 0.f;
    if (up) {
      const float open = openness ? 1.f / (1.f + expf(-openness[token])) : 1.f;
#pragma unroll
      for (int i = 0; i < kQuads; ++i) {
        if (column + i * step >= end) break;
        const float4 gate = values[i];
        values[i] = {silu(gate.x) * open, silu(gate.y) * open, silu(gate.z) * open, silu(gate.w) * open};
      }
    } else {
#pragma unroll
      for (int i = 0; i < kQuads; ++i) squares += dot(values[i], values[i]);
    }
#pragma unroll
    for (int i = 0; i < kQuads; ++i) values[i] = times(values[i], others[i]);
    return squares;
  }

  __device__ float norm_factor(float squares, int columns) const { return rsqrtf(squares / columns + eps); }

 private:
  template <class Value, class Quad>
  static __device__ void load_quads(const Value* row, int column, int step, int end, Quad (&quads)[kQuads]) {
#pragma unroll
    for (int i = 0; i < kQuads; ++i) quads[i] = column + i * step < end ? read<Quad>(row + column + i * step) : Quad{};
  }
};

}  // namespace ktray
