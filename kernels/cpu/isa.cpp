#include "cpu/isa.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <cstdlib>

namespace ktray {

namespace portable { extern const Kernels table; }
namespace avx2 { extern const Kernels table; }
namespace avx512 { extern const Kernels table; }
namespace avx512vnni { extern const Kernels table; }
namespace amx { extern const Kernels table; }

namespace {

struct Isa {
  std::string name;
  const Kernels* table;
};

std::vector<Isa> detect() {
  std::vector<Isa> found{{"portable", &portable::table}};
#if defined(__x86_64__)
#define HAS __builtin_cpu_supports
  if (!(HAS("avx2") && HAS("fma") && HAS("f16c"))) return found;
  found.push_back({"avx2", &avx2::table});
  if (!(HAS("avx512f") && HAS("avx512bw") && HAS("avx512vl") && HAS("avx512dq"))) return found;
  found.push_back({"avx512", &avx512::table});
  if (!HAS("avx512vnni")) return found;
  found.push_back({"avx512vnni", &avx512vnni::table});
  // Linux lets a process use AMX only once it has asked, and before 5.16 not at all.
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  if (HAS("amx-int8") && syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0) {
    found.push_back({"amx", &amx::table});
  }
#undef HAS
#endif
  return found;
}

const std::vector<Isa> supported = detect();
std::atomic<const Isa*> selected{nullptr};

const Isa* find(const std::string& name, const std::string& origin) {
  std::string names;
  for (const Isa& isa : supported) {
    if (isa.name == name) return &isa;
    names += (names.empty() ? "" : ", ") + isa.name;
  }
  throw UnsupportedIsa(origin + " is '" + name + "', which this processor cannot run; use one of " + names);
}

const Isa& current() {
  if (!selected) {
    const char* name = std::getenv("KTRAY_CPU_ISA");
    selected = name && *name ? find(name, "KTRAY_CPU_ISA") : &supported.back();
  }
  return *selected;
}

}  // namespace

std::vector<std::string> supported_isas() {
  std::vector<std::string> names;
  for (const Isa& isa : supported) names.push_back(isa.name);
  return names;
}

std::string current_isa() { return current().name; }

const Kernels& kernels() { return *current().table; }

void select_isa(const std::string& name) { selected = find(name, "the instruction set"); }

}  // namespace ktray
