// Hopper's copy engine for tiles.
#pragma once

#include <cuda.h>

#include "cuda/ptx/barrier.cuh"

namespace skiptile::ptx {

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
