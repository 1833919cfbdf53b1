// A thread sums a few channels of one window. A block's x runs along a key, and its y over windows.
#include "cuda/block_scan.cuh"
#include "cuda/early_launch.cuh"
#include "cuda/packet.cuh"
#include "topk/compress/compress.h"

namespace skiptile::topk {
namespace {

constexpr int kThreads = 256;
constexpr int kResidentUpdates = 2;

// run_at(i) is where the window's run i of `stride` keys begins in head 0. Runs do not cross pages.
template <DType kType, int kWidth, class RunAt>
__device__ void write_mean(const Windows& windows, int runs, RunAt run_at, int64_t to) {
  using Channels = gpu::Packet<Stored<kType>, kWidth>;
  const Heads& k = windows.k;
  const Heads& out = windows.compressed;
  const auto channels_at = [](const Heads& tensor, int64_t offset) -> Channels& {
    return *reinterpret_cast<Channels*>(static_cast<Stored<kType>*>(tensor.data) + offset);
  };
  for (unsigned at = threadIdx.x * kWidth; at < windows.kv_heads * windows.head_dim;
       at += blockDim.x * kWidth) {
    const int head = at / windows.head_dim;
    const int channel = at % windows.head_dim;
    float sums[kWidth] = {};
    const auto add = [&](Channels values) {
#pragma unroll
      for (int each = 0; each < kWidth; ++each) sums[each] += load_float(&values, kType, each);
    };
    const int64_t own = head * k.head_stride + channel * k.channel_stride;
    const int keys = windows.rules.stride.value();
    // Two runs go together, so that a key's second reader does not leave memory idle.
    for (int run = 0; run + 1 < runs; run += 2) {
      const int64_t first = own + run_at(run);
      const int64_t second = own + run_at(run + 1);
#pragma unroll 8
      for (int key = 0; key < keys; ++key) {
        add(channels_at(k, first + key * k.token_stride));
        add(channels_at(k, second + key * k.token_stride));
      }
    }
    if (runs % 2 == 1) {
      const int64_t last = own + run_at(runs - 1);
#pragma unroll 8
      for (int key = 0; key < keys; ++key) add(channels_at(k, last + key * k.token_stride));
    }
    Channels means;
#pragma unroll
    for (int each = 0; each < kWidth; ++each)
      store_float(&means, kType, each, sums[each] / windows.rules.kernel);
    channels_at(out, to + head * out.head_stride + channel * out.channel_stride) = means;
  }
}

__global__ void __launch_bounds__(kThreads, 1)
    write_offsets(const __grid_constant__ WindowOffsets offsets) {
  const SequenceTable& sequences = offsets.sequences;
  gpu::follow_previous_kernel();
  sequences.report_faults(threadIdx.x, kThreads);
  if (threadIdx.x == 0) offsets[0] = 0;
  int64_t base = 0;
  for (int first = 0; first < sequences.count(); first += kThreads) {
    const int index = first + threadIdx.x;
    const bool inside = index < sequences.count();
    const auto [through, total] =
        gpu::scan_block<int64_t>(inside ? offsets.rules.windows_in(sequences[index].k_length) : 0);
    if (inside) offsets[index + 1] = lesser<int64_t>(base + through, offsets.most);
    base += total;
  }
}

template <DType kType, int kWidth>
__global__ void __launch_bounds__(kThreads, 2)
    compress_rows(const __grid_constant__ CompressParams params) {
  const int row = blockIdx.x * blockDim.y + threadIdx.y;
  gpu::follow_previous_kernel();
  if (row >= params.rows) return;
  const int64_t first = params.offsets.first_key(row);
  write_mean<kType, kWidth>(
      params, first < 0 ? 0 : params.rules.overlap,
      [&](int run) { return params.k.offset(0, first + run * params.rules.stride.value(), 0); },
      params.compressed.offset(0, row, 0));
}

// The grid's x counts sequences, and the blocks along y share a sequence's windows.
template <DType kType, int kWidth>
__global__ void __launch_bounds__(kThreads, kResidentUpdates)
    update_rows(const __grid_constant__ UpdateParams params) {
  const BlockRules& rules = params.rules;
  const int sequence = blockIdx.x;
  gpu::follow_previous_kernel();
  const auto [begin, end] = params.stale_windows(sequence);
  for (int window = begin + blockIdx.y * blockDim.y + threadIdx.y; window < end;
       window += gridDim.y * blockDim.y) {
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
    write_mean<kType, kWidth>(
        params, rules.overlap, run_at,
        params.compressed.offset(last.page, rules.stride.quotient(last.token), 0));
  }
}

// Calls body(type, width, block) with the channels that a thread can take at once.
template <class Body>
void with_width(const Windows& windows, Body&& body) {
  with_float_type(windows.dtype, [&](auto type) {
    const auto call = [&](auto width) {
      const int64_t words = int64_t{windows.kv_heads} * windows.head_dim / width;
      body(type, width, gpu::row_block(greater<int64_t>(words, 1), kThreads));
    };
    constexpr int kVector = gpu::kPerVector<type.value>;
    if (windows.k.vector_rows && windows.compressed.vector_rows && windows.head_dim % kVector == 0)
      return call(std::integral_constant<int, kVector>{});
    call(std::integral_constant<int, 1>{});
  });
}

}  // namespace

void run_cuda(const Context& context, const WindowOffsets& offsets) {
  gpu::launch_chained(context, true, write_offsets, {1, kThreads}, offsets);
}

void run_cuda(const Context& context, const CompressParams& params) {
  with_width(params, [&](auto type, auto width, dim3 block) {
    gpu::launch_chained(context, true, compress_rows<type.value, width.value>,
                        {gpu::grid_size(ceil_div(params.rows, block.y)), block}, params);
  });
}

void run_cuda(const Context& context, const UpdateParams& params) {
  // One wave, because most blocks of a decode step only find that they have no window.
  const int resident = kResidentUpdates * gpu::device_info(context.device).multiprocessors;
  const int windows = greater(params.rules.windows_in(params.paging.capacity), 1);
  with_width(params, [&](auto type, auto width, dim3 block) {
    const int most = ceil_div(windows, block.y);
    const dim3 grid(params.paging.batch, clamped(resident / params.paging.batch, 1, most));
    gpu::launch_chained(context, true, update_rows<type.value, width.value>, {grid, block}, params);
  });
}

}  // namespace skiptile::topk
