#include "skiptile/sparse24.h"

#include "bindings/ffi.h"

namespace skiptile::sparse24 {
namespace {

int64_t packed_size(int64_t rows, int64_t columns, int64_t element_bytes, bool on_gpu,
                    int64_t dim) {
  const DType dtype = element_bytes == 1   ? DType::kFloat8E4M3
                      : element_bytes == 2 ? DType::kFloat16
                                           : DType::kFloat32;
  return packed_shape(rows, columns, dtype, on_gpu ? Device::cuda() : Device::cpu()).at(dim);
}

void unpack_weight(const Context& context, const Tensor& data, const Tensor& values,
                   const Tensor& meta, int64_t rows, int64_t columns) {
  unpack(context, {data, rows, columns}, values, meta);
}

void multiply(const Context& context, const Tensor& x, const Tensor& data,
              const std::optional<Tensor>& bias, const std::optional<Tensor>& scale,
              const std::optional<Tensor>& x_scale, const Tensor& out, int64_t rows,
              int64_t columns) {
  const ffi::Scratch scratch(context, linear_workspace_bytes(x));
  linear(context, x, {data, rows, columns}, out, scratch.workspace(), {bias, scale, x_scale});
}

}  // namespace

SKIPTILE_EXPORT(sparse24_prune, prune)
SKIPTILE_EXPORT(sparse24_compress, compress)
SKIPTILE_EXPORT(sparse24_decompress, decompress)
SKIPTILE_EXPORT(sparse24_mask, mask)
SKIPTILE_EXPORT(sparse24_add_product, add_product)
SKIPTILE_EXPORT(sparse24_packed_size, packed_size)
SKIPTILE_EXPORT(sparse24_pack, pack)
SKIPTILE_EXPORT(sparse24_unpack, unpack_weight)
SKIPTILE_EXPORT(sparse24_linear, multiply)

}  // namespace skiptile::sparse24
