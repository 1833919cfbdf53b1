#include "attention/quantize/store.h"

namespace skiptile::attention {

QuantisedKeys cut_quantised_keys(Cutter& cut, Device device, const Shape& shape,
                                 int packed_sequences, int orders) {
  constexpr int kPartKeys = 256;
  constexpr int kMostParts = 128;
  QuantisedKeys store{.orders = orders};
  const int64_t units = int64_t{greater(packed_sequences, shape.batch)} * shape.kv_heads;
  const int64_t heads = store.head_index(shape, shape.batch, false, 0);
  cut(store.channels, units);
  if (!device.is_cuda()) {
    cut(store.rounded[0], heads * shape.keys * shape.head_dim);
    cut(store.rounded[1], heads * shape.keys * shape.value_dim);
    return store;
  }
  const int sequences = greater(packed_sequences, 1);
  store.part_count = clamped(ceil_div(shape.keys / sequences, kPartKeys), 1, kMostParts);
  store.head_blocks = shape.keys / kBlockKeys + kSequenceBlocks * sequences;
  const int channels = greater(shape.head_dim, shape.value_dim);
  store.layout = {channels <= 64 ? 64 : channels <= 128 ? 128 : 256, true};
  cut(store.parts, units * store.part_count);
  cut(store.blocks, heads * store.head_blocks * store.layout.bytes());
  return store;
}

}  // namespace skiptile::attention
