// ktray._native. Tensors arrive as addresses, which the Python side keeps valid.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "cpu/attention.h"
#include "cpu/copy.h"
#include "cpu/experts.h"
#include "cpu/linear.h"
#include "cpu/recorder.h"
#include "cpu/routing.h"
#include "cpu/rowwise.h"
#include "cpu/sampler.h"

namespace nb = nanobind;

namespace ktray {

void bind_mailbox(nb::module_& module);
void fill_codebook(const TypeKernels& type);

namespace {

using WithoutGil = nb::call_guard<nb::gil_scoped_release>;
using Address = uintptr_t;

template <class T>
using Array = nb::ndarray<T, nb::c_contig, nb::device::cpu>;

template <class T>
T* at(Address address) {
  return reinterpret_cast<T*>(address);
}

template <class T>
std::vector<T> copy_of(const Array<const T>& array) {
  return std::vector<T>(array.data(), array.data() + array.size());
}

void bind_isa(nb::module_& module) {
  module.def("supported_isas", supported_isas);
  module.def("current_isa", current_isa);
  module.def("select_isa", select_isa);
  nb::exception<UnsupportedIsa>(module, "UnsupportedIsaError", nb::module_::import_("ktray.errors").attr("KtrayError"));
}

void bind_runtime(nb::module_& module) {
  nb::class_<Pool>(module, "Pool")
      .def(nb::init<std::vector<int>, bool>())
      .def("pin_caller", &Pool::pin_caller)
      .def("start_idlers", &Pool::start_idlers)
      .def("rest", &Pool::rest)
      .def("keep_awake", &Pool::keep_awake);

  module.def(
      "gather_bytes",
      [](Pool& pool, Address to, const std::vector<std::pair<Address, size_t>>& sources) {
        std::vector<Span> spans;
        for (const auto& [start, size] : sources) spans.push_back({at<const uint8_t>(start), size});
        gather_bytes(pool, at<uint8_t>(to), spans);
      },
      WithoutGil());

  nb::class_<Program>(module, "Program")
      .def(nb::init<>())
      .def("start_recording", &Program::start_recording)
      .def("stop_recording", &Program::stop_recording)
      .def("replay", &Program::replay, WithoutGil());

  nb::class_<View>(module, "View")
      .def("__init__", [](View* self, Address data, int tokens, int heads, int columns, ptrdiff_t token_stride,
                          ptrdiff_t head_stride) {
        new (self) View{at<float>(data), tokens, heads, columns, token_stride, head_stride};
      });

  nb::class_<Matrix>(module, "Matrix")
      .def("__init__", [](Matrix* self, int type, Address data, ptrdiff_t stride, int rows, int columns) {
        new (self) Matrix(type, at<const uint8_t>(data), stride, rows, columns);
        fill_codebook(*self->type);
      });
}

void bind_ops(nb::module_& module) {
  nb::class_<Linear>(module, "Linear")
      .def(nb::init<Pool&>(), nb::keep_alive<1, 2>())
      .def(
          "run",
          [](Linear& self, View x, std::vector<Matrix> weights, View out, std::optional<float> add_scale) {
            submit([=, &self, weights = std::move(weights)] { self.run(x, weights, out, add_scale); });
          },
          nb::arg("x"), nb::arg("weights"), nb::arg("out"), nb::arg("add_scale") = nb::none(), WithoutGil());

  module.def(
      "embed",
      [](Pool& pool, Matrix table, Address tokens, float scale, View out) {
        submit([=, &pool] { embed(pool, table, at<int32_t>(tokens), scale, out); });
      },
      WithoutGil());
  module.def(
      "rms_norm",
      [](Pool& pool, View x, Address weight, float eps, View out) {
        submit([=, &pool] { rms_norm(pool, x, at<float>(weight), eps, out); });
      },
      WithoutGil());
  module.def(
      "add_bias",
      [](Pool& pool, View x, Address bias) { submit([=, &pool] { add_bias(pool, x, at<float>(bias)); }); },
      WithoutGil());
  module.def(
      "swiglu",
      [](Pool& pool, View x, Address openness, View out) {
        submit([=, &pool] { swiglu(pool, x, at<float>(openness), out); });
      },
      WithoutGil());

  nb::class_<Routing>(module, "Routing").def(nb::init<int, bool, bool, float, int, int, int>());
  module.def(
      "route",
      [](Pool& pool, View logits, Address bias, Routing routing, Address ids, Address weights) {
        submit([=, &pool] { route(pool, logits, at<float>(bias), routing, at<int32_t>(ids), at<float>(weights)); });
      },
      WithoutGil());

  nb::class_<Draw>(module, "Draw").def(nb::init<float, int64_t, double, uint64_t, int>());
  module.def("sample", sample, WithoutGil());
}

template <class Byte>
using PageArray = nb::ndarray<Byte, nb::device::cpu>;

template <class Byte>
PortablePages<Byte> portable(const PageArray<Byte>& memory) {
  if (memory.ndim() != 3 || (memory.size() && memory.stride(2) != 1)) {
    throw std::invalid_argument("pages must be [rows, layers, bytes], with each layer's bytes contiguous");
  }
  const int64_t* shape = memory.shape_ptr();
  return {memory.data(), shape[0], shape[1], shape[2], memory.stride(0), memory.stride(1)};
}

void bind_attention(nb::module_& module) {
  using Numbers = std::vector<int64_t>;
  using Ints = Array<const int32_t>;
  nb::class_<AttentionShape>(module, "AttentionShape")
      .def(nb::init<int, int, int, int, int, bool, bool, bool, float, int, int>(), nb::arg("heads"),
           nb::arg("kv_heads"), nb::arg("key_dim"), nb::arg("value_dim"), nb::arg("rope_dim"), nb::arg("latent"),
           nb::arg("fp8"), nb::arg("interleaved"), nb::arg("scale"), nb::arg("layers"), nb::arg("pages"));

  nb::class_<Attention>(module, "Attention")
      .def(nb::init<Pool&, const AttentionShape&>(), nb::keep_alive<1, 2>())
      // Never converted, or an export would fill a temporary copy.
      .def(
          "export_pages",
          [](Attention& self, const Numbers& pages, const PageArray<uint8_t>& memory, const Numbers& rows) {
            self.cache().export_to(pages, portable(memory), rows);
          },
          nb::arg("pages"), nb::arg("memory").noconvert(), nb::arg("rows"), WithoutGil())
      .def(
          "import_pages",
          [](Attention& self, const Numbers& pages, const PageArray<const uint8_t>& memory, const Numbers& rows) {
            self.cache().import_from(pages, portable(memory), rows);
          },
          nb::arg("pages"), nb::arg("memory").noconvert(), nb::arg("rows"), WithoutGil())
      .def("prepare",
           [](Attention& self, Ints query_offsets, Ints lengths, Ints page_offsets, Ints pages, Ints slots,
              Array<const float> rotation) {
             self.prepare({copy_of(query_offsets), copy_of(lengths), copy_of(page_offsets), copy_of(pages),
                           copy_of(slots), copy_of(rotation)});
           })
      .def(
          "gqa",
          [](Attention& self, int layer, View qkv, Address q_norm, Address k_norm, float eps, View out) {
            submit([=, &self] { self.gqa(layer, qkv, at<float>(q_norm), at<float>(k_norm), eps, out); });
          },
          WithoutGil())
      .def(
          "mla",
          [](Attention& self, int layer, View q_latent, View q_rope, View kv, Address norm, float eps, View out) {
            submit([=, &self] { self.mla(layer, q_latent, q_rope, kv, at<float>(norm), eps, out); });
          },
          WithoutGil());
}

void bind_experts(nb::module_& module) {
  nb::class_<Expert>(module, "Expert").def(nb::init<Matrix, Matrix, Matrix>());

  nb::class_<Experts>(module, "Experts")
      .def(nb::init<std::vector<int>, bool, int, int, int>())
      .def_prop_ro("pool", &Experts::pool)
      .def("add_layer", &Experts::add_layer)
      .def("read_bandwidth", &Experts::read_bandwidth, WithoutGil())
      .def("run", [](Experts& self, int layer, Array<const float> x, Array<const int32_t> ids,
                     Array<const float> weights, Array<float> out) {
        const size_t tokens = x.ndim() ? x.shape(0) : 0;
        const auto fits = [&](const auto& array, size_t columns) {
          return array.ndim() == 2 && array.shape(0) == tokens && array.shape(1) == columns;
        };
        if (!fits(x, self.hidden()) || !fits(out, self.hidden()) || !fits(ids, self.top_k()) ||
            !fits(weights, self.top_k())) {
          throw std::invalid_argument("activations must be [tokens, " + std::to_string(self.hidden()) +
                                      "], and ids and weights [tokens, " + std::to_string(self.top_k()) + "]");
        }
        const nb::gil_scoped_release released;
        return self.run(layer, tokens, x.data(), ids.data(), weights.data(), out.data());
      });
}

}  // namespace
}  // namespace ktray

NB_MODULE(_native, module) {
  ktray::bind_isa(module);
  ktray::bind_runtime(module);
  ktray::bind_ops(module);
  ktray::bind_attention(module);
  ktray::bind_experts(module);
  ktray::bind_mailbox(module);
}
