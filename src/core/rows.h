// Rows of elements that are copied as bytes, whatever their dtype.
#pragma once

#include <cstddef>
#include <initializer_list>

#include "core/portable.h"
#include "skiptile/tensor.h"

namespace skiptile {

// The largest power of two, up to `limit`, that divides the address of every row of a tensor.
inline int row_alignment(const Tensor& tensor, int limit = 16) {
  uint64_t bits = reinterpret_cast<uintptr_t>(tensor.data) | limit;
  for (int dim = 0; dim + 1 < tensor.rank; ++dim) {
    if (tensor.shape[dim] > 1) bits |= tensor.strides[dim] * size_of(tensor.dtype);
  }
  return static_cast<int>(bits & -bits);
}

inline bool has_dense_rows(const Tensor& tensor) {
  return tensor.stride(-1) == 1 || tensor.size(-1) <= 1;
}

// Whether each row can be read as aligned vectors of 16 bytes.
inline bool has_vector_rows(const Tensor& tensor) {
  return has_dense_rows(tensor) && row_alignment(tensor) == 16;
}

// The widest word, up to 16 bytes, in which a tensor's rows can be copied.
inline int widest_word(const Tensor& tensor) {
  const int element = size_of(tensor.dtype);
  return has_dense_rows(tensor)
             ? row_alignment(tensor, 16 | static_cast<int>(tensor.size(-1) * element % 16))
             : element;
}

// A tensor as rows of words. Strides count bytes.
struct WordRows {
  std::byte* data = nullptr;
  int64_t strides[3] = {};
  int64_t word_stride = 0;

  WordRows() = default;
  WordRows(const Tensor& tensor, int word_bytes) : data(static_cast<std::byte*>(tensor.data)) {
    const int element = size_of(tensor.dtype);
    for (int dim = 0; dim + 1 < tensor.rank; ++dim) strides[dim] = tensor.strides[dim] * element;
    word_stride = has_dense_rows(tensor) ? word_bytes : tensor.stride(-1) * element;
  }

  SKIPTILE_HD std::byte* row(int64_t i, int64_t j = 0, int64_t k = 0) const {
    return data + (i * strides[0] + j * strides[1] + k * strides[2]);
  }
};

// The size of the rows that a copy moves.
struct RowShape {
  int word_bytes = 1;
  int64_t words = 0;

  RowShape() = default;
  RowShape(const Tensor& tensor, int word_bytes)
      : word_bytes(word_bytes), words(tensor.size(-1) * size_of(tensor.dtype) / word_bytes) {}

  SKIPTILE_HD int64_t bytes() const { return words * word_bytes; }
};

}  // namespace skiptile
