#pragma once

#include <cuda.h>

#include <array>
#include <optional>

namespace skiptile::gpu {

// A 4-D tensor of 16-bit elements with dense rows. Dimensions run from the innermost.
struct TiledTensor {
  void* data;
  std::array<int64_t, 4> sizes;
  std::array<int64_t, 3> outer_strides;  // in elements
};

// The map that copies `layers` x `rows` x 64 elements to a panel of a SwizzledTile; none if TMA
// cannot address the tensor.
std::optional<CUtensorMap> make_tensor_map(const TiledTensor& tensor, int rows, int layers = 1);

}  // namespace skiptile::gpu
