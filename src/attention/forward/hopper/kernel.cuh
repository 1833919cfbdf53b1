// The engine on Hopper. Blocks are persistent, and their warps have roles. docs/attention.md says
// why.
#pragma once

#include "attention/forward/hopper/producers.cuh"
#include "attention/forward/hopper/roles.cuh"

namespace skiptile::attention {
namespace hopper {

template <DType kType, class T>
__global__ void __launch_bounds__(T::kThreads, T::kBlocksPerMultiprocessor)
    attend(const __grid_constant__ EngineParams params, const __grid_constant__ TensorMaps maps,
           const __grid_constant__ HopperParams launch) {
  take_roles<kType, T>(params, [&](int warp, Storage<T>& shared) {
    if (warp == 0) {
      plan_jobs(params, maps, launch, shared);
    } else if (warp == 1) {
      Loader<T, kK>(params, maps, launch, shared).run();
    } else if (warp == 2) {
      Loader<T, kV>(params, maps, launch, shared).run();
    } else {
      store_jobs(maps, shared);
    }
  });
}

template <DType kType, KeyFormat kFormat, int kIndex = 0>
void launch_tiling(const Context& context, const EngineParams& params, const HopperPlan& plan,
                   bool early) {
  using T = Tiling<tilings_for(kFormat)[kIndex], kFormat>;
  if constexpr (kIndex + 1 < tilings_for(kFormat).size()) {
    if (plan.tiling != kIndex)
      return launch_tiling<kType, kFormat, kIndex + 1>(context, params, plan, early);
  }
  gpu::launch_chained(context, early, attend<kType, T>,
                      {gpu::grid_size(plan.blocks), T::kThreads, sizeof(Storage<T>)}, params,
                      plan.maps, plan.params);
}

}  // namespace hopper

template <DType kType, KeyFormat kFormat>
void launch_hopper_kernel(const Context& context, const EngineParams& params,
                          const HopperPlan& plan, bool early) {
  hopper::launch_tiling<kType, kFormat>(context, params, plan, early);
}

}  // namespace skiptile::attention
