// Spinning, sleeping and pinning, for the threads of one process.
#pragma once

#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <climits>
#include <cstdint>
#include <vector>

namespace ktray {

inline void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

inline void sleep_while(std::atomic<uint32_t>& word, uint32_t value) {
  syscall(SYS_futex, &word, FUTEX_WAIT_PRIVATE, value, nullptr, nullptr, 0);
}

inline void wake_all(std::atomic<uint32_t>& word) {
  syscall(SYS_futex, &word, FUTEX_WAKE_PRIVATE, INT_MAX, nullptr, nullptr, 0);
}

// Whether the calling thread is now pinned. A container may forbid it, and an unpinned thread is only slower.
inline bool pin(int cpu) {
  if (cpu < 0) return false;
  std::vector<cpu_set_t> set(cpu / CPU_SETSIZE + 1);
  const size_t bytes = set.size() * sizeof(cpu_set_t);
  CPU_SET_S(cpu, bytes, set.data());
  return sched_setaffinity(0, bytes, set.data()) == 0;
}

}  // namespace ktray
