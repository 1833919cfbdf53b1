#pragma once

#include "cuda/launch.cuh"

namespace skiptile::gpu {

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
