// Hopper's copy engine for tiles.
#pragma once

#include <cuda.h>

#include "cuda/ptx/barrier.cuh"

namespace skiptile::ptx {

// True in one lane of a converged warp. Unlike a test of the lane's number, it tells ptxas so.
__device__ __forceinline__ bool elect_one() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected != 0;
}

// Copies one box of a 4-D tensor map. What lies outside the tensor, before it too, reads as zeros.
__device__ __forceinline__ void load_box(uint32_t to, const CUtensorMap& map, Barrier& arrived,
                                         int x, int y, int z, int w) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4, %5, %6}], [%2];" ::"r"(to),
      "l"(&map), "r"(arrived.address()), "r"(x), "r"(y), "r"(z), "r"(w)
      : "memory");
}

}  // namespace skiptile::ptx
