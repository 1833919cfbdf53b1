#pragma once

#include "attention/forward/hopper/consumer.cuh"
#include "attention/forward/hopper/quantised_consumer.cuh"
#include "attention/forward/hopper/widener.cuh"

namespace skiptile::attention::hopper {

template <DType kType, class T>
using UsualConsumer = std::conditional_t<T::kQuantised, QuantisedConsumer<T>, Consumer<kType, T>>;

// The body of a kernel. Its first four warps call produce(warp, shared), and the rest consume, but
// for a last warpgroup that widens e4m3.
template <DType kType, class T, class Attender = UsualConsumer<kType, T>, class Produce>
__device__ __forceinline__ void take_roles(const EngineParams& params, Produce produce) {
  static_assert((sizeof(Storage<T>) + 1024) * T::kBlocksPerMultiprocessor <= 228 * 1024,
                "the blocks must fit a multiprocessor's shared memory");
  // The shuffle hides where the address comes from, or ptxas would derive it anew in every turn.
  const uint32_t address = ptx::shared_address(&gpu::shared_storage<Storage<T>>());
  auto& shared =
      *static_cast<Storage<T>*>(__cvta_shared_to_generic(__shfl_sync(gpu::kAllLanes, address, 0)));
  if (threadIdx.x == 0) shared.init_barriers();
  __syncthreads();
  const int warp = gpu::warp_index();
  if (warp < 4) {
    if constexpr (T::kSharesRegisters) ptx::release_registers<T::kProducerRegisters>();
    produce(warp, shared);
  } else if (!T::kWidens || warp < 4 + T::kConsumerWarps) {
    if constexpr (T::kSharesRegisters) ptx::claim_registers<T::kConsumerRegisters>();
    Attender(params, shared, warp / 4 - 1).run();
  } else if constexpr (T::kWidens) {
    ptx::release_registers<T::kWidenerRegisters>();
    widen_jobs(shared);
  }
}

}  // namespace skiptile::attention::hopper
