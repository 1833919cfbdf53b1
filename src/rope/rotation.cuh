// What the GPU's rotating kernels share.
#pragma once

#include "cuda/ptx/async_copy.cuh"
#include "rope/apply.h"

namespace skiptile::rope {

__device__ __forceinline__ void turn(float& x, float& y, float cos, float sin) {
  const float turned_x = fmaf(x, cos, -(y * sin));
  y = fmaf(y, cos, x * sin);
  x = turned_x;
}

// The angles wait on two loads in a row, so the first goes out before all the others.
__device__ __forceinline__ void prefetch_positions(const ApplyParams& params, int batch,
                                                   int token) {
  if (params.positions.present() && threadIdx.x < params.axis_count) {
    ptx::prefetch_to_l2(params.positions.address(threadIdx.x, batch, token));
  }
}

// A frequency's cosine and sine.
__device__ __forceinline__ float2 read_angle(const ApplyParams& params, int64_t row,
                                             int frequency) {
  const int64_t at_cos = row * params.cos.row_stride + frequency * params.cos.column_stride;
  const int64_t at_sin = row * params.sin.row_stride + frequency * params.sin.column_stride;
  // One branch around both loads, so that they fly together.
  const auto read = [&](DType dtype) {
    return float2{load_float(params.cos.data, dtype, at_cos),
                  load_float(params.sin.data, dtype, at_sin)};
  };
  return params.table_dtype == DType::kFloat32    ? read(DType::kFloat32)
         : params.table_dtype == DType::kBFloat16 ? read(DType::kBFloat16)
                                                  : read(DType::kFloat16);
}

}  // namespace skiptile::rope
