// What mma.sp and wgmma share: a warp's metadata from a chunk.
#pragma once

#include "cuda/launch.cuh"
#include "cuda/ptx/async_copy.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/swizzled_tile.cuh"
#include "sparse24/linear/linear.h"

namespace skiptile::sparse24 {

SKIPTILE_HD constexpr GpuLayout layout_of(DType type) {
  return {type == DType::kFloat8E4M3 ? 1 : 2};
}

// Reads a thread's part of the metadata of its warp's 16 rows.
template <DType kType>
class NibbleReader {
 public:
  __device__ uint32_t read(uint32_t chunk, int step) const {
    return ptx::load_shared(chunk + offset_ + step * layout_of(kType).step_meta_bytes());
  }

 private:
  uint32_t offset_ =
      layout_of(kType).lane_word(0, threadIdx.x / gpu::kWarpSize % 4, threadIdx.x % gpu::kWarpSize);
};

}  // namespace skiptile::sparse24
