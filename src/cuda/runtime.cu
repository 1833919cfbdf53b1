#include <atomic>
#include <cstdlib>

#include "core/elements.h"
#include "core/fault.h"
#include "core/gpu.h"
#include "cuda/launch.cuh"
#include "skiptile/error.h"

namespace skiptile {
namespace gpu {
namespace {

__device__ FaultRecord shared_fault_record;

// Compiled for the same targets as every kernel that is not Hopper's alone.
__global__ void stand_in_kernel() {}

std::string version_text(int version) {
  return std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10);
}

std::string explain(cudaError_t status) {
  int driver = 0;
  cudaDriverGetVersion(&driver);
  const std::string versions = "the NVIDIA driver supports CUDA " + version_text(driver) +
                               ", but skiptile was built with CUDA " + version_text(CUDART_VERSION);
  const std::string no_binary =
      "this build (" SKIPTILE_CUDA_TARGETS ") has no binary for the GPU, and ";
  const std::string rebuild = "reinstall skiptile from source on this machine, which builds one";
  switch (status) {
    case cudaErrorInsufficientDriver:
    case cudaErrorCallRequiresNewerDriver:
      if (driver == 0) return "no NVIDIA driver was found";
      return versions +
             "; update the driver (CUDA 13 needs 580 or later) or rebuild with an older nvcc";
    case cudaErrorUnsupportedPtxVersion:
      return no_binary + "the driver is too old to compile its PTX: " + versions +
             "; update the driver, or " + rebuild;
    case cudaErrorJitCompilerNotFound:
    case cudaErrorJitCompilationDisabled:
      return no_binary + "the driver's PTX compiler is missing or disabled; " + rebuild;
    case cudaErrorNoKernelImageForDevice:
      return no_binary + "no PTX that it can run; if its compute capability is 8.0 or later, " +
             rebuild;
    default:
      return std::string("CUDA failed: ") + cudaGetErrorString(status);
  }
}

struct DeviceState {
  DeviceInfo info;
  std::atomic<FaultBuffer*> faults;
};

int attribute(cudaDeviceAttr name, int device) {
  int value = 0;
  check_cuda(cudaDeviceGetAttribute(&value, name, device));
  return value;
}

DeviceState& state_of(Device device) {
  static std::vector<DeviceState> states = [] {
    std::vector<DeviceState> all(device_count());
    for (int index = 0; index < static_cast<int>(all.size()); ++index) {
      all[index].info = {attribute(cudaDevAttrMultiProcessorCount, index),
                         10 * attribute(cudaDevAttrComputeCapabilityMajor, index) +
                             attribute(cudaDevAttrComputeCapabilityMinor, index),
                         attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, index)};
    }
    return all;
  }();
  if (static_cast<size_t>(device.index) >= states.size()) throw_cuda_error(cudaErrorInvalidDevice);
  return states[device.index];
}

}  // namespace

void throw_cuda_error(cudaError_t status) {
  cudaGetLastError();  // so that it is not blamed on the next call
  throw Error(Error::Kind::kRuntime, explain(status));
}

const DeviceInfo& device_info(Device device) { return state_of(device).info; }

bool use_hopper(Device device) {
  const bool present = device_info(device).compute_capability == 90;
  const char* variable = std::getenv("SKIPTILE_GPU_ISA");
  const std::string forced = variable != nullptr ? variable : "";
  if (forced.empty() || forced == "sm80" || (present && forced == "sm90")) {
    return present && forced != "sm80";
  }
  throw Error(Error::Kind::kValue, "SKIPTILE_GPU_ISA is \"" + forced +
                                       "\", but this GPU runs only: sm80" +
                                       (present ? " sm90" : ""));
}

unsigned grid_size(int64_t blocks) {
  if (blocks > kMaxInt32) {
    throw Error(Error::Kind::kValue, "the call needs " + std::to_string(blocks) +
                                         " thread blocks, but a grid holds 2^31 - 1; split it");
  }
  return static_cast<unsigned>(blocks);
}

