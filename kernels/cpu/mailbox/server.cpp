#include "server.h"

#include "cpu/threads.h"

namespace ktray {
namespace {

// With cores of its own, a shard stays awake through the gap between two steps.
constexpr double kLinger = 5e-3;

}  // namespace

ExpertServer::ExpertServer(Experts& experts, std::vector<ExpertSlots> clients, bool shares_cores)
    : experts_(experts), clients_(std::move(clients)), shares_cores_(shares_cores) {
  for (ExpertSlots& client : clients_) threads_.emplace_back([this, &client] { watch(client.mailbox); });
}

void ExpertServer::stop() {
  if (stopped_.exchange(true)) return;
  for (ExpertSlots& client : clients_) client.mailbox.ring();
  for (std::thread& thread : threads_) thread.join();
}

void ExpertServer::watch(Mailbox& mailbox) {
  experts_.pool().pin_caller();
  Heartbeat heartbeat(mailbox);
  while (!stopped_) {
    mailbox.sleep_until_needed(1.0);
    if (!mailbox.pending() && !mailbox.polling()) continue;
    std::lock_guard<std::mutex> lock(turn_);
    serve_all();
  }
}

void ExpertServer::serve_all() {
  Pool& pool = experts_.pool();
  if (!shares_cores_) pool.keep_awake(true);
  for (double last_needed = seconds_now(); !stopped_;) {
    bool needed = false;
    for (ExpertSlots& client : clients_) {
      const bool pending = client.mailbox.pending();
      if (pending) answer(client);
      needed |= pending || client.mailbox.polling();
    }
    if (needed) last_needed = seconds_now();
    else if (shares_cores_ || seconds_now() - last_needed > kLinger) break;
    relax();
  }
  if (!shares_cores_) pool.keep_awake(false);
}

void ExpertServer::answer(ExpertSlots& client) {
  const MailboxHeader& header = client.mailbox.header();
  const double start = seconds_now();
  try {
    const int read = experts_.run(header.layer, header.tokens, client.x, client.ids, client.weights, client.out);
    if (shares_cores_) experts_.pool().rest();
    client.mailbox.complete(uint64_t((seconds_now() - start) * 1e9), read);
  } catch (const std::exception& error) {
    client.mailbox.fail(error.what());
  }
}

}  // namespace ktray
