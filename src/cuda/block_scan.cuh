#pragma once

#include "cuda/launch.cuh"

namespace skiptile::gpu {

template <class T>
struct Scanned {
  T through;  // this thread's value and all those before it
  T total;
};

template <class T>
__device__ __forceinline__ T scan_warp(T value) {
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const T before = __shfl_up_sync(kAllLanes, value, distance);
    if (threadIdx.x % kWarpSize >= distance) value += before;
  }
  return value;
}

// A running sum over the threads of a one-dimensional block of whole warps, all of which call it.
// `warp_sums` is shared memory, with room for 32.
template <class T>
__device__ __forceinline__ Scanned<T> scan_block(T value, T* warp_sums) {
  const int lane = threadIdx.x % kWarpSize;
  const int warp = threadIdx.x / kWarpSize;
  value = scan_warp(value);
  if (lane == kWarpSize - 1) warp_sums[warp] = value;
  __syncthreads();
  const T own = lane < blockDim.x / kWarpSize ? warp_sums[lane] : 0;
  __syncthreads();
  const T through = scan_warp(own);
  return {value + __shfl_sync(kAllLanes, through - own, warp),
          __shfl_sync(kAllLanes, through, kWarpSize - 1)};
}

template <class T>
__device__ __forceinline__ Scanned<T> scan_block(T value) {
  __shared__ T warp_sums[kWarpSize];
  return scan_block(value, warp_sums);
}

}  // namespace skiptile::gpu
