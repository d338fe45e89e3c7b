// The pinned threads that run every CPU kernel.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <optional>
#include <thread>
#include <vector>

#include "cpu/idlers.h"
#include "cpu/kernels.h"

namespace ktray {

// One piece of a job.
struct Item {
  int index;
  int thread;     // below Pool::threads(), for choosing scratch space
  bool has_next;  // whether this thread will probably get index + 1, so that it is worth prefetching
};

// Each thread starts on its own run of a job's items and then takes from the others' runs. A job is over when
// its items are done, so a worker that is asleep or preempted between items delays nobody.
//
// Any thread may call the pool, but only one at a time.
class Pool {
 public:
  // One thread for each of `cpus`, counting the caller. With `shares_cores`, other processes need the same
  // cores, so waiting threads spin for microseconds rather than milliseconds before they sleep.
  Pool(std::vector<int> cpus, bool shares_cores);
  ~Pool();

  int threads() const { return static_cast<int>(cpus_.size()); }

  // Pins the calling thread to the first CPU, which no worker uses.
  void pin_caller() const;

  // From now on, the cores do not halt in short gaps between jobs. Call it before the first job.
  void start_idlers() { idlers_.emplace(cpus_); }

  // Sends the workers to sleep at once, until the next job or keep_awake(true).
  void rest();

  // While set, idle workers spin and never sleep.
  void keep_awake(bool awake);

  // Calls task(Item) for each index below `items`. The task must not throw.
  template <class Task>
  void run(int items, const Task& task) {
    dispatch(items, [](const void* context, Item item) { (*static_cast<const Task*>(context))(item); }, &task);
  }

  // The item that `thread` starts on in a job of `items`.
  int first_item(int items, int thread) const { return (int64_t(items) * thread + threads() - 1) / threads(); }

  // A task may list weights here. Once its thread finds no more items, it fetches them until the next job starts.
  std::vector<Panel>& wishes(Item item) { return wishes_[item.thread].panels; }

  // Calls task(row) for each row, in items just large enough to be worth handing to another thread.
  template <class Task>
  void for_rows(int rows, int values_per_row, const Task& task) {
    const int step = kValuesPerItem / values_per_row + 1;
    run((rows + step - 1) / step, [&](Item item) {
      for (int row = item.index * step; row < rows && row < (item.index + 1) * step; ++row) task(row);
    });
  }

 private:
  using Function = void (*)(const void*, Item);
  static constexpr int kValuesPerItem = 8192;

  // The next index in the low half and the end in the high half. Both sit in one word so that a claim is valid
  // even if the claimant looked while an earlier job was running.
  struct alignas(128) Run {
    std::atomic<uint64_t> bounds{0};
  };

  struct alignas(128) Wishes {
    std::vector<Panel> panels;
  };

  void dispatch(int items, Function function, const void* context);
  void take_items(int thread);
  void fetch_wishes(int thread, uint32_t seen);
  void await_items();
  void await_signal(uint32_t seen);
  void signal();
  void work(int thread);
  void stop();

  const std::vector<int> cpus_;
  const std::chrono::microseconds spin_;
  std::vector<Run> runs_;
  std::vector<Wishes> wishes_;
  std::vector<std::thread> workers_;
  std::optional<Idlers> idlers_;

  alignas(128) std::atomic<uint32_t> signals_{0};
  Function function_ = nullptr;
  const void* context_ = nullptr;
  std::atomic<int> sleepers_{0};
  std::atomic<bool> resting_{true};
  std::atomic<bool> awake_{false};
  std::atomic<bool> stopping_{false};

  alignas(128) std::atomic<uint32_t> unfinished_{0};
  std::atomic<bool> caller_sleeps_{false};
};

}  // namespace ktray
