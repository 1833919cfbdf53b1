// The engine on Hopper. Blocks are persistent, and their warps have roles. docs/attention.md says
// why.
#pragma once

#include "attention/forward/hopper/consumer.cuh"
#include "attention/forward/hopper/producers.cuh"

namespace skiptile::attention {
namespace hopper {

template <DType kType, class T>
__global__ void __launch_bounds__(T::kThreads, T::kBlocksPerMultiprocessor)
    attend(const __grid_constant__ EngineParams params, const __grid_constant__ TensorMaps maps,
           const __grid_constant__ HopperParams launch) {
  static_assert((sizeof(Storage<T>) + 1024) * T::kBlocksPerMultiprocessor <= 228 * 1024,
                "the blocks must fit a multiprocessor's shared memory");
  // The shuffle hides where the address comes from, or ptxas would derive it anew in every turn.
  const uint32_t address = ptx::shared_address(&gpu::shared_storage<Storage<T>>());
  auto& shared =
      *static_cast<Storage<T>*>(__cvta_shared_to_generic(__shfl_sync(gpu::kAllLanes, address, 0)));
  if (threadIdx.x == 0) shared.init_barriers();
  __syncthreads();
  const int warp = uniform(threadIdx.x / gpu::kWarpSize);
  if (warp < 4) {
    if constexpr (T::kSharesRegisters) ptx::release_registers<T::kProducerRegisters>();
    if (warp == 0) {
      plan_jobs(params, maps, launch, shared);
    } else if (warp == 1) {
      Loader<T, kK>(params, maps, launch, shared).run();
    } else if (warp == 2) {
      Loader<T, kV>(params, maps, launch, shared).run();
    } else {
      store_jobs(maps, shared);
    }
  } else {
    if constexpr (T::kSharesRegisters) ptx::claim_registers<T::kConsumerRegisters>();
    Consumer<kType, T>(params, shared, warp / 4 - 1).run();
  }
}

template <DType kType, int kIndex = 0>
void launch_tiling(const Context& context, const EngineParams& params, const HopperPlan& plan,
                   bool early) {
  using T = Tiling<kIndex>;
  if constexpr (kIndex + 1 < std::size(kHopperTilings)) {
    if (plan.tiling != kIndex)
      return launch_tiling<kType, kIndex + 1>(context, params, plan, early);
  }
  gpu::launch_chained(context, early, attend<kType, T>,
                      {gpu::grid_size(plan.blocks), T::kThreads, sizeof(Storage<T>)}, params,
                      plan.maps, plan.params);
}

}  // namespace hopper

template <DType kType>
void launch_hopper_kernel(const Context& context, const EngineParams& params,
                          const HopperPlan& plan, bool early) {
  hopper::launch_tiling<kType>(context, params, plan, early);
}

}  // namespace skiptile::attention
