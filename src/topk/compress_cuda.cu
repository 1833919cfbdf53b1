// A thread sums one channel of one window.
#include "cuda/block_scan.cuh"
#include "topk/compress.h"

namespace skiptile::topk {
namespace {

constexpr int kThreads = 256;
constexpr int kUpdateBlocks = 2048;

// run_at(i) is where the window's run i of `stride` keys begins in head 0. Runs do not cross pages.
template <DType kType, class RunAt>
__device__ void write_mean(const Windows& windows, int runs, RunAt run_at, int64_t to) {
  const Heads& k = windows.k;
  const Heads& out = windows.compressed;
  for (unsigned at = threadIdx.x; at < windows.kv_heads * windows.head_dim; at += kThreads) {
    const int head = at / windows.head_dim;
    const int channel = at % windows.head_dim;
    float sum = 0;
    for (int run = 0; run < runs; ++run) {
      const int64_t first = run_at(run) + head * k.head_stride + channel * k.channel_stride;
#pragma unroll 8
      for (int key = 0; key < windows.rules.stride.value(); ++key) {
        sum += load_float(k.data, kType, first + key * k.token_stride);
      }
    }
    store_float(out.data, kType, to + head * out.head_stride + channel * out.channel_stride,
                sum / windows.rules.kernel);
  }
}

__global__ void __launch_bounds__(kThreads, 1)
    write_offsets(const __grid_constant__ CompressParams params) {
  params.sequences.report_faults(threadIdx.x, kThreads);
  if (threadIdx.x == 0) params.offset(0) = 0;
  int64_t base = 0;
  for (int first = 0; first < params.sequences.count(); first += kThreads) {
    const int index = first + threadIdx.x;
    const bool inside = index < params.sequences.count();
    const auto [through, total] = gpu::scan_block<int64_t>(
        inside ? params.rules.windows_in(params.sequences[index].k_length) : 0);
    // Offsets that fall can make sequences overlap, and ask for more rows than there are.
    if (inside) params.offset(index + 1) = lesser<int64_t>(base + through, params.rows);
    base += total;
  }
}

template <DType kType>
__global__ void __launch_bounds__(kThreads, 4)
    compress_rows(const __grid_constant__ CompressParams params) {
  const int64_t first = params.first_key(blockIdx.x);
  write_mean<kType>(
      params, first < 0 ? 0 : params.rules.overlap,
      [&](int run) { return params.k.offset(0, first + run * params.rules.stride.value(), 0); },
      params.compressed.offset(0, blockIdx.x, 0));
}

// The grid's x counts sequences, and the blocks along y share a sequence's windows.
template <DType kType>
__global__ void __launch_bounds__(kThreads, 4)
    update_rows(const __grid_constant__ UpdateParams params) {
  const BlockRules& rules = params.rules;
  const int sequence = blockIdx.x;
  const auto [begin, end] = params.stale_windows(sequence);
  for (int window = begin + blockIdx.y; window < end; window += gridDim.y) {
    const auto slot_of = [&](int run) {
      return params.paging.slot(sequence, (window + run) * rules.stride.value());
    };
    const int first_key = window * rules.stride.value();
    const int first_column = params.paging.page_size.quotient(first_key);
    if (!params.paging.pages_are_good(sequence, first_key + rules.kernel, first_column, 1))
      continue;
    const auto run_at = [&](int run) {
      const Paging::Slot slot = slot_of(run);
      return params.k.offset(slot.page, slot.token, 0);
    };
    const Paging::Slot last = slot_of(rules.overlap - 1);
    write_mean<kType>(params, rules.overlap, run_at,
                      params.compressed.offset(last.page, rules.stride.quotient(last.token), 0));
  }
}

}  // namespace

void run_cuda(const Context& context, const CompressParams& params) {
  gpu::launch(context, write_offsets, {1, kThreads}, params);
  if (params.rows == 0) return;
  with_float_type(params.dtype, [&](auto type) {
    gpu::launch(context, compress_rows<type.value>, {gpu::grid_size(params.rows), kThreads},
                params);
  });
}

void run_cuda(const Context& context, const UpdateParams& params) {
  const int most = greater(params.rules.windows_in(params.paging.capacity), 1);
  const dim3 grid(params.paging.batch, clamped(kUpdateBlocks / params.paging.batch, 1, most));
  with_float_type(params.dtype, [&](auto type) {
    gpu::launch(context, update_rows<type.value>, {grid, kThreads}, params);
  });
}

}  // namespace skiptile::topk
