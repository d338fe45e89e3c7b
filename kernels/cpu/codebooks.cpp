// Takes the IQ types' codebooks from Python, where the gguf package has them.
#include <nanobind/nanobind.h>

#include <cstring>
#include <set>
#include <stdexcept>

#include "cpu/kernels.h"

namespace nb = nanobind;

namespace ktray {

// The caller holds the GIL, which also guards `filled`.
void fill_codebook(const TypeKernels& type) {
  static std::set<int> filled;
  if (!type.codebook || filled.contains(type.id)) return;
  const nb::bytes packed(nb::module_::import_("ktray.weights.codebooks").attr("packed_codebook")(type.id));
  if (packed.size() > sizeof(Codebook)) throw std::length_error("a grid in the gguf package is larger than expected");
  // Another thread may have got here while Python ran, and be multiplying by now.
  if (filled.insert(type.id).second) std::memcpy(type.codebook, packed.c_str(), packed.size());
}

}  // namespace ktray
