// Chooses the CPU's block of rows for a dtype.
#pragma once

#include <type_traits>

#include "attention/forward/query_block.h"

#ifdef __x86_64__
#include "attention/forward/bf16_block.h"
#endif

namespace skiptile::attention {
inline namespace SKIPTILE_ISA {

// Calls body(std::type_identity<Block>). `isa` is active_isa(), which is too slow to ask each time.
template <class Body>
void with_block_type([[maybe_unused]] DType dtype, [[maybe_unused]] Isa isa, const Body& body) {
#ifdef __x86_64__
  if constexpr (cpu::kIsa == Isa::kAvx512) {
    const auto with_unit = [&]<class Unit>(const Unit&) {
      body(std::type_identity<Bf16Block<Unit>>{});
    };
    if (dtype == DType::kBFloat16 && isa == Isa::kAmx) return with_unit(cpu::TileUnit{});
    if (dtype == DType::kBFloat16 && isa == Isa::kAvx512Bf16) return with_unit(cpu::VectorUnit{});
  }
#endif
  body(std::type_identity<QueryBlock>{});
}

}  // namespace SKIPTILE_ISA
}  // namespace skiptile::attention
