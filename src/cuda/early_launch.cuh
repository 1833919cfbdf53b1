// On Hopper a kernel can start before the one ahead of it in the stream has ended. That hides the
// launch and the first reads of a chain of short kernels.
#pragma once

#include "cuda/launch.cuh"

namespace skiptile::gpu {

// Lets the next kernel start, if it was launched early.
__device__ __forceinline__ void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Waits until the kernel ahead has ended. Some block of a kernel launched early must always call
// this, and each before it touches memory that the chain writes.
__device__ __forceinline__ void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Both, so that the next kernel starts only when all before this one have ended.
__device__ __forceinline__ void follow_previous_kernel() {
  await_previous_kernel();
  let_next_kernel_start();
}

// A launch on Hopper in clusters of `cluster_blocks`, and early if `early`.
class HopperLaunch {
 public:
  HopperLaunch(const Context& context, const LaunchShape& shape, bool early,
               unsigned cluster_blocks = 1)
      : config_{shape.grid, shape.block, shape.shared_bytes, stream_of(context), attributes_, 0} {
    if (early) {
      add(cudaLaunchAttributeProgrammaticStreamSerialization)
          .programmaticStreamSerializationAllowed = 1;
    }
    if (cluster_blocks > 1) {
      add(cudaLaunchAttributeClusterDimension).clusterDim = {cluster_blocks, 1, 1};
    }
  }
  HopperLaunch(const HopperLaunch&) = delete;

  const cudaLaunchConfig_t* config() const { return &config_; }

 private:
  cudaLaunchAttributeValue& add(cudaLaunchAttributeID id) {
    attributes_[config_.numAttrs].id = id;
    return attributes_[config_.numAttrs++].val;
  }

  cudaLaunchAttribute attributes_[2];
  cudaLaunchConfig_t config_;
};

// As launch(), but early where `early` allows it. A kernel that reads the call's inputs before it
// waits must come after one of the same call's.
template <class... Parameters>
void launch_chained(const Context& context, bool early, void (*kernel)(Parameters...),
                    const LaunchShape& shape,
                    const std::type_identity_t<Parameters>&... arguments) {
  // Code that the driver compiles from older PTX would lack the wait.
  bool has_wait = false;
  for (const int architecture : {__CUDA_ARCH_LIST__}) has_wait |= architecture == 900;
  if (!early || !has_wait || !use_hopper(context.device))
    return launch(context, kernel, shape, arguments...);
  allow_shared_bytes(context, kernel, shape.shared_bytes);
  check_cuda(cudaLaunchKernelEx(HopperLaunch(context, shape, true).config(), kernel, arguments...));
}

}  // namespace skiptile::gpu
