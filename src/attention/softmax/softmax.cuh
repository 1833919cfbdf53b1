// The online softmax of 16 rows of logits, held by a warp in the accumulator layout of ptx/mma.cuh.
#pragma once

#include <climits>

#include "attention/plan/tiles.h"
#include "attention/softmax/log_sum.h"
#include "cuda/launch.cuh"
#include "cuda/packet.cuh"

namespace skiptile::attention {

__device__ __forceinline__ int lane_index() { return threadIdx.x % gpu::kWarpSize; }

// A thread holds two rows, `half` 0 and 1, and of each a pair of columns in every eight.
__device__ __forceinline__ int row_of_half(int half) { return lane_index() / 4 + 8 * half; }
__device__ __forceinline__ int first_column() { return lane_index() % 4 * 2; }
__device__ constexpr int half_of(int value) { return value / 2 % 2; }
__device__ constexpr int column_step(int value) { return value / 4 * 8 + value % 2; }

// A logit as an exponent of two. It is never fused into a subtraction: the rounding of a large
// product must cancel against that of the maximum, or it alone would overflow the exponential.
__device__ __forceinline__ float exponent_of(float logit, float log2_scale) {
  return __fmul_rn(logit, log2_scale);
}

// These keep their order and their register, where the compiler would copy a whole array.
__device__ __forceinline__ void multiply_in_place(float& value, float factor) {
  asm volatile("mul.f32 %0, %0, %1;" : "+f"(value) : "f"(factor));
}
__device__ __forceinline__ void add_in_place(float& sum, float value, float factor) {
  asm volatile("fma.rn.f32 %0, %1, %2, %0;" : "+f"(sum) : "f"(value), "f"(factor));
}

// What hides a logit, or a product of int8.
template <class T>
inline constexpr T kHidden = -kInfinity;
template <>
inline constexpr int kHidden<int> = -(1 << 30);

// Hides, in one of a thread's two rows, the columns that are not `seen`.
template <class T, int kCount>
__device__ __forceinline__ void hide_outside(T (&logits)[kCount], int half, Interval seen) {
  const unsigned size = greater(seen.size(), 0);
  const int first = first_column() - seen.begin;
#pragma unroll
  for (int value = 0; value < kCount; ++value) {
    if (half_of(value) == half && static_cast<unsigned>(first + column_step(value)) >= size) {
      logits[value] = kHidden<T>;
    }
  }
}

// Hides, in each of a thread's two rows, the columns from `ends` on, counted from its first.
template <int kCount>
__device__ __forceinline__ void hide_from(float (&logits)[kCount], const int (&ends)[2]) {
#pragma unroll
  for (int value = 0; value < kCount; ++value) {
    if (column_step(value) >= ends[half_of(value)]) logits[value] = -kInfinity;
  }
}

// Rounds weights to the A operands of the product with V.
template <DType kType, int kCount>
__device__ __forceinline__ void pack_weights(const float (&weights)[kCount],
                                             uint32_t (&packed)[kCount / 2]) {
#pragma unroll
  for (int pair = 0; pair < kCount / 2; ++pair) {
    packed[pair] = gpu::pack_halves<kType>(weights[2 * pair], weights[2 * pair + 1]);
  }
}

// Logits count from an origin that follows the running maximum lazily: it moves only when a weight
// would pass 2^kHeadroom. So most tiles need no shuffles and no rescaling of the output.
template <DType kWeightType>
class OnlineSoftmax {
 public:
  // Turns logits into weights. If it returns true, rescale() is due before they are multiplied.
  template <int kCount>
  __device__ __forceinline__ bool weigh(float (&logits)[kCount], float log2_scale) {
    bool reached[2];
    compare_with_limits(logits, reached);
    bool moved = __any_sync(gpu::kAllLanes, reached[0] | reached[1]);
    float offsets[2] = {exponent_of(origin_[0], log2_scale), exponent_of(origin_[1], log2_scale)};
    if (moved) {
      moved = overflows(logits, reached, offsets, log2_scale);
      if (moved) move_origin(logits, log2_scale, offsets);
    }
#pragma unroll
    for (int value = 0; value < kCount; ++value) {
      logits[value] = fast_exp2(fmaf(logits[value], log2_scale, -offsets[half_of(value)]));
      total_[half_of(value)] += logits[value];
    }
    return moved;
  }

  template <int kCount>
  __device__ __forceinline__ void rescale(float (&sums)[kCount]) const {
#pragma unroll
    for (int value = 0; value < kCount; ++value) sums[value] *= shrink_[half_of(value)];
  }

  __device__ __forceinline__ float origin(int half) const { return origin_[half]; }

  // The sum of a row's weights, with a raw logit as its origin.
  __device__ __forceinline__ LogSum row_sum(int half) const {
    float total = total_[half];
    total += __shfl_xor_sync(gpu::kAllLanes, total, 1);
    total += __shfl_xor_sync(gpu::kAllLanes, total, 2);
    return {origin_[half], total};
  }

