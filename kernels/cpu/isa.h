// Chooses the instruction set at run time.
#pragma once

#include <stdexcept>
#include <string>
#include <vector>

#include "cpu/kernels.h"

namespace ktray {

struct UnsupportedIsa : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// What this processor can run, slowest first.
std::vector<std::string> supported_isas();

// The one last selected, else the one that KTRAY_CPU_ISA names, else the fastest.
std::string current_isa();
const Kernels& kernels();

// For tests. Objects built earlier may go on using the earlier choice.
void select_isa(const std::string& name);

}  // namespace ktray
