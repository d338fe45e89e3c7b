// Scratch memory.
#pragma once

#include <cstddef>
#include <memory>
#include <new>

namespace ktray {

// Aligned to a cache line and never initialised, so the pages of a large one cost nothing until written.
template <class T>
class Buffer {
 public:
  // Makes room for `count` values. The contents do not survive growth.
  void reserve(size_t count) {
    if (count <= capacity_) return;
    data_.reset(static_cast<T*>(::operator new(count * sizeof(T), kAlignment)));
    capacity_ = count;
  }

  T* data() const { return data_.get(); }

 private:
  static constexpr std::align_val_t kAlignment{64};

  struct Release {
    void operator()(T* data) const { ::operator delete(data, kAlignment); }
  };

  std::unique_ptr<T, Release> data_;
  size_t capacity_ = 0;
};

}  // namespace ktray
