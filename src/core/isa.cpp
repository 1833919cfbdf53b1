#include "core/isa.h"

#include <cstdlib>
#include <string>
#include <string_view>

#include "skiptile/error.h"

namespace skiptile {

const char* name_of(Isa isa) {
  return isa == Isa::kAvx512 ? "avx512" : isa == Isa::kAvx2 ? "avx2" : "baseline";
}

Isa best_isa() {
#ifdef __x86_64__
  // Every CPU with AVX2 and FMA has F16C too.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return Isa::kBaseline;
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  return avx512 ? Isa::kAvx512 : Isa::kAvx2;
#else
  return Isa::kBaseline;
#endif
}

Isa active_isa() {
  const Isa best = best_isa();
  const char* forced = std::getenv("SKIPTILE_CPU_ISA");
  if (forced == nullptr || *forced == '\0') return best;
  std::string choices;
  for (const Isa isa : kAllIsas) {
    if (isa > best) break;
    if (std::string_view(forced) == name_of(isa)) return isa;
    choices.append(" ").append(name_of(isa));
  }
  throw Error(Error::Kind::kValue, std::string("SKIPTILE_CPU_ISA is \"") + forced +
                                       "\", but this CPU runs only:" + choices);
}

}  // namespace skiptile
