#include "adaptive/workspace.h"

namespace skiptile::adaptive {

size_t lay_out(const Shape& shape, DType dtype, void* memory, Buffers& buffers) {
  size_t bytes = 0;
  const auto cut = [&]<class T>(T*& buffer, int64_t count) {
    if (memory != nullptr) buffer = reinterpret_cast<T*>(static_cast<char*>(memory) + bytes);
    bytes += round_up(count * sizeof(T), 64);
  };
  const int64_t heads = shape.heads;
  const int64_t kv_heads = shape.kv_heads;
  const int64_t blocks = ceil_div(shape.keys, kBlockKeys);
  const int64_t placed = kv_heads * (shape.keys + ceil_div(shape.keys, kRunKeys)) * size_of(dtype);
  cut(buffers.real_keys, shape.keys);
  cut(buffers.moments, (heads + kv_heads) * (shape.head_dim + 1) * shape.head_dim);
  cut(buffers.queries, heads * shape.queries);
  cut(buffers.keys, kv_heads * shape.keys);
  cut(buffers.placed_k, placed * shape.head_dim);
  cut(buffers.placed_v, placed * shape.value_dim);
  cut(buffers.spreads, kv_heads * blocks);
  cut(buffers.ranks, heads * tiles_of(shape.queries).count() * blocks);
  cut(buffers.histogram, kHistogramBins);
  cut(buffers.probes, heads * kProbes);
  return bytes;
}

}  // namespace skiptile::adaptive
