// The engine's kernel for any sm_80+ GPU, head size and strides.
#pragma once

#include "attention/forward/forward.h"

namespace skiptile::attention {

Schedule schedule_for_mma_sync(const Context& context, const EngineCall& call);
void launch_mma_sync(const Context& context, const EngineCall& call);

}  // namespace skiptile::attention
