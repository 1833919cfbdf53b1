// The matrices of the 2:4 family: their checks, and how kernels address them.
#pragma once

#include "core/checker.h"
#include "sparse24/group.h"

namespace skiptile::sparse24 {

inline constexpr DType kWeightTypes[] = {DType::kFloat32, DType::kFloat16, DType::kBFloat16,
                                         DType::kInt8, DType::kFloat8E4M3};

// [rows, columns] or [batch, rows, columns].
struct Matrix {
  void* data = nullptr;
  DType dtype = DType::kFloat32;
  int64_t batch_stride = 0;
  int64_t row_stride = 0;
  int64_t column_stride = 1;

  Matrix() = default;
  explicit Matrix(const Tensor& tensor)
      : data(tensor.data),
        dtype(tensor.dtype),
        batch_stride(tensor.rank == 3 ? tensor.stride(0) : 0),
        row_stride(tensor.stride(-2)),
        column_stride(tensor.size(-1) > 1 ? tensor.stride(-1) : 1) {}

  SKIPTILE_HD int64_t offset(int64_t batch, int64_t row, int64_t column) const {
    return batch * batch_stride + row * row_stride + column * column_stride;
  }
  template <class T>
  SKIPTILE_HD T* at(int64_t batch, int64_t row, int64_t column) const {
    return static_cast<T*>(data) + offset(batch, row, column);
  }
};

// The size of the dense matrix.
struct Extent {
  int batches = 1;
  int rows = 0;
  int columns = 0;

  SKIPTILE_HD int groups() const { return columns / 4; }
  SKIPTILE_HD int meta_words() const { return ceil_div(columns, 32); }
  SKIPTILE_HD int64_t all_rows() const { return int64_t{batches} * rows; }
  bool empty() const { return all_rows() == 0 || columns == 0; }
};

struct Meta {
  Matrix words;
  FaultSite bad_nibble;

  Meta() = default;
  Meta(const Checker& check, const Tensor& meta);

  SKIPTILE_HD uint32_t nibble(int batch, int row, int group) const {
    return *words.at<uint32_t>(batch, row, group / 8) >> (group % 8 * 4) & 0xF;
  }
  // False, after reporting it, for a nibble that the format does not have.
  SKIPTILE_HD bool accept(uint32_t nibble, int batch, int row, int group) const {
    if ((bad_nibbles(nibble) & 1) == 0) return true;
    bad_nibble.report(nibble, row, 4 * int64_t{group}, batch);
    return false;
  }
};

Extent check_dense(const Checker& check, Argument dense);
Extent check_values(const Checker& check, Argument values);
// `argument` has the dimensions of `model` but for the last two.
void check_sized(const Checker& check, Argument argument, const Tensor& model, int64_t rows,
                 int64_t columns);
void check_meta(const Checker& check, const Tensor& meta, const Tensor& model, Extent extent);
// On the CPU, throws for the first bad nibble. GPU kernels report the ones that they meet.
void check_nibbles(const Checker& check, const Meta& meta, Extent extent);

}  // namespace skiptile::sparse24
