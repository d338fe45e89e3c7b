// An expert shard's loop: answers the mailboxes of every stage on its host.
#pragma once

#include <vector>

#include "../experts.h"
#include "mailbox.h"

namespace ktray {

// A thread can sleep on one futex only, so each mailbox has a thread. Whichever wakes first takes the turn
// and serves all mailboxes until none needs it; that way no second thread polls beside the pool.
class ExpertServer {
 public:
  ExpertServer(Experts& experts, std::vector<ExpertSlots> clients, bool shares_cores);
  ~ExpertServer() { stop(); }
  void stop();

 private:
  void watch(Mailbox& mailbox);
  void serve_all();
  void answer(ExpertSlots& client);

  Experts& experts_;
  std::vector<ExpertSlots> clients_;
  bool shares_cores_;
  std::atomic<bool> stopped_{false};
  std::mutex turn_;
  std::vector<std::thread> threads_;
};

}  // namespace ktray
