#include "skiptile/tensor.h"

#include <cstddef>
#include <string>
#include <utility>

#include "skiptile/error.h"

namespace skiptile {
namespace {

void require(bool holds, const char* message) {
  if (!holds) throw Error(Error::Kind::kValue, message);
}

int resolve(int dim, int rank) {
  require(-rank <= dim && dim < rank, "Tensor: the dimension is out of range");
  return dim < 0 ? dim + rank : dim;
}

}  // namespace

int size_of(DType dtype) {
  switch (dtype) {
    case DType::kFloat64:
    case DType::kInt64:
      return 8;
    case DType::kFloat32:
    case DType::kInt32:
    case DType::kUInt32:
      return 4;
    case DType::kFloat16:
    case DType::kBFloat16:
    case DType::kInt16:
      return 2;
    default:
      return 1;
  }
}

Tensor Tensor::contiguous(const void* data, DType dtype, std::initializer_list<int64_t> shape,
                          Device device) {
  return view(data, dtype, Sizes(shape), nullptr, device);
}

Tensor Tensor::view(const void* data, DType dtype, const Sizes& shape, const Sizes* strides,
                    Device device) {
  require(shape.count <= kMaxRank, "Tensor: a view has at most 6 dimensions");
  require(strides == nullptr || strides->count == shape.count,
          "Tensor: a view needs as many strides as it has dimensions");
  Tensor tensor{const_cast<void*>(data), dtype, device, shape.count};
  int64_t row_major = 1;
  for (int dim = tensor.rank - 1; dim >= 0; --dim) {
    tensor.shape[dim] = shape.values[dim];
    tensor.strides[dim] = strides != nullptr ? strides->values[dim] : row_major;
    row_major *= tensor.shape[dim];
  }
  return tensor;
}

int64_t Tensor::elements() const {
  int64_t count = 1;
  for (int dim = 0; dim < rank; ++dim) count *= shape[dim];
  return count;
}

Tensor Tensor::slice(int dim, int64_t begin, int64_t end) const {
  dim = resolve(dim, rank);
  require(0 <= begin && begin <= end && end <= shape[dim], "Tensor: the slice is out of range");
  Tensor part = *this;
  part.shape[dim] = end - begin;
  if (part.elements() != 0) {
    part.data = static_cast<std::byte*>(data) + begin * strides[dim] * size_of(dtype);
  }
  return part;
}

Tensor Tensor::transposed(int dim_a, int dim_b) const {
  dim_a = resolve(dim_a, rank);
  dim_b = resolve(dim_b, rank);
  Tensor view = *this;
  std::swap(view.shape[dim_a], view.shape[dim_b]);
  std::swap(view.strides[dim_a], view.strides[dim_b]);
  return view;
}

Tensor Tensor::unsqueezed(int dim) const {
  require(rank < kMaxRank, "Tensor: a view has at most 6 dimensions");
  dim = resolve(dim, rank + 1);
  Tensor view = *this;
  for (int moved = view.rank++; moved > dim; --moved) {
    view.shape[moved] = shape[moved - 1];
    view.strides[moved] = strides[moved - 1];
  }
  view.shape[dim] = 1;
  view.strides[dim] = 0;
  return view;
}

}  // namespace skiptile
