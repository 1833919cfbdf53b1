// Chooses a GPU kernel, and launches it between what prepares and what merges.
#include "attention/forward/hopper.cuh"
#include "attention/forward/mma_sync.cuh"
#include "attention/forward/splits.h"
#include "attention/plan/prepare.h"
#include "attention/quantize/quantize.h"
#include "cuda/launch.cuh"

namespace skiptile::attention {

void run_cuda(const Context& context, const EngineCall& given) {
  EngineCall call = given;
  std::optional<HopperPlan> hopper;
  if (gpu::use_hopper(context.device)) hopper = plan_for_hopper(context, call);
  call.schedule = hopper ? hopper->schedule : schedule_for_mma_sync(context, call);
  if (call.needs_preparing()) launch_prepare(context, call);
  if (call.schedule.jobs() == 0) return;
  if (call.quantised.present()) {
    call.quantised.layout.float8 = hopper.has_value();
    measure_channels(context, call);
    quantise_blocks(context, call);
  }
  if (hopper) {
    launch_hopper(context, call, *hopper);
  } else {
    launch_mma_sync(context, call);
  }
  if (call.schedule.partials() != 0) launch_merge_splits(context, call);
}

}  // namespace skiptile::attention
