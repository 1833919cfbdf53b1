// What mma.sp and wgmma share: a warp's metadata from a chunk, and its sums on their way out.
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

// Floats after each token's sums, which spread a warp's writes over all the banks.
inline constexpr int kSumPadding = 4;

// Writes four warps' sums for the band that starts at `first_row` to results[token][row].
template <int kCount, int kPitch>
__device__ __forceinline__ void spill_sums(const float (&sums)[kCount], float (*results)[kPitch],
                                           int first_row) {
  const int lane = threadIdx.x % gpu::kWarpSize;
  const int row = first_row + threadIdx.x / gpu::kWarpSize % 4 * 16 + lane / 4;
#pragma unroll
  for (int at = 0; at < kCount; ++at) {
    results[at / 4 * 8 + lane % 4 * 2 + at % 2][row + at / 2 % 2 * 8] = sums[at];
  }
}

}  // namespace skiptile::sparse24
