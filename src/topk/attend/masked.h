// Hopper's engine as a dense pass that hides, from each token, what it does not attend to.
#pragma once

#include "attention/forward/forward.h"
#include "topk/problem.h"

namespace skiptile::topk {

// Either `lists` or `offsets` is given.
struct MaskedParams : engine::EngineCall {
  BlockRules rules;
  BlockLists lists;  // dense, as selection wrote them
  int dense_len = 0;
  const int32_t* offsets = nullptr;  // with them, k and v are compressed
};

// Queries before this position lose less by a masked pass than by gathering. 0 if none do.
int64_t masked_pass_end(const Problem& problem);

// Whether this GPU has the kernel, and it can address the call's tensors.
bool can_mask(const Context& context, const engine::EngineCall& call);

// After the kernel of PrepareParams, which lists its sequences and clears its counter.
void launch_masked_pass(const Context& context, MaskedParams params);

}  // namespace skiptile::topk
