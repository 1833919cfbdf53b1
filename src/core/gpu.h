// The CUDA runtime, for code that nvcc does not compile. src/cuda/runtime.cu implements it. In a
// CPU-only build no_gpu.cpp does, and every function that needs a GPU throws.
#pragma once

#include <string>
#include <vector>

#include "skiptile/context.h"

namespace skiptile::gpu {

// The runtime's version and the architectures compiled; empty in a CPU-only build.
std::string build_description();

// Throws, with the reason, where there is no usable GPU.
int device_count();
std::string device_name(int index);
int compute_capability(int index);  // 90 for Hopper
// The one for which the kernels that run on that GPU were compiled. Throws if none can run.
int compiled_capability(int index);

// Makes a device current for a scope.
class DeviceGuard {
 public:
  explicit DeviceGuard(Device device);
  ~DeviceGuard();  // NOLINT(performance-trivially-destructible): only in a CPU-only build
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;

 private:
  int previous_ = -1;
};

bool is_capturing(const Context& context);

// Waits for all the streams of a device.
void synchronize(Device device);

// The buffer that the Python package uses for a device. It is static, so a call that is captured
// in a graph can be the first.
FaultBuffer* shared_fault_buffer(Device device);

// Waits for the stream, then returns a vector of int32 or int64.
std::vector<int64_t> read_indices(const Context& context, const Tensor& indices);

}  // namespace skiptile::gpu
