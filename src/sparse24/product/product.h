#pragma once

#include "core/isa.h"
#include "sparse24/matrix.h"

namespace skiptile::sparse24 {

struct ProductParams {
  Extent extent;  // of A
  int b_rows;
  Matrix values;
  Meta meta;
  Matrix b;
  Matrix d;

  // Sum is float, or for int8 uint32_t, which wraps as int32 does.
  template <class Sum>
  SKIPTILE_HD static Sum read(const Matrix& matrix, int64_t offset) {
    if constexpr (std::is_same_v<Sum, float>) {
      return load_float(matrix.data, matrix.dtype, offset);
    } else {
      return static_cast<Sum>(static_cast<int>(static_cast<const int8_t*>(matrix.data)[offset]));
    }
  }

  SKIPTILE_HD void add_to_d(int64_t offset, float sum) const {
    store_float(d.data, d.dtype, offset, load_float(d.data, d.dtype, offset) + sum);
  }
  SKIPTILE_HD void add_to_d(int64_t offset, uint32_t sum) const {
    if (d.dtype != DType::kInt32)
      return add_to_d(offset, static_cast<float>(static_cast<int>(sum)));
    static_cast<uint32_t*>(d.data)[offset] += sum;
  }
};

void run_cuda(const Context& context, const ProductParams& params);
template <Isa>
void run_cpu(const ProductParams& params);

}  // namespace skiptile::sparse24
