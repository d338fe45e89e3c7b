#include "cpu/idlers.h"

#include <pthread.h>

#include <chrono>
#include <system_error>
#include <thread>

#include "cpu/threads.h"

namespace ktray {

struct Idlers::State {
  std::atomic<uint32_t> stirs{0};
  std::atomic<bool> asleep{false};
  std::atomic<bool> stopping{false};
};

Idlers::Idlers(const std::vector<int>& cpus) : state_(std::make_shared<State>()) {
  try {
    // Detached, because on a busy core one may wait a second for the turn in which it ends.
    for (int cpu : cpus) std::thread(idle, state_, cpu).detach();
  } catch (const std::system_error&) {
    // Without them, the pool is only slower.
  }
}

Idlers::~Idlers() {
  state_->stopping = true;
  ++state_->stirs;
  wake_all(state_->stirs);
}

void Idlers::stir() {
  ++state_->stirs;
  if (state_->asleep && state_->asleep.exchange(false)) wake_all(state_->stirs);
}

void Idlers::idle(std::shared_ptr<State> state, int cpu) {
  using Clock = std::chrono::steady_clock;
  pthread_setname_np(pthread_self(), "ktray-idler");
  const sched_param no_priority{};
  if (!pin(cpu) || pthread_setschedparam(pthread_self(), SCHED_IDLE, &no_priority)) return;
  for (uint32_t seen = 0;;) {
    const uint32_t stirs = state->stirs;
    if (state->stopping) return;
    if (stirs != seen) {
      seen = stirs;
      for (const auto end = Clock::now() + std::chrono::milliseconds(3); Clock::now() < end;) relax();
    } else {
      state->asleep = true;
      sleep_while(state->stirs, seen);
    }
  }
}

}  // namespace ktray
