#include "kernels/cpu/isa.h"

#include <cstdlib>
#include <stdexcept>
#include <string>
#include <vector>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace minite {
namespace cpu {

// clang-format off
namespace avx512_bf16 { const Backend& backend(); }
namespace avx512 { const Backend& backend(); }
namespace avx2 { const Backend& backend(); }
namespace neon { const Backend& backend(); }
namespace portable { const Backend& backend(); }
// clang-format on

namespace {

#if defined(__x86_64__)
bool has_f16c() {
  unsigned eax = 0;
  unsigned ebx = 0;
  unsigned ecx = 0;
  unsigned edx = 0;
  return __get_cpuid(1, &eax, &ebx, &ecx, &edx) != 0 && (ecx & bit_F16C) != 0;
}
#endif

std::vector<Isa> detect() {
  std::vector<Isa> sets;
#if defined(__x86_64__)
  const bool has_avx2 =
      __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && has_f16c();
  const bool has_avx512 =
      has_avx2 && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni");
  const bool has_bf16 = has_avx512 && __builtin_cpu_supports("avx512bf16");
  // Only AMD's cores issue the BF16 dot product as fast as an FMA.
  const bool is_amd = __builtin_cpu_is("amd");
  sets.push_back({"avx512_bf16", has_bf16, is_amd, avx512_bf16::backend});
  sets.push_back({"avx512", has_avx512, true, avx512::backend});
  sets.push_back({"avx2", has_avx2, true, avx2::backend});
#elif defined(__aarch64__) && defined(__linux__)
  sets.push_back({"neon", (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0, true, neon::backend});
#endif
  sets.push_back({"portable", true, true, portable::backend});
  return sets;
}

}  // namespace

std::span<const Isa> instruction_sets() {
  static const std::vector<Isa> sets = detect();
  return sets;
}

const Isa& select_isa(std::string_view name) {
  const bool automatic = name.empty() || name == "auto";
  std::string choices = "auto";
  for (const Isa& isa : instruction_sets()) {
    if (!isa.supported) continue;
    if (automatic ? isa.automatic : isa.name == name) return isa;
    choices.append(", ").append(isa.name);
  }
  throw std::invalid_argument("MINITE_CPU_ISA='" + std::string(name) +
                              "' is not an instruction set that this processor runs; use one of " +
                              choices);
}

}  // namespace cpu

const Backend& cpu_backend() {
  static const Backend& backend = []() -> const Backend& {
    const char* forced = std::getenv("MINITE_CPU_ISA");
    return cpu::select_isa(forced != nullptr ? forced : "").backend();
  }();
  return backend;
}

}  // namespace minite
