// The plain read that the products are measured against.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd/vector.h"

namespace ktray::KTRAY_ISA {

inline size_t read_streams(const Panel& panel) {
  constexpr int kStreams = 8, kLine = 64;
  const int rows = panel.rows / kStreams;
  const bool contiguous = panel.stride == panel.row_bytes;
  const int runs = contiguous ? 1 : rows;
  const size_t run_bytes = size_t(contiguous ? rows : 1) * panel.row_bytes / kLine * kLine;
  Words seen = {};
  for (int run = 0; run < runs; ++run) {
    const uint8_t* first = panel.data + run * panel.stride;
    for (const uint8_t* line = first; line < first + run_bytes; line += kLine) {
      KTRAY_UNROLL for (int stream = 0; stream < kStreams; ++stream) {
        KTRAY_UNROLL for (int at = 0; at < kLine; at += sizeof seen) {
          seen |= load<Words>(line + stream * rows * panel.stride + at);
        }
      }
    }
  }
  asm volatile("" : : "m"(seen));
  return kStreams * runs * run_bytes;
}

}  // namespace ktray::KTRAY_ISA
