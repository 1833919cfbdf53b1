#include "attention/softmax/merge.h"
#include "cuda/launch.cuh"
#include "cuda/packet.cuh"

namespace skiptile::attention {
namespace {

constexpr int kThreads = 256;
constexpr int kRowThreads = 8;
constexpr int kRun = 8;  // channels of one access

// For results of one 16-bit type, with aligned rows of whole runs.
template <DType kType>
__device__ __forceinline__ void merge_runs(const MergeParams& params, const MergeParams::Row& row) {
  for (int64_t first = threadIdx.x % kRowThreads * kRun; first < params.channels;
       first += kRowThreads * kRun) {
    float values[2][kRun];
#pragma unroll
    for (int part = 0; part < 2; ++part) {
      const auto* from =
          static_cast<const uint16_t*>(params.parts[part].out.data) + row.offsets[part] + first;
      gpu::unpack_vector<kType>(
          row.shares[part] == 0 ? uint4{} : *reinterpret_cast<const uint4*>(from), values[part]);
    }
#pragma unroll
    for (int at = 0; at < kRun; ++at) {
      values[0][at] = fmaf(values[1][at], row.shares[1], values[0][at] * row.shares[0]);
    }
    auto* to = static_cast<uint16_t*>(params.merged.out.data) + row.merged_offset + first;
    *reinterpret_cast<uint4*>(to) = gpu::pack_vector<kType>(values[0]);
  }
}

__device__ __forceinline__ void merge_elements(const MergeParams& params,
                                               const MergeParams::Row& row) {
  for (int64_t channel = threadIdx.x % kRowThreads; channel < params.channels;
       channel += kRowThreads) {
    float sum = 0;
#pragma unroll
    for (int part = 0; part < 2; ++part) {
      const ResultView& view = params.parts[part];
      if (row.shares[part] == 0) continue;
      const int64_t at = row.offsets[part] + channel * view.out.channel_stride;
      sum = fmaf(load_float(view.out.data, view.dtype, at), row.shares[part], sum);
    }
    const Heads& out = params.merged.out;
    store_float(out.data, params.merged.dtype, row.merged_offset + channel * out.channel_stride,
                sum);
  }
}

__global__ void __launch_bounds__(kThreads, 2)
    merge_results(const __grid_constant__ MergeParams params, const bool in_runs) {
  const int64_t index = (int64_t{blockIdx.x} * kThreads + threadIdx.x) / kRowThreads;
  if (index >= params.rows) return;
  const MergeParams::Row row = params.weigh(index, threadIdx.x % kRowThreads == 0);
  if (!in_runs) {
    merge_elements(params, row);
  } else if (params.merged.dtype == DType::kBFloat16) {
    merge_runs<DType::kBFloat16>(params, row);
  } else {
    merge_runs<DType::kFloat16>(params, row);
  }
}

}  // namespace

void run_cuda(const Context& context, const MergeParams& params) {
  const DType dtype = params.merged.dtype;
  bool in_runs = dtype != DType::kFloat32 && params.channels % kRun == 0;
  for (const ResultView& view : {params.parts[0], params.parts[1], params.merged}) {
    in_runs &= view.out.data == nullptr || (view.dtype == dtype && view.out.vector_rows);
  }
  gpu::launch(context, merge_results,
              {gpu::grid_size(ceil_div(params.rows, kThreads / kRowThreads)), kThreads}, params,
              in_runs);
}

}  // namespace skiptile::attention
