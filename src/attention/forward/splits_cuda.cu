#include "attention/forward/splits.h"
#include "cuda/early_launch.cuh"

namespace skiptile::attention {
namespace {

constexpr int kWarps = 4;
constexpr int kFewSplits = 4;
constexpr int kManySplits = 16;

// A warp for each row of each split work.
template <int kBatch>
__global__ void __launch_bounds__(kWarps* gpu::kWarpSize, 1)
    merge_rows(const __grid_constant__ EngineParams params, const int row_blocks) {
  gpu::let_next_kernel_start();
  __shared__ Work work;
  const Schedule& schedule = params.schedule;
  if (threadIdx.x == 0)
    params.plan(schedule.whole + blockIdx.x / row_blocks * schedule.splits, work);
  __syncthreads();
  gpu::await_previous_kernel();
  const int row = blockIdx.x % row_blocks * kWarps + threadIdx.x / gpu::kWarpSize;
  if (row >= params.row_count(work) || !params.gate.is_open()) return;
  for (int channel = threadIdx.x % gpu::kWarpSize * kMergedChannels;
       channel < params.shape.value_dim; channel += gpu::kWarpSize * kMergedChannels) {
    merge_splits<kBatch>(params, work, row, channel);
  }
}

}  // namespace

void launch_merge_splits(const Context& context, const EngineParams& params) {
  const Schedule& schedule = params.schedule;
  const int row_blocks = ceil_div(schedule.partial_rows, kWarps);
  const auto kernel =
      schedule.splits > 2 * kFewSplits ? merge_rows<kManySplits> : merge_rows<kFewSplits>;
  gpu::launch_chained(
      context, true, kernel,
      {gpu::grid_size((schedule.works - schedule.whole) * row_blocks), kWarps * gpu::kWarpSize},
      params, row_blocks);
}

}  // namespace skiptile::attention
