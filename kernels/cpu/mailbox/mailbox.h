// The host's side of a mailbox: posting, answering and waiting. It does not own the memory.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <stdexcept>
#include <string>
#include <thread>

#include "../../mailbox.h"

namespace ktray {

struct MailboxFailure : std::runtime_error {
  using std::runtime_error::runtime_error;
};

class Mailbox {
 public:
  // `server` names the other side in errors. A wait gives up after `patience` seconds without a heartbeat,
  // and spins for `spin` seconds before it sleeps.
  Mailbox(uintptr_t header, std::string server, double patience, double spin);

  MailboxHeader& header() const { return *header_; }

  // The client's side.
  void post(int layer, int tokens);
  void set_polling(bool polling);
  void wait_for(unsigned done);
  void wait() { wait_for(read(header_->request)); }
  void check() const;

  // The server's side.
  bool pending() const { return read(header_->request) != read(header_->done) && !read(header_->error); }
  bool polling() const { return read(header_->polling) && !read(header_->error); }
  void sleep_until_needed(double seconds);
  void publish(unsigned done);
  void complete(uint64_t busy_nanoseconds, uint64_t experts_read);
  void fail(const std::string& message);
  void beat() { __atomic_fetch_add(&header_->heartbeat, 1, __ATOMIC_RELAXED); }

  void ring();

 private:
  static unsigned read(const unsigned& word) { return __atomic_load_n(&word, __ATOMIC_SEQ_CST); }
  static void write(unsigned& word, unsigned value) { __atomic_store_n(&word, value, __ATOMIC_SEQ_CST); }

  MailboxHeader* header_;
  std::string server_;
  double patience_, spin_;
};

// Beats from a thread of its own, so that long work is not taken for death.
class Heartbeat {
 public:
  explicit Heartbeat(Mailbox mailbox);
  ~Heartbeat() { stop(); }
  void stop();

 private:
  std::mutex mutex_;
  std::condition_variable wake_;
  bool stopped_ = false;
  std::thread thread_;
};

// Where the arrays of an expert call lie in a mailbox.
struct ExpertSlots {
  Mailbox mailbox;
  float* x;
  int32_t* ids;
  float* weights;
  float* out;
};

double seconds_now();

}  // namespace ktray
