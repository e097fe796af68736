// The instruction sets that the tuned kernels are compiled for. All give the same bits.
#pragma once

#include <span>
#include <string_view>

#include "kernels/backend.h"

namespace minite::cpu {

struct Isa {
  std::string_view name;  // as MINITE_CPU_ISA spells it
  bool supported;         // by this processor
  bool automatic;         // may be chosen without being named
  const Backend& (*backend)();
};

// Those of this architecture, fastest first.
std::span<const Isa> instruction_sets();

// The named one, or the fastest for "" and "auto". Throws std::invalid_argument if it cannot run.
const Isa& select_isa(std::string_view name);

}  // namespace minite::cpu
