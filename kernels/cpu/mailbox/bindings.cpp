#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "../recorder.h"
#include "client.h"
#include "server.h"

namespace nb = nanobind;

namespace ktray {
namespace {

using Unlocked = nb::call_guard<nb::gil_scoped_release>;

template <class T>
T* at(uintptr_t address) {
  return reinterpret_cast<T*>(address);
}

template <class T>
uintptr_t address_of(T* pointer) {
  return reinterpret_cast<uintptr_t>(pointer);
}

// Waits as the server, for one that is written in Python.
bool wait_for_request(Mailbox& mailbox, double seconds) {
  const double end = seconds_now() + seconds;
  while (!mailbox.pending() && seconds_now() < end) {
    if (mailbox.polling()) std::this_thread::sleep_for(std::chrono::microseconds(20));
    else mailbox.sleep_until_needed(seconds);
  }
  return mailbox.pending();
}

}  // namespace

void bind_mailbox(nb::module_& m) {
  nb::exception<MailboxFailure>(m, "MailboxFailure", PyExc_RuntimeError);
  m.attr("MAILBOX_HEADER_BYTES") = sizeof(MailboxHeader);

  nb::class_<Mailbox>(m, "Mailbox")
      .def(nb::init<uintptr_t, std::string, double, double>())
      .def("post", &Mailbox::post)
      .def("set_polling", &Mailbox::set_polling)
      .def("wait", &Mailbox::wait, Unlocked())
      .def("wait_for", &Mailbox::wait_for, Unlocked())
      .def("check", &Mailbox::check)
      .def("wait_for_request", &wait_for_request, Unlocked())
      .def("publish", &Mailbox::publish)
      .def("complete", &Mailbox::complete)
      .def("fail", &Mailbox::fail)
      .def("beat", &Mailbox::beat)
      .def("nonce", [](const Mailbox& self, bool server) { return self.header().nonces[server]; })
      .def("set_nonce", [](Mailbox& self, bool server, uint64_t nonce) { self.header().nonces[server] = nonce; })
      .def_prop_ro("layer", [](const Mailbox& self) { return self.header().layer; })
      .def_prop_ro("tokens", [](const Mailbox& self) { return self.header().tokens; })
      .def_prop_ro("busy_nanoseconds", [](const Mailbox& self) { return self.header().busy_nanoseconds; })
      .def_prop_ro("experts_read", [](const Mailbox& self) { return self.header().experts_read; });

  nb::class_<Heartbeat>(m, "Heartbeat").def(nb::init<Mailbox>()).def("stop", &Heartbeat::stop, Unlocked());

  nb::class_<ExpertSlots>(m, "ExpertSlots")
      .def("__init__", [](ExpertSlots* self, Mailbox mailbox, uintptr_t x, uintptr_t ids, uintptr_t weights, uintptr_t out) {
        new (self) ExpertSlots{std::move(mailbox), at<float>(x), at<int32_t>(ids), at<float>(weights), at<float>(out)};
      });

  nb::class_<ExpertServer>(m, "ExpertServer")
      .def(nb::init<Experts&, std::vector<ExpertSlots>, bool>(), nb::keep_alive<1, 2>())
      .def("stop", &ExpertServer::stop, Unlocked());

  // `send` and `receive` can be recorded, like the other kernels of a CPU stage.
  nb::class_<ExpertClient>(m, "ExpertClient")
      .def(nb::init<std::vector<ExpertSlots>, int, int>())
      .def_prop_ro("seconds", &ExpertClient::seconds)
      .def(
          "send",
          [](ExpertClient& self, Pool& pool, int layer, int tokens, uintptr_t x, uintptr_t ids, uintptr_t weights) {
            submit([=, &self, &pool] {
              pool.rest();
              self.send(layer, tokens, at<float>(x), at<int32_t>(ids), at<float>(weights));
            });
          },
          Unlocked())
      .def(
          "receive",
          [](ExpertClient& self, int tokens, uintptr_t sum) {
            submit([=, &self] { self.receive(tokens, at<float>(sum)); });
          },
          Unlocked());

  nb::class_<Forwarder>(m, "Forwarder")
      .def(nb::init<ExpertSlots, ExpertClient>())
      .def_prop_ro("address", [](Forwarder& self) { return address_of(&self); })
      .def_prop_ro("send", [](Forwarder&) { return address_of(&Forwarder::send); })
      .def_prop_ro("receive", [](Forwarder&) { return address_of(&Forwarder::receive); })
      .def_prop_ro("send_and_receive", [](Forwarder&) { return address_of(&Forwarder::send_and_receive); });
}

}  // namespace ktray
