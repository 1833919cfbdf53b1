// A coarse key is the mean of compressed keys whose windows lie end to end.
#include "cuda/early_launch.cuh"
#include "topk/select/score_passes.cuh"

namespace skiptile::topk {
namespace {

// Few and large blocks leave most multiprocessors free for the next kernel's start.
constexpr int kThreads = 1024;

// The grid's x is the sequence. Its y and the threads divide (key, kv head, channel).
__global__ void __launch_bounds__(kThreads, 1)
    average_windows(const __grid_constant__ SelectParams params) {
  gpu::let_next_kernel_start();  // which then prefetches while the keys are still being compressed
  gpu::await_previous_kernel();
  const QueryTile tile = params.keys_of(blockIdx.x);
  const int64_t first = params.first_compressed(tile);
  if (first < 0) return;
  const int head_dim = params.shape.head_dim;
  const int kv_heads = params.shape.kv_heads;
  const int64_t count =
      int64_t{params.coarse_rules.windows_in(tile.k_length)} * kv_heads * head_dim;
  const int64_t begin = params.first_coarse(tile) * kv_heads * head_dim;
  const Heads& compressed = params.compressed;
  for (int64_t at = blockIdx.y * kThreads + threadIdx.x; at < count; at += gridDim.y * kThreads) {
    const auto key = static_cast<int>(at / (head_dim * kv_heads));
    const auto inside = static_cast<int>(at - int64_t{key} * head_dim * kv_heads);
    float sum = 0;
#pragma unroll 4
    for (int part = 0; part < params.coarse; ++part) {
      const RowPlace row = params.compressed_place(
          tile.sequence, first, key * params.coarse + part * params.rules.overlap,
          inside / head_dim);
      if (!row.exists) continue;
      sum += load_float(compressed.data, params.dtype,
                        row.offset + inside % head_dim * compressed.channel_stride);
    }
    store_float(params.coarse_keys.data, params.dtype, begin + at, sum / params.coarse);
  }
}

}  // namespace

void launch_coarse_keys(const Context& context, const SelectParams& params) {
  const int sequences = params.paged ? params.paging.batch : params.sequences.count();
  if (sequences == 0) return;
  const int64_t most_values = int64_t{params.coarse_rules.windows_in(params.longest_k)} *
                              params.shape.kv_heads * params.shape.head_dim;
  const int filling = greater(2 * gpu::device_info(context.device).multiprocessors / sequences, 2);
  const dim3 grid(sequences, clamped<int64_t>(ceil_div(most_values, kThreads), 1, filling));
  gpu::launch_chained(context, true, average_windows, {grid, kThreads}, params);
}

}  // namespace skiptile::topk
