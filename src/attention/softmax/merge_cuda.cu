#include "attention/softmax/merge.h"
#include "cuda/launch.cuh"

namespace skiptile::attention {
namespace {

constexpr int kThreads = 256;

__global__ void __launch_bounds__(kThreads, 2)
    merge_results(const __grid_constant__ MergeParams params) {
  const int64_t item = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (item < params.items) params.merge(item);
}

}  // namespace

void run_cuda(const Context& context, const MergeParams& params) {
  gpu::launch(context, merge_results, {gpu::grid_size(ceil_div(params.items, kThreads)), kThreads},
              params);
}

}  // namespace skiptile::attention
