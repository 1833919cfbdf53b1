#include "adaptive/attend/rounding.h"
#include "cuda/block_scan.cuh"
#include "cuda/packet.cuh"

namespace skiptile::adaptive {
namespace {

constexpr int kThreads = 1024;

template <DType kType>
__global__ void __launch_bounds__(kThreads) compare(const __grid_constant__ ProbeResults results) {
  ErrorSums sums{};
#pragma unroll 2
  for (int64_t vector = threadIdx.x; vector < results.count / 8; vector += kThreads) {
    float exact[8];
    float rounded[8];
    gpu::unpack_vector<kType>(static_cast<const uint4*>(results.exact)[vector], exact);
    gpu::unpack_vector<kType>(static_cast<const uint4*>(results.rounded)[vector], rounded);
#pragma unroll
    for (int at = 0; at < 8; ++at) add_difference(exact[at], rounded[at], sums.norms, sums.errors);
  }
  sums.norms = gpu::scan_block(sums.norms).total;
  sums.errors = gpu::scan_block(sums.errors).total;
  if (threadIdx.x == 0) *results.error = sums.relative();
}

}  // namespace

void compare_on_gpu(const Context& context, const ProbeResults& results) {
  with_half_type(results.dtype, [&](auto type) {
    gpu::launch(context, compare<type.value>, {1, kThreads}, results);
  });
}

}  // namespace skiptile::adaptive
