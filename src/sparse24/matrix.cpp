#include "sparse24/matrix.h"

#include "cpu/threads.h"

namespace skiptile::sparse24 {
namespace {

Extent check_matrix(const Checker& check, Argument matrix, int columns_per_element) {
  check.tensor(matrix, 2, 3);
  check.dtype(matrix, kWeightTypes);
  const Tensor& tensor = *matrix.tensor;
  const int64_t batches = tensor.rank == 3 ? tensor.size(0) : 1;
  const int64_t columns = tensor.size(-1) * columns_per_element;
  check.require(columns % 4 == 0, matrix.name, " has shape ", shape_of(tensor), ", so K is ",
                columns, ", but K must be a multiple of 4");
  check.in_range("K", columns, 0, 1 << 30);
  check.in_range("the number of rows", tensor.size(-2), 0, 1 << 30);
  check.in_range("the number of matrices", batches, 0);
  return {static_cast<int>(batches), static_cast<int>(tensor.size(-2)), static_cast<int>(columns)};
}

bool has_bad_nibble(const Meta& meta, Extent extent, int batch, int row) {
  const auto* words = meta.words.at<uint32_t>(batch, row, 0);
  const int whole_words = extent.groups() / 8;
  uint32_t bad = 0;
  for (int word = 0; word < whole_words; ++word) {
    bad |= bad_nibbles(words[word * meta.words.column_stride]);
  }
  for (int group = 8 * whole_words; group < extent.groups(); ++group) {
    bad |= bad_nibbles(meta.nibble(batch, row, group)) & 1;
  }
  return bad != 0;
}

}  // namespace

Meta::Meta(const Checker& check, const Tensor& meta)
    : words(meta),
      bad_nibble(check.fault(
          meta.rank == 3
              ? "meta holds the nibble {} at row {}, column {} of matrix {}, but only 4, "
                "8, 9, 12, 13 and 14 name two columns"
              : "meta holds the nibble {} at row {}, column {}, but only 4, 8, 9, 12, 13 "
                "and 14 name two columns")) {}

Extent check_dense(const Checker& check, Argument dense) { return check_matrix(check, dense, 1); }

Extent check_values(const Checker& check, Argument values) {
  return check_matrix(check, values, 2);
}

void check_sized(const Checker& check, Argument argument, const Tensor& model, int64_t rows,
                 int64_t columns) {
  Tensor wanted = model;
  wanted.shape[model.rank - 2] = rows;
  wanted.shape[model.rank - 1] = columns;
  check.shaped(argument, shape_of(wanted));
}

void check_meta(const Checker& check, const Tensor& meta, const Tensor& model, Extent extent) {
  constexpr DType kMetaTypes[] = {DType::kInt32, DType::kUInt32};
  check_sized(check, {"meta", meta}, model, extent.rows, extent.meta_words());
  check.dtype({"meta", meta}, kMetaTypes);
}

void check_nibbles(const Checker& check, const Meta& meta, Extent extent) {
  if (check.context().device.is_cuda()) return;
  const int64_t none = extent.all_rows();
  const auto batch_of = [&](int64_t index) { return static_cast<int>(index / extent.rows); };
  const auto row_of = [&](int64_t index) { return static_cast<int>(index % extent.rows); };
  const int64_t first =
      cpu::parallel_min(none, extent.groups(), none, [&](int64_t at, int64_t end) {
        while (at < end && !has_bad_nibble(meta, extent, batch_of(at), row_of(at))) ++at;
        return at < end ? at : none;
      });
  for (int group = 0; first != none && group < extent.groups(); ++group) {
    const int batch = batch_of(first);
    meta.accept(meta.nibble(batch, row_of(first), group), batch, row_of(first), group);
  }
}

}  // namespace skiptile::sparse24
