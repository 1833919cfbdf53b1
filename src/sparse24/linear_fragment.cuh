// What mma.sp and wgmma share: a warp's operand from a chunk, and its sums on their way out.
#pragma once

#include "cuda/launch.cuh"
#include "cuda/ptx/async_copy.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/swizzled_tile.cuh"
#include "sparse24/linear.h"

namespace skiptile::sparse24 {

template <DType kType>
inline constexpr GpuLayout kLayoutOf{kType == DType::kFloat8E4M3 ? 1 : 2};

// A thread's part of 16 rows, for one step.
struct Fragment {
  uint32_t values[4];
  uint32_t nibbles;
};

template <DType kType>
class FragmentReader {
 public:
  __device__ FragmentReader() {
    constexpr GpuLayout kLayout = kLayoutOf<kType>;
    const int warp = threadIdx.x / gpu::kWarpSize % 4;
    const int lane = threadIdx.x % gpu::kWarpSize;
    values_ = GpuLayout::value_byte(16 * warp + lane % 16, lane / 16 * 16);
    nibbles_ = kLayout.lane_word(0, warp, lane);
  }

  __device__ void read(uint32_t chunk, int step, Fragment& fragment) const {
    ptx::load_matrices(fragment.values, chunk + values_ + step * GpuLayout::kStepValueBytes);
    fragment.nibbles = read_nibbles(chunk, step);
  }

  __device__ uint32_t read_nibbles(uint32_t chunk, int step) const {
    constexpr GpuLayout kLayout = kLayoutOf<kType>;
    return ptx::load_shared(chunk + nibbles_ + step * kLayout.step_meta_bytes());
  }

 private:
  uint32_t values_;
  uint32_t nibbles_;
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
