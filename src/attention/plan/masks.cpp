#include "attention/plan/masks.h"

namespace skiptile::attention {

Lengths check_lengths(const Checker& check, Argument lengths, int batch, int64_t limit,
                      const char* format) {
  Lengths checked{{}, static_cast<int>(limit), check.fault(format)};
  if (lengths.tensor == nullptr) return checked;
  check.shaped(lengths, {batch});
  check.dtype(lengths, kIndexTypes);
  checked.values = IndexView(*lengths.tensor);
  for (int entry = 0; entry < batch && !check.context().device.is_cuda(); ++entry) checked(entry);
  return checked;
}

}  // namespace skiptile::attention
