// What split lists leave in the workspace, and the kernel that merges it.
#pragma once

#include "attention/softmax/softmax.cuh"
#include "topk/attend/attend.h"

namespace skiptile::topk {

// One for each partial row, after the rows themselves.
__device__ __forceinline__ engine::LogSum* partial_sums(const AttendParams& params) {
  return reinterpret_cast<engine::LogSum*>(params.partials +
                                           params.plan.partial_rows * params.shape.head_dim);
}

void launch_merge(const Context& context, const AttendParams& params);

}  // namespace skiptile::topk
