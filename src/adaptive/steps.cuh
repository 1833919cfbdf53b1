// A GPU's steps, in their order. Each launches kernels that do nothing once key_count() is 0.
#pragma once

#include "adaptive/gpu_entry.h"
#include "attention/forward/warp_attention.cuh"
#include "cuda/warp.cuh"

namespace skiptile::adaptive {

using attention::lane_index;
using gpu::kAllLanes;
using gpu::kWarpSize;
using gpu::sum_lanes;

// regroup/
void find_moments(const Context& context, const GpuEntry& entry);
void find_features(const Context& context, const GpuEntry& entry);
void sort_into_groups(const Context& context, const GpuEntry& entry);
void place_and_summarise(const Context& context, const GpuEntry& entry);

// sample/, in place of the steps so far and rank_blocks()
void rank_by_samples(const Context& context, const GpuEntry& entry);

// route/
void rank_blocks(const Context& context, const GpuEntry& entry);
void find_levels(const Context& context, const GpuEntry& entry);
void find_density_for_tolerance(const Context& context, const GpuEntry& entry);
// Fills `error_parts`. In a round of the report's probes, every level is the threshold.
inline constexpr int kForTolerance = -1;
inline constexpr int kReportRounds = kReportProbes / kProbes;
void probe(const Context& context, const GpuEntry& entry, int round);
void list_blocks(const Context& context, const GpuEntry& entry);

// attend/
void add_to_report(const Context& context, const GpuEntry& entry, const Request& request,
                   Workspace workspace);

__device__ __forceinline__ uint4 read_strided_chunk(const uint16_t* row, int64_t stride,
                                                    int chunk) {
  uint4 words{};
#pragma unroll 1
  for (int at = 8 * chunk; at < 8 * chunk + 8; at += 2) {
    words = {words.y, words.z, words.w, row[at * stride] | uint32_t{row[(at + 1) * stride]} << 16};
  }
  return words;
}

// The rows of a side, in their original order and without hidden keys.
class Side {
 public:
  __device__ Side(const GpuEntry& entry, int index) : entry_(entry), index_(index) {}

  __device__ bool is_queries() const { return index_ < entry_.shape.heads; }
  __device__ bool is_values() const { return index_ >= entry_.sorted_sides(); }
  __device__ int head() const {
    return index_ - (is_queries() ? 0 : is_values() ? entry_.sorted_sides() : entry_.shape.heads);
  }
  __device__ int channels() const {
    return is_values() ? entry_.shape.value_dim : entry_.shape.head_dim;
  }
  __device__ int count() const {
    const int keys = entry_.key_count();
    return keys != 0 && is_queries() ? entry_.shape.queries : keys;
  }
  __device__ int token(int row) const {
    return is_queries() || entry_.real_keys == nullptr ? row : entry_.real_keys[row];
  }

  // Calls body(read), where read(token, chunk) gives eight channels. The choice of `read` stands
  // outside the body's loops, so that their loads can be in flight together.
  template <class Body>
  __device__ __forceinline__ void with_reader(Body body) const {
    const Heads& tensor = is_queries() ? entry_.q : is_values() ? entry_.v : entry_.k;
    const uint16_t* data = static_cast<const uint16_t*>(tensor.data) + tensor.offset(0, 0, head());
    const int64_t stride = tensor.token_stride;
    if (tensor.vector_rows) {
      return body([=](int token, int chunk) {
        return __ldg(reinterpret_cast<const uint4*>(data + token * stride) + chunk);
      });
    }
    body([&](int token, int chunk) {
      return read_strided_chunk(data + token * stride, tensor.channel_stride, chunk);
    });
  }

 private:
  const GpuEntry& entry_;
  int index_;
};

// Padding among the queries may hold anything, and must not steer the choice for the others.
__device__ __forceinline__ float finite_or_zero(float value) { return isfinite(value) ? value : 0; }

// kCount lanes, kApart from one another, add up their values. Lane i of them gets the sum of value
// i.
template <int kApart, int kCount, class T>
__device__ __forceinline__ T sum_and_deal(T (&values)[kCount]) {
#pragma unroll
  for (int kept = kCount / 2; kept > 0; kept /= 2) {
    const bool upper = (threadIdx.x & kApart * kept) != 0;
#pragma unroll
    for (int at = 0; at < kept; ++at) {
      const T low = values[at];
      const T high = values[at + kept];
      values[at] =
          (upper ? high : low) + __shfl_xor_sync(kAllLanes, upper ? low : high, kApart * kept);
    }
  }
  return values[0];
}

// A whole warp adds up every `stride`-th of some parts, always in the same order.
__device__ __forceinline__ ErrorSums add_parts(const ErrorSums* parts, int count, int stride) {
  ErrorSums sums{};
#pragma unroll 4
  for (int part = lane_index(); part < count; part += kWarpSize) {
    sums += parts[int64_t{part} * stride];
  }
  return {sum_lanes(sums.norms), sum_lanes(sums.errors), sum_lanes(sums.squared_errors)};
}

// Calls body(DTypeConstant, std::integral_constant) with the width of tiles that hold `channels`.
template <class Body>
void with_type_and_columns(DType dtype, int channels, Body body) {
  with_half_type(dtype, [&](auto type) {
    attention::with_tile_columns(channels, [&](auto columns) { body(type, columns); });
  });
}

}  // namespace skiptile::adaptive