  // Normalises the output, and gives each row's sum with an exponent as its origin.
  template <int kCount>
  __device__ __forceinline__ void finish(float (&sums)[kCount], float log2_scale,
                                         LogSum (&rows)[2]) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      rows[half] = {exponent_of(origin_[half], log2_scale), row_sum(half).total};
      shrink_[half] = rows[half].normaliser();
    }
    rescale(sums);
  }

 private:
  // bf16 has the range to let the origin run ahead of the maximum too, so it seldom moves twice.
  static constexpr float kHeadroom = kWeightType == DType::kBFloat16 ? 30 : 14;
  static constexpr float kLead = kWeightType == DType::kBFloat16 ? 20 : 0;
  // Past this, the rounding of an offset would show in the weights, and in the end overflow them.
  static constexpr float kLargestOffset = 1024;

  __device__ __forceinline__ static bool is_far(float offset) {
    return fabsf(offset) > kLargestOffset;
  }
  __device__ __forceinline__ static float above(float logit, float exponent, float log2_scale) {
    float step;  // volatile, or it would hold a register outside the slow path
    asm volatile("rcp.approx.ftz.f32 %0, %1;" : "=f"(step) : "f"(log2_scale));
    return fmaf(exponent, step, logit);
  }

  // Compares bits as integers, for which Hopper has a three-way maximum. That is exact for a limit
  // that is not negative; any other is stored as INT_MIN, which every tile reaches.
  template <int kCount>
  __device__ __forceinline__ void compare_with_limits(const float (&logits)[kCount],
                                                      bool (&reached)[2]) const {
    int largest[2] = {INT_MIN, INT_MIN};
#pragma unroll
    for (int value = 0; value < kCount; value += 2) {
      int& row = largest[half_of(value)];
      row = __vimax3_s32(row, __float_as_int(logits[value]), __float_as_int(logits[value + 1]));
    }
    reached[0] = largest[0] >= limit_[0];
    reached[1] = largest[1] >= limit_[1];
  }

  // The exact answer, for the whole warp. A logit reaches a negative limit if its bits, unsigned,
  // are no greater.
  template <int kCount>
  __device__ __forceinline__ bool overflows(const float (&logits)[kCount], const bool (&reached)[2],
                                            const float (&offsets)[2], float log2_scale) const {
    bool over = false;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      over |= limit_[half] == INT_MIN ? is_far(offsets[half]) : reached[half];
    }
    if (__any_sync(gpu::kAllLanes, over)) return true;
    unsigned least[2] = {UINT_MAX, UINT_MAX};
#pragma unroll
    for (int value = 0; value < kCount; value += 2) {
      unsigned& row = least[half_of(value)];
      row = __vimin3_u32(row, __float_as_uint(logits[value]), __float_as_uint(logits[value + 1]));
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float limit = above(origin_[half], kHeadroom, log2_scale);
      over |= limit_[half] == INT_MIN && least[half] <= __float_as_uint(limit);
    }
    return __any_sync(gpu::kAllLanes, over);
  }

  // A row whose offset is too large comes here with every tile, to have its origin subtracted
  // before the scale is applied.
  template <int kCount>
  __device__ __forceinline__ void move_origin(float (&logits)[kCount], float log2_scale,
                                              float (&offsets)[2]) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float largest = -kInfinity;
#pragma unroll
      for (int value = 0; value < kCount; ++value) {
        if (half_of(value) == half) largest = fmaxf(largest, logits[value]);
      }
      largest = fmaxf(largest, __shfl_xor_sync(gpu::kAllLanes, largest, 1));
      largest = fmaxf(largest, __shfl_xor_sync(gpu::kAllLanes, largest, 2));
      // Only for the row's own sake, so that its bits do not depend on its neighbours.
      const bool due =
          is_far(offsets[half]) || largest >= above(origin_[half], kHeadroom, log2_scale);
      const float ahead = above(largest, kLead, log2_scale);
      const float wanted = is_far(exponent_of(ahead, log2_scale)) ? largest : ahead;
      const float origin = due ? fmaxf(origin_[half], wanted) : origin_[half];
      const float offset = exponent_of(origin, log2_scale);
      const bool far = is_far(offset);
      shrink_[half] =
          fast_exp2(far ? (origin_[half] - origin) * log2_scale : offsets[half] - offset);
      total_[half] *= shrink_[half];
      origin_[half] = origin;
      offsets[half] = far ? 0.0F : offset;
      const float limit = above(origin, kHeadroom, log2_scale);
      limit_[half] = limit >= 0 && !far ? __float_as_int(limit) : INT_MIN;
      if (!far) continue;
#pragma unroll
      for (int value = 0; value < kCount; ++value) {
        // In place, or the compiler would keep a second copy of the logits.
        if (half_of(value) == half)
          asm volatile("sub.f32 %0, %0, %1;" : "+f"(logits[value]) : "f"(origin));
      }
    }
  }

  float origin_[2] = {-FLT_MAX, -FLT_MAX};  // finite, so that a hidden logit gives 0 and not NaN
  int limit_[2] = {INT_MIN, INT_MIN};       // the logit at which the origin must move
  float total_[2] = {};                     // of this thread's columns
  float shrink_[2] = {};
};

// Sets `flag`, if there is one, where any of the sums is NaN or infinite.
template <int kCount>
__device__ __forceinline__ void flag_unless_finite(const float (&sums)[kCount], int* flag) {
  if (flag == nullptr) return;
  float probe = 0;
#pragma unroll
  for (const float sum : sums) probe = fmaf(sum, 0.0F, probe);
  if (probe != 0) *flag = 1;
}

}  // namespace skiptile::attention
