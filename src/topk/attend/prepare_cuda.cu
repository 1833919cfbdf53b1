// What a call does before it attends.
#include "cuda/early_launch.cuh"
#include "cuda/warp.cuh"
#include "topk/attend/warp_rows.cuh"

namespace skiptile::topk {
namespace {

constexpr int kThreads = 256;

__global__ void __launch_bounds__(kThreads, 2)
    prepare(const __grid_constant__ PrepareParams params) {
  const int thread = blockIdx.x * kThreads + threadIdx.x;
  const int threads = gridDim.x * kThreads;
  if (thread == 0 && params.saw_nan != nullptr) *params.saw_nan = 0;
  if (thread == 0 && params.next_job != nullptr) *params.next_job = 0;
  params.sequences.report_faults(thread, threads);
  for (int index = thread; params.segments != nullptr && index < params.sequences.count();
       index += threads) {
    params.write_segment(index);
  }
  const bool outside = thread < params.rows && !params.sequences.around(thread).holds(thread);
  gpu::share_items(thread, outside,
                   [&](int row, int lane) { params.clear_if_outside(row, lane, gpu::kWarpSize); });
}

// The grid counts (sequence, part).
__global__ void __launch_bounds__(kThreads, 2)
    check_pages(const __grid_constant__ AttendParams params) {
  gpu::let_next_kernel_start();
  const int sequence = blockIdx.x / kPageParts;
  const bool good = __syncthreads_and(params.paging.pages_are_good(
      sequence, params.paging.length(sequence), blockIdx.x % kPageParts * kThreads + threadIdx.x,
      kPageParts * kThreads));
  if (threadIdx.x == 0) params.bad_pages[blockIdx.x] = !good;
}

}  // namespace

void launch_page_check(const Context& context, const AttendParams& params) {
  gpu::launch(context, check_pages,
              {gpu::grid_size(int64_t{params.paging.batch} * kPageParts), kThreads}, params);
}

void run_cuda(const Context& context, const PrepareParams& params) {
  gpu::launch(context, prepare, {gpu::grid_size(ceil_div(params.rows, kThreads)), kThreads},
              params);
}

}  // namespace skiptile::topk
