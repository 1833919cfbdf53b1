// Picks the kernel for an operation's Params. Beside each Params, its family declares
//   void run_cuda(const Context&, const Params&);
//   template <Isa> void run_cpu(const Params&);
#pragma once

#include "core/checker.h"
#include "core/gpu.h"
#include "core/isa.h"

namespace skiptile {

template <class Params>
void run_on_cpu(const Params& params) {
  switch (active_isa()) {
#ifdef __x86_64__
    case Isa::kAmx:
    case Isa::kAvx512Bf16:
    case Isa::kAvx512:
      return run_cpu<Isa::kAvx512>(params);
    case Isa::kAvx2:
      return run_cpu<Isa::kAvx2>(params);
#endif
    default:
      return run_cpu<Isa::kBaseline>(params);
  }
}

template <class Params>
void run(const Context& context, const Params& params) {
  if (context.device.is_cuda()) {
    const gpu::DeviceGuard guard(context.device);  // throws in a CPU-only build
#if SKIPTILE_WITH_CUDA
    run_cuda(context, params);
#endif
    return;
  }
  run_on_cpu(params);
}

// For calls that synchronise, which would otherwise spoil the capture with CUDA's own error.
inline void refuse_capture(const Checker& check, const char* advice) {
  check.require(!check.context().device.is_cuda() || !gpu::is_capturing(check.context()),
                "it synchronises, so a CUDA graph cannot capture it; ", advice);
}

}  // namespace skiptile
