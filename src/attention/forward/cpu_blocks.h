// Chooses the CPU's block of rows for a dtype.
#pragma once

#include <type_traits>

#include "attention/forward/forward.h"
#include "attention/forward/query_block.h"

#ifdef __x86_64__
#include "attention/forward/bf16_block.h"
#endif

namespace skiptile::attention {
inline namespace SKIPTILE_ISA {

// Block::start(), for any block.
template <class Block, class PlaceOf>
void start_block(Block& block, const EngineParams& params, int sequence, int kv_head,
                 const PlaceOf& place_of) {
  if constexpr (std::is_same_v<Block, QuantisedBlock>) {
    block.start(params, place_of, params.channels_of(sequence, kv_head).key_means);
  } else {
    block.start(params, place_of);
  }
}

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
