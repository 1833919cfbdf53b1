#pragma once

#include "adaptive/entry.h"

namespace skiptile::adaptive {

// Cuts the buffers of one batch entry from `memory`, which may be null, and returns their bytes.
size_t lay_out(const Shape& shape, DType dtype, void* memory, Buffers& buffers);

}  // namespace skiptile::adaptive
