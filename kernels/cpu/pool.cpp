#include "cpu/pool.h"

#include <pthread.h>

#include <stdexcept>

#include "cpu/threads.h"

namespace ktray {

using Clock = std::chrono::steady_clock;

Pool::Pool(std::vector<int> cpus, bool shares_cores)
    : cpus_(std::move(cpus)), spin_(shares_cores ? 50 : 2000), runs_(cpus_.size()), wishes_(cpus_.size()) {
  if (cpus_.empty()) throw std::invalid_argument("a thread pool needs at least one CPU");
  try {
    for (int thread = 1; thread < threads(); ++thread) workers_.emplace_back(&Pool::work, this, thread);
  } catch (...) {
    stop();
    throw;
  }
}

Pool::~Pool() { stop(); }

void Pool::pin_caller() const { pin(cpus_[0]); }

void Pool::rest() { resting_ = true; }

void Pool::keep_awake(bool awake) {
  awake_ = awake;
  if (awake) signal();
}

void Pool::dispatch(int items, Function function, const void* context) {
  if (items <= 1 || workers_.empty()) {
    for (int index = 0; index < items; ++index) function(context, {index, 0, index + 1 < items});
    wishes_[0].panels.clear();
    return;
  }
  function_ = function;
  context_ = context;
  unfinished_.store(items, std::memory_order_relaxed);
  const auto boundary = [&](int thread) { return uint64_t(first_item(items, thread)); };
  for (int thread = 0; thread < threads(); ++thread) {
    runs_[thread].bounds.store(boundary(thread) | boundary(thread + 1) << 32, std::memory_order_release);
  }
  signal();
  take_items(0);
  fetch_wishes(0, signals_);
  await_items();
}

void Pool::take_items(int thread) {
  uint32_t finished = 0;
  for (int offset = 0; offset < threads(); ++offset) {
    std::atomic<uint64_t>& bounds = runs_[(thread + offset) % threads()].bounds;
    for (uint64_t seen = bounds.load(std::memory_order_relaxed);;) {
      const int first = static_cast<uint32_t>(seen), end = seen >> 32;
      if (first == end) break;
      // Others take from the end, because the owner has already fetched the start.
      const bool own = offset == 0;
      const uint64_t rest = own ? seen + 1 : seen - (uint64_t(1) << 32);
      if (!bounds.compare_exchange_weak(seen, rest, std::memory_order_acquire)) continue;
      // The job cannot end while this item is unreported, so only now is it safe to read what the job is.
      function_(context_, {own ? first : end - 1, thread, own && first + 1 < end});
      ++finished;
      seen = bounds.load(std::memory_order_relaxed);
    }
  }
  if (finished && unfinished_.fetch_sub(finished) == finished && caller_sleeps_) wake_all(unfinished_);
}

void Pool::fetch_wishes(int thread, uint32_t seen) {
  std::vector<Panel>& panels = wishes_[thread].panels;
  // The caller must start the next job as soon as this one ends, and a worker must join it.
  const auto idle = [&] { return thread ? signals_ == seen : unfinished_ != 0; };
  for (const Panel& panel : panels) {
    for (int row = 0; row < panel.rows && idle(); ++row) {
      const uint8_t* data = panel.data + row * panel.stride;
      for (int at = 0; at < panel.row_bytes; at += 64) __builtin_prefetch(data + at, 0, 2);
    }
  }
  panels.clear();
}

void Pool::await_items() {
  const auto deadline = Clock::now() + spin_;
  while (unfinished_ && Clock::now() < deadline) relax();
  if (!unfinished_) return;
  caller_sleeps_ = true;
  while (const uint32_t left = unfinished_) sleep_while(unfinished_, left);
  caller_sleeps_ = false;
}

void Pool::await_signal(uint32_t seen) {
  const auto deadline = Clock::now() + spin_;
  while (signals_ == seen) {
    if (!resting_ && (awake_ || Clock::now() < deadline)) {
      relax();
    } else {
      ++sleepers_;
      sleep_while(signals_, seen);
      --sleepers_;
    }
  }
}

void Pool::signal() {
  resting_.store(false, std::memory_order_relaxed);
  ++signals_;
  if (sleepers_) wake_all(signals_);
  if (idlers_) idlers_->stir();
}

void Pool::work(int thread) {
  pthread_setname_np(pthread_self(), "ktray-pool");
  pin(cpus_[thread]);
  for (;;) {
    const uint32_t seen = signals_;
    if (stopping_) return;
    take_items(thread);
    fetch_wishes(thread, seen);
    await_signal(seen);
  }
}

void Pool::stop() {
  stopping_ = true;
  signal();
  for (std::thread& worker : workers_) worker.join();
}

}  // namespace ktray
