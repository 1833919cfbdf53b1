#pragma once

#include "cuda/launch.cuh"

namespace skiptile::gpu {

// threadIdx.x, read anew, so that what follows from it holds no registers around a loop.
__device__ __forceinline__ unsigned fresh_thread_index() {
  unsigned index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}

// For rare items that take a whole warp: it calls body(item, lane) for each item whose thread
// wants it. A warp's threads hold consecutive items.
template <class Body>
__device__ __forceinline__ void share_items(int item, bool wanted, Body body) {
  const int lane = threadIdx.x % kWarpSize;
  for (unsigned lanes = __ballot_sync(kAllLanes, wanted); lanes != 0; lanes &= lanes - 1) {
    body(item - lane + __ffs(lanes) - 1, lane);
  }
}

}  // namespace skiptile::gpu
