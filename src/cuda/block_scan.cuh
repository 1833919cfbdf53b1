#pragma once

#include "cuda/launch.cuh"

namespace skiptile::gpu {

template <class T>
struct Scanned {
  T through;  // this thread's value and all those before it
  T total;
};

// A running sum over the threads of a one-dimensional block of whole warps, all of which call it.
template <class T>
__device__ __forceinline__ Scanned<T> scan_block(T value) {
  __shared__ T warp_sums[kWarpSize];
  const int lane = threadIdx.x % kWarpSize;
  const int warp = threadIdx.x / kWarpSize;
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const T before = __shfl_up_sync(kAllLanes, value, distance);
    if (lane >= distance) value += before;
  }
  if (lane == kWarpSize - 1) warp_sums[warp] = value;
  __syncthreads();
  T total = 0;
  for (int other = 0; other < blockDim.x / kWarpSize; ++other) {
    if (other < warp) value += warp_sums[other];
    total += warp_sums[other];
  }
  __syncthreads();
  return {value, total};
}

}  // namespace skiptile::gpu