std::string build_description() {
  return "CUDA " + version_text(CUDART_VERSION) + " for " SKIPTILE_CUDA_TARGETS;
}

int device_count() {
  int count = 0;
  check_cuda(cudaGetDeviceCount(&count));
  return count;
}

std::string device_name(int index) {
  cudaDeviceProp properties;
  check_cuda(cudaGetDeviceProperties(&properties, index));
  return properties.name;
}

int compute_capability(int index) { return device_info(Device::cuda(index)).compute_capability; }

int compiled_capability(int index) {
  const DeviceGuard guard(Device::cuda(index));
  cudaFuncAttributes attributes;
  check_cuda(cudaFuncGetAttributes(&attributes, stand_in_kernel));
  return attributes.ptxVersion;
}

DeviceGuard::DeviceGuard(Device device) {
  int current = 0;
  check_cuda(cudaGetDevice(&current));
  if (current == device.index) return;
  check_cuda(cudaSetDevice(device.index));
  previous_ = current;
}

DeviceGuard::~DeviceGuard() {
  if (previous_ >= 0) cudaSetDevice(previous_);
}

bool is_capturing(const Context& context) {
  const DeviceGuard guard(context.device);
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  check_cuda(cudaStreamIsCapturing(stream_of(context), &status));
  return status != cudaStreamCaptureStatusNone;
}

void synchronize(Device device) {
  const DeviceGuard guard(device);
  check_cuda(cudaDeviceSynchronize());
}

FaultBuffer* shared_fault_buffer(Device device) {
  std::atomic<FaultBuffer*>& cached = state_of(device).faults;
  if (FaultBuffer* known = cached.load()) return known;
  const DeviceGuard guard(device);
  void* address = nullptr;
  check_cuda(cudaGetSymbolAddress(&address, shared_fault_record));
  return cached = static_cast<FaultBuffer*>(address);
}

std::vector<int64_t> read_indices(const Context& context, const Tensor& indices) {
  const DeviceGuard guard(context.device);
  const int64_t count = indices.size(0);
  if (count == 0) return {};
  const int bytes = size_of(indices.dtype);
  const int64_t stride = count == 1 ? 1 : indices.stride(0);
  const int64_t distinct = stride == 0 ? 1 : count;
  const auto* lowest = static_cast<const std::byte*>(indices.data) +
                       lesser<int64_t>(stride, 0) * (count - 1) * bytes;
  std::vector<int64_t> raw(distinct);
  const cudaStream_t stream = stream_of(context);
  check_cuda(std::abs(stride) <= 1
                 ? cudaMemcpyAsync(raw.data(), lowest, distinct * bytes, cudaMemcpyDefault, stream)
                 : cudaMemcpy2DAsync(raw.data(), bytes, lowest, std::abs(stride) * bytes, bytes,
                                     distinct, cudaMemcpyDefault, stream));
  check_cuda(cudaStreamSynchronize(stream));

  const IndexView copied(Tensor::contiguous(raw.data(), indices.dtype, {distinct}));
  std::vector<int64_t> values(count);
  for (int64_t index = 0; index < count; ++index) {
    values[index] = copied(stride > 0 ? index : stride < 0 ? count - 1 - index : 0);
  }
  return values;
}

}  // namespace gpu

void check(const Context& context) {
  if (!context.device.is_cuda()) return;
  const gpu::DeviceGuard guard(context.device);
  const cudaStream_t stream = gpu::stream_of(context);
  FaultRecord record{};
  if (context.faults != nullptr) {
    gpu::check_cuda(
        cudaMemcpyAsync(&record, context.faults, sizeof(record), cudaMemcpyDefault, stream));
  }
  gpu::check_cuda(cudaStreamSynchronize(stream));
  if (record.claim == 0) return;
  gpu::check_cuda(cudaMemsetAsync(context.faults, 0, sizeof(record), stream));
  gpu::check_cuda(cudaStreamSynchronize(stream));
  throw_fault(record);
}

}  // namespace skiptile
