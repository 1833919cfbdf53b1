#include "skiptile/sparse24.h"

#include "bindings/ffi.h"

namespace skiptile::sparse24 {

SKIPTILE_EXPORT(sparse24_prune, prune)
SKIPTILE_EXPORT(sparse24_compress, compress)
SKIPTILE_EXPORT(sparse24_decompress, decompress)
SKIPTILE_EXPORT(sparse24_mask, mask)
SKIPTILE_EXPORT(sparse24_add_product, add_product)

}  // namespace skiptile::sparse24
