// Fetches the next panel into the L2 cache while the present one is being multiplied.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd/vector.h"

namespace ktray::KTRAY_ISA {

// A burst of requests would stall the core until most had been answered, so kernels ask for a little at a time.
// A core reads faster from several places at once, so the panel is fetched as that many streams.
class Prefetcher {
 public:
  explicit Prefetcher(const Panel& panel) : stride_(panel.stride) {
    const int rows = (panel.rows + kStreams - 1) / kStreams;
    const bool contiguous = panel.stride == panel.row_bytes;
    gap_ = rows * panel.stride;
    run_bytes_ = contiguous ? gap_ : panel.row_bytes;
    runs_left_ = contiguous ? 0 : rows - 1;
    start_run(reinterpret_cast<uintptr_t>(panel.data));
  }

  // Requests `bytes` more, which should be a constant.
  KTRAY_INLINE void advance(int bytes) {
    if (__builtin_expect(at_ >= end_, false)) {
      if (runs_left_ <= 0) return;
      --runs_left_;
      start_run(end_ - run_bytes_ + stride_);
    }
    KTRAY_UNROLL for (int offset = 0; offset < bytes / kStreams; offset += kLine) {
      KTRAY_UNROLL for (int stream = 0; stream < kStreams; ++stream) {
        __builtin_prefetch(reinterpret_cast<const char*>(at_) + offset + stream * gap_, 0, 2);
      }
    }
    at_ += bytes / kStreams;
  }

  // The same for any number, in whole lines of each stream.
  KTRAY_INLINE void advance_by(int bytes) {
    for (owed_ += bytes; owed_ > 0; owed_ -= kStreams * kLine) advance(kStreams * kLine);
  }

 private:
  static constexpr int kStreams = 4;
  static constexpr int kLine = 64;

  void start_run(uintptr_t start) {
    at_ = start / kLine * kLine;
    end_ = start + run_bytes_;
  }

  // Integers, because the last stream may run past the end of the weight. A prefetch there is harmless.
  uintptr_t at_, end_;
  ptrdiff_t stride_, gap_, run_bytes_;
  int runs_left_;
  int owed_ = 0;
};

}  // namespace ktray::KTRAY_ISA
