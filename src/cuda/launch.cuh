// Launching kernels, and turning CUDA's errors into skiptile's.
#pragma once

#include <cuda_runtime.h>

#include "core/portable.h"
#include "skiptile/context.h"

namespace skiptile::gpu {

inline constexpr int kWarpSize = 32;
inline constexpr unsigned kAllLanes = 0xffffffffU;

[[noreturn]] void throw_cuda_error(cudaError_t status);

inline void check_cuda(cudaError_t status) {
  if (status != cudaSuccess) throw_cuda_error(status);
}

inline cudaStream_t stream_of(const Context& context) {
  return static_cast<cudaStream_t>(context.stream);
}

struct DeviceInfo {
  int multiprocessors;
  int compute_capability;  // 90 for Hopper
  int max_shared_bytes;    // for one block
};

const DeviceInfo& device_info(Device device);

// Whether the Hopper kernels may run. SKIPTILE_GPU_ISA=sm80 turns them off.
bool use_hopper(Device device);

// A count of blocks as a grid's x dimension, which alone may pass 65,535.
unsigned grid_size(int64_t blocks);

struct LaunchShape {
  dim3 grid;
  dim3 block;
  size_t shared_bytes = 0;
};

// Always up to the device's limit, or one thread could lower it under another's launch. Kernels
// that need this have no static shared memory.
template <class Kernel>
void allow_shared_bytes(const Context& context, Kernel kernel, size_t bytes) {
  if (bytes <= 48 * 1024) return;
  check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                  device_info(context.device).max_shared_bytes));
}

template <class... Parameters>
void launch(const Context& context, void (*kernel)(Parameters...), const LaunchShape& shape,
            const std::type_identity_t<Parameters>&... arguments) {
  allow_shared_bytes(context, kernel, shape.shared_bytes);
  void* pointers[] = {const_cast<void*>(static_cast<const void*>(&arguments))...};
  check_cuda(cudaLaunchKernel(kernel, shape.grid, shape.block, pointers, shape.shared_bytes,
                              stream_of(context)));
}

// Calls body(Word{}) with the unsigned type of that many bytes.
template <class Body>
void with_word(int bytes, Body&& body) {
  switch (bytes) {
    case 16:
      return body(uint4{});
    case 8:
      return body(uint2{});
    case 4:
      return body(uint32_t{});
    case 2:
      return body(uint16_t{});
    default:
      return body(uint8_t{});
  }
}

// A block for copying rows: x runs along a row's words and y over rows.
inline dim3 row_block(int64_t words, int threads) {
  const int along = static_cast<int>(lesser<int64_t>(words, threads));
  return dim3(along, threads / along);
}

}  // namespace skiptile::gpu
