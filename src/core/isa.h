// The instruction sets that CPU kernels are compiled for.
#pragma once

namespace skiptile {

enum class Isa { kBaseline, kAvx2, kAvx512 };

inline constexpr Isa kAllIsas[] = {Isa::kBaseline, Isa::kAvx2, Isa::kAvx512};

const char* name_of(Isa isa);

// The widest that this CPU runs.
Isa best_isa();

// The best, unless SKIPTILE_CPU_ISA names another. Throws if that one is unknown or too wide.
Isa active_isa();

}  // namespace skiptile
