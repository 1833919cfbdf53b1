#pragma once

#include "cuda/launch.cuh"

namespace skiptile::gpu {

// threadIdx.x, read anew, so that what follows from it holds no registers around a loop.
__device__ __forceinline__ unsigned fresh_thread_index() {
  unsigned index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}

// Tells ptxas that the warp agrees on a value. Its branches then need no reconvergence, and what
// follows from it can stay in uniform registers.
__device__ __forceinline__ int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

__device__ __forceinline__ int warp_index() { return uniform(threadIdx.x / kWarpSize); }

// Combines the lanes that differ only in the bits from kFrom to below kTo.
template <int kFrom, int kTo, class T, class Combine>
__device__ __forceinline__ T combine_lanes(T value, Combine combine) {
#pragma unroll
  for (int distance = kFrom; distance < kTo; distance *= 2) {
    value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

template <int kFrom = 1, int kTo = kWarpSize, class T>
__device__ __forceinline__ T sum_lanes(T value) {
  return combine_lanes<kFrom, kTo>(value, [](T a, T b) { return a + b; });
}

template <int kFrom = 1, int kTo = kWarpSize>
__device__ __forceinline__ float max_lanes(float value) {
  return combine_lanes<kFrom, kTo>(value, [](float a, float b) { return max_keeping_nan(a, b); });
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
