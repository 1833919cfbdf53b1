// Causal attention on a GPU, in C++17 and without nvcc: device memory, a stream, a workspace and a
// buffer for faults. The same call on the CPU checks the result.
#include <cuda_bf16.h>
#include <cuda_runtime_api.h>
#include <skiptile/attention.h>
#include <skiptile/version.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <memory>
#include <random>
#include <stdexcept>
#include <vector>

namespace {

using skiptile::Context;
using skiptile::Device;
using skiptile::DType;
using skiptile::Tensor;
using Halves = std::vector<__nv_bfloat16>;
using DeviceMemory = std::unique_ptr<void, decltype(&cudaFree)>;
namespace attention = skiptile::attention;

constexpr int64_t kTokens = 1024;
constexpr int64_t kHeads = 8;
constexpr int64_t kHeadDim = 128;
constexpr int64_t kElements = kTokens * kHeads * kHeadDim;
constexpr size_t kBytes = kElements * sizeof(__nv_bfloat16);

void check_cuda(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

DeviceMemory device_zeros(size_t bytes, cudaStream_t stream) {
  void* data = nullptr;
  check_cuda(cudaMalloc(&data, bytes));
  DeviceMemory memory(data, cudaFree);
  check_cuda(cudaMemsetAsync(data, 0, bytes, stream));
  return memory;
}

// The memory is [heads, tokens, head_dim], and the view is [batch, tokens, heads, head_dim].
Tensor heads_first(const void* data, Device device) {
  const std::vector<int64_t> shape = {1, kTokens, kHeads, kHeadDim};
  return Tensor::strided(data, DType::kBFloat16, shape, {0, kHeadDim, kTokens * kHeadDim, 1},
                         device);
}

void attend(const Context& context, const Tensor& x, const Tensor& out, skiptile::Workspace space) {
  attention::DenseOptions options;
  options.causal = true;
  attention::dense(context, x, x, x, out, space, options);
}

Halves attend_on_gpu(const Halves& host) {
  cudaStream_t stream = nullptr;
  check_cuda(cudaStreamCreate(&stream));
  const DeviceMemory faults = device_zeros(sizeof(skiptile::FaultBuffer), stream);
  const Context gpu{Device::cuda(0), stream, static_cast<skiptile::FaultBuffer*>(faults.get())};

  const DeviceMemory input = device_zeros(kBytes, stream);
  const DeviceMemory output = device_zeros(kBytes, stream);
  const Tensor x = heads_first(input.get(), gpu.device);
  const size_t workspace_bytes = attention::workspace_bytes(x, x);
  const DeviceMemory workspace = device_zeros(workspace_bytes, stream);

  Halves result(kElements);
  check_cuda(cudaMemcpyAsync(input.get(), host.data(), kBytes, cudaMemcpyDefault, stream));
  attend(gpu, x, heads_first(output.get(), gpu.device), {workspace.get(), workspace_bytes});
  check_cuda(cudaMemcpyAsync(result.data(), output.get(), kBytes, cudaMemcpyDefault, stream));
  skiptile::check(gpu);  // waits for the stream, and throws if a kernel skipped a bad value
  check_cuda(cudaStreamDestroy(stream));
  return result;
}

Halves attend_on_cpu(const Halves& host) {
  const Tensor x = heads_first(host.data(), Device::cpu());
  std::vector<std::byte> workspace(attention::workspace_bytes(x, x));
  Halves result(kElements);
  attend({}, x, heads_first(result.data(), Device::cpu()), {workspace.data(), workspace.size()});
  return result;
}

// Returns whether the two agree.
bool compare() {
  std::mt19937 engine{std::random_device{}()};
  std::uniform_real_distribution<float> uniform(-1, 1);
  Halves x(kElements);
  std::generate(x.begin(), x.end(), [&] { return __float2bfloat16(uniform(engine)); });
  const Halves on_gpu = attend_on_gpu(x);
  const Halves on_cpu = attend_on_cpu(x);
  const auto differing = std::mismatch(
      on_gpu.begin(), on_gpu.end(), on_cpu.begin(),
      [](auto a, auto b) { return std::abs(__bfloat162float(a) - __bfloat162float(b)) < 0.02F; });
  const bool agree = differing.first == on_gpu.end();
  std::printf("skiptile %s: the GPU and the CPU %s\n", skiptile::version(),
              agree ? "agree" : "differ");
  return agree;
}

}  // namespace

int main() {
  try {
    return compare() ? 0 : 1;
  } catch (const std::runtime_error& error) {  // skiptile::Error is one
    std::puts(error.what());
    return 1;
  }
}
