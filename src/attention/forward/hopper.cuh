// The host's side of the engine's Hopper kernel.
#pragma once

#include <cuda.h>

#include "attention/forward/forward.h"
#include "attention/forward/tilings.h"

namespace skiptile::attention {

enum Operand { kK, kV };

struct TensorMaps {
  CUtensorMap keys[2][2];  // [placed][operand]
  CUtensorMap queries;
  CUtensorMap out;
};

// What the kernel needs besides EngineParams.
struct HopperParams {
  int jobs;
  int box_keys;  // a tile of pages takes several boxes
  bool has_query_map;
  bool has_out_map;
  bool streams_keys;  // each is read once, so it should not stay in L2
  bool plans_early;   // plans read no memory, so they need not wait for the kernel ahead
  bool edits_logits;  // of every tile
  bool draws;         // jobs come from the counter
};

struct HopperPlan : HopperChoice {
  TensorMaps maps;
  HopperParams params;
  int blocks;
};

// None if TMA cannot address k or v.
std::optional<HopperPlan> plan_for_hopper(const Context& context, const EngineCall& call);
// For a tiling that the caller has chosen, of which `resident` blocks fit a multiprocessor.
std::optional<HopperPlan> plan_for_hopper(const Context& context, const EngineCall& call,
                                          const HopperChoice& choice, int resident);

void launch_hopper(const Context& context, const EngineCall& call, const HopperPlan& plan);

// kType is what the kernel multiplies in. `early` lets it start under the kernel ahead.
template <DType kType, KeyFormat kFormat>
void launch_hopper_kernel(const Context& context, const EngineParams& params,
                          const HopperPlan& plan, bool early);

}  // namespace skiptile::attention
