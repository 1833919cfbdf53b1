// The instruction sets that CPU kernels are compiled for.
#pragma once

namespace skiptile {

// Those after kAvx512 add bf16 products. They run its kernels, which may ask active_isa() for more.
enum class Isa { kBaseline, kAvx2, kAvx512, kAvx512Bf16, kAmx };

inline constexpr Isa kAllIsas[] = {Isa::kBaseline, Isa::kAvx2, Isa::kAvx512, Isa::kAvx512Bf16,
                                   Isa::kAmx};

const char* name_of(Isa isa);

// The widest that this CPU runs well, and that the operating system allows.
Isa best_isa();

// The best, unless SKIPTILE_CPU_ISA names another. Throws if that one is unknown or too wide.
Isa active_isa();

}  // namespace skiptile
