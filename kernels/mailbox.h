// The head of a mailbox, as the CPU and the GPU both see it. The payload follows it.
//
// A client fills in the payload and increments `request`. The server answers by making `done` equal to it,
// or sets `error`, which is never cleared. Each side writes its own cache lines.
#pragma once

namespace ktray {

enum MailboxError : unsigned { kNoError = 0, kServerSilent = 1, kServerFailed = 2 };

struct MailboxHeader {
  alignas(128) unsigned request;
  int layer;
  int tokens;
  unsigned polling;  // the client is a GPU, which cannot wake a sleeping server
  unsigned bell;     // the server sleeps on this word

  alignas(128) unsigned done;
  unsigned error;
  unsigned heartbeat;

  alignas(128) unsigned server_asleep;
  unsigned client_asleep;

  alignas(128) unsigned long long busy_nanoseconds;  // totals, complete when `done` is written
  unsigned long long experts_read;
  unsigned long long nonces[2];
  char message[256];  // the cause of kServerFailed
};

}  // namespace ktray
