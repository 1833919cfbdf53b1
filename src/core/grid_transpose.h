#pragma once

#include "core/portable.h"

namespace skiptile {

// A permutation of tokens: a run of them, read as a grid, is transposed, and the others stay.
class GridTranspose {
 public:
  GridTranspose() = default;
  GridTranspose(int64_t begin, int64_t rows, int64_t columns)
      : rows_(rows),
        columns_(columns),
        begin_(static_cast<int>(begin)),
        count_(static_cast<int>(rows * columns)) {}

  SKIPTILE_HD int placed(int original) const { return transposed(original, columns_, rows_); }
  SKIPTILE_HD int original(int placed) const { return transposed(placed, rows_, columns_); }

 private:
  SKIPTILE_HD int transposed(int token, const Divisor& width, const Divisor& height) const {
    const int in_grid = token - begin_;
    if (in_grid < 0 || in_grid >= count_) return token;
    const auto [row, column] = width.divide(in_grid);
    return begin_ + column * height.value() + row;
  }

  Divisor rows_;
  Divisor columns_;
  int begin_ = 0;
  int count_ = 0;
};

}  // namespace skiptile
