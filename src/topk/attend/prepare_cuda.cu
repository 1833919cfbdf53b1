#include "cuda/launch.cuh"
#include "topk/attend/attend.h"

namespace skiptile::topk {
namespace {

constexpr int kThreads = 256;

// A thread looks at one row, and its warp clears the few that need it.
__global__ void __launch_bounds__(kThreads, 2)
    prepare(const __grid_constant__ PrepareParams params) {
  const int thread = blockIdx.x * kThreads + threadIdx.x;
  const int threads = gridDim.x * kThreads;
  if (thread == 0 && params.saw_nan != nullptr) *params.saw_nan = 0;
  params.sequences.report_faults(thread, threads);
  for (int index = thread; params.segments != nullptr && index < params.sequences.count();
       index += threads) {
    params.write_segment(index);
  }
  const int lane = threadIdx.x % gpu::kWarpSize;
  const bool outside = thread < params.rows && !params.sequences.around(thread).holds(thread);
  for (unsigned rows = __ballot_sync(gpu::kAllLanes, outside); rows != 0; rows &= rows - 1) {
    params.clear_if_outside(thread - lane + __ffs(rows) - 1, lane, gpu::kWarpSize);
  }
}

}  // namespace

void run_cuda(const Context& context, const PrepareParams& params) {
  gpu::launch(context, prepare, {gpu::grid_size(ceil_div(params.rows, kThreads)), kThreads},
              params);
}

}  // namespace skiptile::topk
