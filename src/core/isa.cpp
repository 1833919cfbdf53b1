#include "core/isa.h"

#include <cstdlib>
#include <string>
#include <string_view>

#include "skiptile/error.h"

#ifdef __x86_64__
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace skiptile {
namespace {

#ifdef __x86_64__
// Linux lends the tile registers only to a process that has asked for them.
bool obtain_amx() {
  constexpr unsigned kBf16AndTiles = 1U << 22 | 1U << 24;
  constexpr int kRequestPermission = 0x1023;  // ARCH_REQ_XCOMP_PERM, which older headers lack
  constexpr int kTileData = 18;
  unsigned unused = 0;
  unsigned features = 0;
  __get_cpuid_count(7, 0, &unused, &unused, &unused, &features);
  return (features & kBf16AndTiles) == kBf16AndTiles &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}

Isa detect_isa() {
  // Every CPU with AVX2 and FMA has F16C too.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return Isa::kBaseline;
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  if (!avx512) return Isa::kAvx2;
  if (!__builtin_cpu_supports("avx512bf16")) return Isa::kAvx512;
  if (obtain_amx()) return Isa::kAmx;
  // Intel's vector products of bf16 are no faster than its fp32 ones.
  return __builtin_cpu_is("amd") ? Isa::kAvx512Bf16 : Isa::kAvx512;
}
#else
Isa detect_isa() { return Isa::kBaseline; }
#endif

}  // namespace

const char* name_of(Isa isa) {
  constexpr const char* kNames[] = {"baseline", "avx2", "avx512", "avx512_bf16", "amx"};
  return kNames[static_cast<int>(isa)];
}

Isa best_isa() {
  static const Isa best = detect_isa();
  return best;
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
