#include "sparse24/packed/packed.h"

#include "core/backend.h"

namespace skiptile::sparse24 {
namespace {

constexpr DType kCpuTypes[] = {DType::kFloat32, DType::kFloat16, DType::kBFloat16,
                               DType::kFloat8E4M3};
constexpr DType kGpuTypes[] = {DType::kFloat16, DType::kBFloat16, DType::kFloat8E4M3};

DTypes packed_types(Device device) {
  return device.is_cuda() ? DTypes(kGpuTypes) : DTypes(kCpuTypes);
}

template <class Layout>
std::array<int64_t, 3> shape_in(Layout layout, int64_t rows, int64_t columns) {
  return {ceil_div(rows, Layout::kRows), greater<int64_t>(ceil_div(columns, layout.columns()), 1),
          layout.bytes() / layout.element_bytes};
}

}  // namespace

std::array<int64_t, 3> packed_shape(int64_t rows, int64_t columns, DType dtype, Device device) {
  return device.is_cuda() ? shape_in(GpuLayout{size_of(dtype)}, rows, columns)
                          : shape_in(CpuLayout{size_of(dtype)}, rows, columns);
}

PackedMatrix::PackedMatrix(const Checker& check, const PackedWeight& weight) {
  const Tensor& tensor = weight.data;
  const Argument argument{"packed", tensor};
  check.tensor(argument, 3);
  check.dtype(argument, packed_types(tensor.device));
  check.in_range("N", weight.rows, 0, 1 << 30);
  check.in_range("K", weight.columns, 0, 1 << 30);
  check.require(weight.columns % 4 == 0, "K is ", weight.columns, ", but must be a multiple of 4");
  // The two layouts differ in their last dimension, so this also refuses data that changed device.
  const auto shape = packed_shape(weight.rows, weight.columns, tensor.dtype, tensor.device);
  check.shaped(argument, shape);
  check.require(
      shape[0] == 0 || (reinterpret_cast<uintptr_t>(tensor.data) % 16 == 0 &&
                        tensor.stride(2) == 1 && (shape[1] == 1 || tensor.stride(1) == shape[2]) &&
                        (shape[0] == 1 || tensor.stride(0) == shape[1] * shape[2])),
      "packed must be contiguous and aligned to 16 bytes");
  data = static_cast<std::byte*>(tensor.data);
  dtype = tensor.dtype;
  rows = static_cast<int>(weight.rows);
  columns = static_cast<int>(weight.columns);
  bands = static_cast<int>(shape[0]);
  chunks = static_cast<int>(shape[1]);
  chunk_bytes = static_cast<int>(shape[2]) * size_of(dtype);
}

void pack(const Context& context, const Tensor& values, const Tensor& meta, const Tensor& data) {
  const Checker check("sparse24.pack", context);
  check.tensor({"values", values}, 2);
  check.dtype({"values", values}, packed_types(context.device));
  const Extent extent = check_values(check, {"values", values});
  check_meta(check, meta, values, extent);
  const PackedMatrix packed(check, {data, extent.rows, extent.columns});
  check.same_dtype({"packed", data}, {"values", values});
  check.disjoint({{"packed", data}}, {{"values", values}, {"meta", meta}});
  refuse_capture(check, "pack weights beforehand");
  if (extent.rows == 0) return;

  const PackParams params{false, size_of(values.dtype), packed, Matrix(values), Meta(check, meta)};
  check_nibbles(check, params.meta, extent);
  run(context, params);
}

void unpack(const Context& context, const PackedWeight& weight, const Tensor& values,
            const Tensor& meta) {
  const Checker check("sparse24.unpack", context);
  const PackedMatrix packed(check, weight);
  const Extent extent{1, packed.rows, packed.columns};
  check.shaped({"values", values}, {extent.rows, extent.columns / 2});
  check.same_dtype({"values", values}, {"packed", weight.data});
  check_meta(check, meta, values, extent);
  check.disjoint({{"values", values}, {"meta", meta}}, {{"packed", weight.data}});
  if (extent.empty()) return;
  run(context, PackParams{true, size_of(values.dtype), packed, Matrix(values), Meta(check, meta)});
}

}  // namespace skiptile::sparse24
