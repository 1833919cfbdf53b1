#pragma once

#include "attention/inputs.h"
#include "cuda/tensor_map.cuh"

namespace skiptile::attention {

// The tensor map of k or v, with coordinates (channel, token, head, batch) and boxes of `rows`
// tokens. Returns false if TMA cannot address the tensor.
inline bool make_key_map(const Heads& tensor, const Shape& shape, int rows, CUtensorMap& map) {
  if (!tensor.vector_rows) return false;
  const auto made =
      gpu::make_tensor_map({tensor.data,
                            {shape.head_dim, shape.keys, shape.kv_heads, shape.batch},
                            {tensor.token_stride, tensor.head_stride, tensor.batch_stride}},
                           rows);
  if (made) map = *made;
  return made.has_value();
}

}  // namespace skiptile::attention
