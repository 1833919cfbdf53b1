#include <mutex>

#include "cuda/launch.cuh"
#include "sparse24/packed/packed.h"

namespace skiptile::sparse24 {
namespace {

// The index of the first bad group in the padded matrix, above its nibble.
__device__ unsigned long long first_bad_nibble;
constexpr unsigned long long kAllGood = ~0ULL;
std::mutex pack_mutex;

// A block takes one chunk: x is the word of meta, and y the row.
template <class Bits>
__global__ void move_chunks(const __grid_constant__ PackParams params) {
  const int row = blockIdx.x / params.packed.chunks * GpuLayout::kRows + threadIdx.y;
  const int word = blockIdx.x % params.packed.chunks * blockDim.x + threadIdx.x;
  const uint32_t nibbles = params.move<Bits, GpuLayout>(row, word);
  const uint32_t bad = bad_nibbles(nibbles);
  if (params.unpacking || bad == 0) return;
  const int group = (__ffs(bad) - 1) / 4;
  const uint64_t index = uint64_t{static_cast<uint32_t>(row)} << 28 | 8 * word + group;
  atomicMin(&first_bad_nibble, index << 4 | (nibbles >> 4 * group & 0xF));
}

void launch_move(const Context& context, const PackParams& params) {
  const dim3 block(GpuLayout{params.element_bytes}.columns() / 32, GpuLayout::kRows);
  gpu::launch(context, params.element_bytes == 1 ? move_chunks<uint8_t> : move_chunks<uint16_t>,
              {gpu::grid_size(int64_t{params.packed.bands} * params.packed.chunks), block}, params);
}

}  // namespace

void run_cuda(const Context& context, const PackParams& params) {
  if (params.unpacking) return launch_move(context, params);
  const std::lock_guard lock(pack_mutex);
  const cudaStream_t stream = gpu::stream_of(context);
  unsigned long long first = kAllGood;
  gpu::check_cuda(cudaMemcpyToSymbolAsync(first_bad_nibble, &kAllGood, sizeof(first), 0,
                                          cudaMemcpyHostToDevice, stream));
  launch_move(context, params);
  gpu::check_cuda(cudaMemcpyFromSymbolAsync(&first, first_bad_nibble, sizeof(first), 0,
                                            cudaMemcpyDeviceToHost, stream));
  gpu::check_cuda(cudaStreamSynchronize(stream));
  if (first != kAllGood) params.meta.accept(first & 0xF, 0, first >> 32, first >> 4 & 0xfffffff);
}

}  // namespace skiptile::sparse24
