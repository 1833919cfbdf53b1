#pragma once

#include "attention/inputs.h"
#include "cuda/tensor_map.cuh"

namespace skiptile::attention {

// Returns false if TMA cannot address the tensor.
inline bool map_heads(const Heads& tensor, const std::array<int64_t, 4>& sizes,
                      const std::array<int64_t, 3>& strides, int rows, int layers,
                      CUtensorMap& map) {
  if (!tensor.vector_rows) return false;
  const auto made = gpu::make_tensor_map({tensor.data, sizes, strides}, rows, layers);
  if (made) map = *made;
  return made.has_value();
}

// The map of k or v, with coordinates (channel, token, head, batch) and boxes of `rows` tokens.
inline bool make_key_map(const Heads& tensor, const Shape& shape, int rows, CUtensorMap& map) {
  return map_heads(tensor, {shape.head_dim, shape.keys, shape.kv_heads, shape.batch},
                   {tensor.token_stride, tensor.head_stride, tensor.batch_stride}, rows, 1, map);
}

}  // namespace skiptile::attention
