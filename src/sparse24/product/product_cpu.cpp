// Each kept element of A scales the row of b's transposed panel that its column names, so the
// product does half the multiplications of a dense one.
#include "cpu/convert.h"
#include "cpu/threads.h"
#include "sparse24/product/product.h"

namespace skiptile::sparse24 {
namespace {

constexpr int kTileRows = 512;
constexpr int kPanelColumns = 64;  // of K; with 8 vectors across, a panel fits the L1 cache

template <class Sum>
void read_run(const Matrix& matrix, int64_t offset, int count, Sum* out) {
  if constexpr (std::is_same_v<Sum, float>) {
    cpu::read_floats(matrix.data, matrix.dtype, offset, matrix.column_stride, count, out);
  } else {
    for (int at = 0; at < count; ++at) {
      out[at] = ProductParams::read<Sum>(matrix, offset + at * matrix.column_stride);
    }
  }
}

template <class Sum, int kVectors>
class Tile {
 public:
  static constexpr int kWidth = kVectors * cpu::kLanes;
  static constexpr int kRows = lesser(kTileRows, kTileRows * 64 / kWidth);

  Tile(const ProductParams& params, int batch, int first_row, int rows, int first_b_row)
      : params_(params),
        batch_(batch),
        first_row_(first_row),
        rows_(rows),
        first_b_row_(first_b_row),
        width_(lesser(kWidth, params.b_rows - first_b_row)) {}

  void compute() {
    for (int column = 0; column < params_.extent.columns; column += kPanelColumns) {
      const int count = lesser(kPanelColumns, params_.extent.columns - column);
      transpose_panel(column, count);
      for (int row = 0; row < rows_; ++row) accumulate(row, column, count);
    }
    for (int row = 0; row < rows_; ++row) {
      for (int at = 0; at < width_; ++at) {
        params_.add_to_d(params_.d.offset(batch_, first_row_ + row, first_b_row_ + at),
                         sums_[row][at / cpu::kLanes][at % cpu::kLanes]);
      }
    }
  }

 private:
  using V = cpu::Vector<Sum>;

  void transpose_panel(int column, int count) {
    Sum run[kPanelColumns];
    for (int at = 0; at < width_; ++at) {
      read_run(params_.b, params_.b.offset(batch_, first_b_row_ + at, column), count, run);
      for (int k = 0; k < count; ++k) panel_[k][at] = run[k];
    }
  }

  void accumulate(int row, int column, int count) {
    const Matrix& values = params_.values;
    const Matrix& meta = params_.meta.words;
    // Rows of A lie too far apart for the hardware to prefetch.
    const int ahead = first_row_ + lesser(row + 4, rows_ - 1);
    const int64_t element_bytes = values.dtype == DType::kFloat32 ? 4 : size_of(values.dtype);
    const char* next = static_cast<const char*>(values.data) +
                       values.offset(batch_, ahead, column / 2) * element_bytes;
    __builtin_prefetch(next);
    __builtin_prefetch(next + (count / 2 - 1) * element_bytes);
    __builtin_prefetch(meta.at<uint32_t>(batch_, ahead, column / 32));

    Sum kept[kPanelColumns / 2];
    read_run(values, values.offset(batch_, first_row_ + row, column / 2), count / 2, kept);
    uint64_t nibbles = *meta.at<uint32_t>(batch_, first_row_ + row, column / 32);
    if (count > 32) {
      nibbles |= uint64_t{*meta.at<uint32_t>(batch_, first_row_ + row, column / 32 + 1)} << 32;
    }
    V sums[kVectors] = {};
    for (int64_t group = 0; group < count / 4; ++group, nibbles >>= 4) {
      const Sum* low = panel_[4 * group + (nibbles & 3)];
      const Sum* high = panel_[4 * group + (nibbles >> 2 & 3)];
      for (int64_t at = 0; at < kVectors; ++at) {
        sums[at] += kept[2 * group] * cpu::load<V>(low + at * cpu::kLanes);
        sums[at] += kept[2 * group + 1] * cpu::load<V>(high + at * cpu::kLanes);
      }
    }
    for (int at = 0; at < kVectors; ++at) {
      sums_[row][at] = column == 0 ? sums[at] : sums_[row][at] + sums[at];
    }
  }

  const ProductParams& params_;
  int batch_;
  int first_row_;
  int rows_;
  int first_b_row_;
  int width_;
  alignas(64) Sum panel_[kPanelColumns][kWidth] = {};
  V sums_[kRows][kVectors];
};

template <class Sum, int kVectors>
void multiply(const ProductParams& params) {
  using Work = Tile<Sum, kVectors>;
  const Extent extent = params.extent;
  const int64_t across = ceil_div(params.b_rows, Work::kWidth);
  // Tall tiles share the cost of transposing b, but every thread should get one.
  const int64_t wanted = ceil_div(int64_t{cpu::thread_count()}, across * extent.batches);
  const int rows =
      static_cast<int>(clamped<int64_t>(ceil_div(int64_t{extent.rows}, wanted), 32, Work::kRows));
  const int64_t down = ceil_div(extent.rows, rows);
  const int64_t cost = int64_t{rows} * extent.columns * kVectors;
  cpu::parallel_for_uneven(extent.batches * down * across, cost, [&](int64_t begin, int64_t end) {
    for (int64_t tile = begin; tile < end; ++tile) {
      const int first_row = static_cast<int>(tile / across % down) * rows;
      Work(params, static_cast<int>(tile / across / down), first_row,
           lesser(rows, extent.rows - first_row), static_cast<int>(tile % across) * Work::kWidth)
          .compute();
    }
  });
}

}  // namespace

template <>
void run_cpu<cpu::kIsa>(const ProductParams& params) {
  const bool narrow = params.b_rows <= 2 * cpu::kLanes;
  if (params.values.dtype == DType::kInt8) {
    (narrow ? multiply<uint32_t, 2> : multiply<uint32_t, 8>)(params);
  } else {
    (narrow ? multiply<float, 2> : multiply<float, 8>)(params);
  }
}

}  // namespace skiptile::sparse24
