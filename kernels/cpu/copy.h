// A `memcpy` that all threads of a pool share.
#pragma once

#include <algorithm>
#include <cstring>
#include <vector>

#include "cpu/pool.h"

namespace ktray {

struct Span {
  const uint8_t* data;
  size_t size;
};

// Writes the spans one after another.
inline void gather_bytes(Pool& pool, uint8_t* to, const std::vector<Span>& spans) {
  constexpr size_t kItemBytes = 256 << 10;
  std::vector<std::pair<uint8_t*, Span>> items;
  for (const Span& span : spans) {
    for (size_t at = 0; at < span.size; at += kItemBytes) {
      items.emplace_back(to + at, Span{span.data + at, std::min(kItemBytes, span.size - at)});
    }
    to += span.size;
  }
  pool.run(items.size(), [&](Item item) {
    const auto& [target, source] = items[item.index];
    std::memcpy(target, source.data, source.size);
  });
}

}  // namespace ktray
