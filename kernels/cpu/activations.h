// The input of a product, converted once to each form that its weights take.
#pragma once

#include "cpu/buffer.h"
#include "cpu/matrix.h"

namespace ktray {

// The most tokens that one pass over a panel serves.
constexpr int kTokensAtOnce = 128;

class Activations {
 public:
  // A set of encodings has one bit for each.
  static unsigned encoding_of(const Matrix& weight) { return 1u << weight.type->encoding; }

  // Makes room for `rows` rows of up to `columns` values in each of `encodings`.
  void reserve(unsigned encodings, size_t rows, int columns) {
    const size_t bytes[kEncodings] = {columns * sizeof(float), columns / 32 * sizeof(Int8Block<32>),
                                      columns / 256 * sizeof(Int8Block<256>)};
    for (int encoding = 0; encoding < kEncodings; ++encoding) {
      // An odd number of cache lines, so that successive rows do not compete for the same cache sets.
      strides_[encoding] = ((bytes[encoding] + 63) / 64 | 1) * 64;
      if (encodings >> encoding & 1) buffers_[encoding].reserve((rows + kRowsLoaded) * strides_[encoding]);
    }
  }

  void store(unsigned encodings, size_t index, const float* x, int columns) {
    for (int encoding = 0; encoding < kEncodings; ++encoding) {
      if (encodings >> encoding & 1) kernels().encode[encoding](x, columns, row(Encoding(encoding), index));
    }
  }

  // `from` must have been reserved for as many columns.
  void copy(unsigned encodings, size_t index, const Activations& from, size_t from_index) {
    for (const Encoding encoding : {kFloat32, kInt8By32, kInt8By256}) {
      if (!(encodings >> encoding & 1)) continue;
      std::copy_n(from.row(encoding, from_index), strides_[encoding], row(encoding, index));
    }
  }

  uint8_t* row(Encoding encoding, size_t index) const {
    return buffers_[encoding].data() + index * strides_[encoding];
  }

  // sums[t] = `panel` times row first + t, for t below `count`, which is from 1 to kTokensAtOnce.
  void multiply(const TypeKernels& type, const Panel& panel, size_t first, int count, float (*sums)[kPanelRows],
                const Panel& next) const {
    type.multiply(panel, {row(type.encoding, first), ptrdiff_t(strides_[type.encoding]), count}, sums, next);
  }

 private:
  Buffer<uint8_t> buffers_[kEncodings];
  size_t strides_[kEncodings] = {};
};

}  // namespace ktray
