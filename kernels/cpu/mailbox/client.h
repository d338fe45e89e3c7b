// Calls expert shards from the host: for a CPU stage, or on behalf of a GPU that cannot see their mailboxes.
#pragma once

#include <algorithm>
#include <vector>

#include "mailbox.h"

namespace ktray {

class ExpertClient {
 public:
  ExpertClient(std::vector<ExpertSlots> shards, int hidden, int top_k)
      : shards_(std::move(shards)), hidden_(hidden), top_k_(top_k) {}

  void send(int layer, int tokens, const float* x, const int32_t* ids, const float* weights) {
    sent_at_ = seconds_now();
    for (ExpertSlots& shard : shards_) {
      std::copy_n(x, tokens * hidden_, shard.x);
      std::copy_n(ids, tokens * top_k_, shard.ids);
      std::copy_n(weights, tokens * top_k_, shard.weights);
    }
    for (ExpertSlots& shard : shards_) shard.mailbox.post(layer, tokens);
  }

  // Adds the shards' partial results to `sum`, always in the same order.
  void receive(int tokens, float* sum) {
    for (ExpertSlots& shard : shards_) {
      shard.mailbox.wait();
      for (size_t i = 0; i < tokens * hidden_; ++i) sum[i] += shard.out[i];
    }
    seconds_ += seconds_now() - sent_at_;
  }

  size_t hidden() const { return hidden_; }
  double seconds() const { return seconds_; }  // in all calls so far

 private:
  std::vector<ExpertSlots> shards_;
  size_t hidden_, top_k_;
  double sent_at_ = 0, seconds_ = 0;
};

// Serves a small pinned mailbox that the GPU can see by passing its calls on. The static functions are CUDA
// host callbacks, so they must not throw.
class Forwarder {
 public:
  Forwarder(ExpertSlots pinned, ExpertClient client) : pinned_(std::move(pinned)), client_(std::move(client)) {}

  static void send(void* self) {
    auto& [pinned, client] = *static_cast<Forwarder*>(self);
    const MailboxHeader& header = pinned.mailbox.header();
    client.send(header.layer, header.tokens, pinned.x, pinned.ids, pinned.weights);
  }

  static void receive(void* self) {
    auto& [pinned, client] = *static_cast<Forwarder*>(self);
    const int tokens = pinned.mailbox.header().tokens;
    std::fill_n(pinned.out, tokens * client.hidden(), 0.f);
    try {
      client.receive(tokens, pinned.out);
    } catch (const MailboxFailure&) {
      // The shard's mailbox keeps the error, and the stage checks it after the step.
    }
    pinned.mailbox.complete(0, 0);
  }

  static void send_and_receive(void* self) {
    send(self);
    receive(self);
  }

 private:
  ExpertSlots pinned_;
  ExpertClient client_;
};

}  // namespace ktray
