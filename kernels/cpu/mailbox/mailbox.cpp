#include "mailbox.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <chrono>
#include <climits>
#include <cstdio>
#include <cstring>

#include "cpu/threads.h"

namespace ktray {
namespace {

constexpr double kNap = 0.1;

// Not FUTEX_PRIVATE: the word is shared between processes.
void futex_wait(unsigned& word, unsigned expected, double seconds) {
  const timespec timeout{time_t(seconds), long((seconds - time_t(seconds)) * 1e9)};
  syscall(SYS_futex, &word, FUTEX_WAIT, expected, &timeout, nullptr, 0);
}

void futex_wake(unsigned& word) { syscall(SYS_futex, &word, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0); }

}  // namespace

double seconds_now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

Mailbox::Mailbox(uintptr_t header, std::string server, double patience, double spin)
    : header_(reinterpret_cast<MailboxHeader*>(header)), server_(std::move(server)), patience_(patience), spin_(spin) {}

void Mailbox::ring() {
  __atomic_fetch_add(&header_->bell, 1, __ATOMIC_SEQ_CST);
  if (read(header_->server_asleep)) futex_wake(header_->bell);
}

void Mailbox::post(int layer, int tokens) {
  header_->layer = layer;
  header_->tokens = tokens;
  write(header_->request, header_->request + 1);
  ring();
}

void Mailbox::set_polling(bool polling) {
  write(header_->polling, polling);
  if (polling) ring();
}

void Mailbox::wait_for(unsigned done) {
  const double spin_end = seconds_now() + spin_;
  while (read(header_->done) != done && seconds_now() < spin_end) relax();

  unsigned heartbeat = read(header_->heartbeat);
  double silence = 0;
  for (unsigned seen; (seen = read(header_->done)) != done && !read(header_->error);) {
    const double start = seconds_now();
    write(header_->client_asleep, 1);
    futex_wait(header_->done, seen, kNap);
    write(header_->client_asleep, 0);
    // A nap counts for no more than its length: after a suspension of both sides, nobody has died.
    const unsigned beat = read(header_->heartbeat);
    silence = beat == heartbeat ? silence + std::min(kNap, seconds_now() - start) : 0;
    heartbeat = beat;
    if (silence > patience_) write(header_->error, kServerSilent);
  }
  check();
}

void Mailbox::check() const {
  switch (read(header_->error)) {
    case kNoError:
      return;
    case kServerSilent:
      throw MailboxFailure(server_ + " has died or stopped: its heartbeat ceased");
    default:
      throw MailboxFailure(server_ + " failed: " +
                           std::string(header_->message, strnlen(header_->message, sizeof header_->message)));
  }
}

void Mailbox::sleep_until_needed(double seconds) {
  const unsigned bell = read(header_->bell);
  write(header_->server_asleep, 1);
  if (!pending() && !polling()) futex_wait(header_->bell, bell, seconds);
  write(header_->server_asleep, 0);
}

void Mailbox::publish(unsigned done) {
  write(header_->done, done);
  if (read(header_->client_asleep)) futex_wake(header_->done);
}

void Mailbox::complete(uint64_t busy_nanoseconds, uint64_t experts_read) {
  header_->busy_nanoseconds += busy_nanoseconds;
  header_->experts_read += experts_read;
  publish(read(header_->request));
}

void Mailbox::fail(const std::string& message) {
  // The message may be cut anywhere, and the reader needs valid UTF-8.
  snprintf(header_->message, sizeof header_->message, "%s", message.c_str());
  for (char& c : header_->message) c = c & 0x80 ? '?' : c;
  write(header_->error, kServerFailed);
  futex_wake(header_->done);
}

Heartbeat::Heartbeat(Mailbox mailbox)
    : thread_([this, mailbox]() mutable {
        std::unique_lock<std::mutex> lock(mutex_);
        while (!wake_.wait_for(lock, std::chrono::milliseconds(250), [this] { return stopped_; })) mailbox.beat();
      }) {}

void Heartbeat::stop() {
  {
    std::lock_guard<std::mutex> lock(mutex_);
    stopped_ = true;
  }
  wake_.notify_all();
  if (thread_.joinable()) thread_.join();
}

}  // namespace ktray
