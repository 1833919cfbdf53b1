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
  bool has_vector_values;  // that tensor cores can take 16 bytes at a time
  bool has_vector_b;

  // Sum is float, or for int8 uint32_t, which wraps as int32 does.
  template <class Sum>
  SKIPTILE_HD static Sum read(const Matrix& matrix, int64_t offset) {
    if constexpr (std::is_same_v<Sum, float>) {
      return load_float(matrix.data, matrix.dtype, offset);
    } else {
      return static_cast<Sum>(static_cast<int>(static_cast<const int8_t*>(matrix.data)[offset]));
    }
  }

  // Reading stands apart from adding, so that a GPU can have many reads under way.
  SKIPTILE_HD uint32_t bits_of_d(int64_t offset) const {
    if (d.dtype == DType::kInt32 || d.dtype == DType::kFloat32) {
      return static_cast<const uint32_t*>(d.data)[offset];
    }
    return static_cast<const uint16_t*>(d.data)[offset];
  }
  SKIPTILE_HD void add_to_d(int64_t offset, uint32_t bits, float sum) const {
    const float held = d.dtype == DType::kFloat32    ? bits_as<float>(bits)
                       : d.dtype == DType::kBFloat16 ? bfloat16_to_float(bits)
                                                     : float16_to_float(bits);
    store_float(d.data, d.dtype, offset, held + sum);
  }
  SKIPTILE_HD void add_to_d(int64_t offset, uint32_t bits, uint32_t sum) const {
    if (d.dtype != DType::kInt32) {
      return add_to_d(offset, bits, static_cast<float>(static_cast<int>(sum)));
    }
    static_cast<uint32_t*>(d.data)[offset] = bits + sum;
  }
  template <class Sum>
  SKIPTILE_HD void add_to_d(int64_t offset, Sum sum) const {
    add_to_d(offset, bits_of_d(offset), sum);
  }
};

void run_cuda(const Context& context, const ProductParams& params);
// The part of that for every dtype but fp32.
void launch_tensor_core_product(const Context& context, const ProductParams& params);
template <Isa>
void run_cpu(const ProductParams& params);

}  // namespace skiptile::sparse24
