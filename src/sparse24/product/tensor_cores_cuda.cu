// The product with mma.sp, straight from the portable format. Operands pass through registers on
// their way to shared memory, so that any stride will do and bad groups can be left out.
#include "cuda/launch.cuh"
#include "cuda/ptx/async_copy.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/swizzled_tile.cuh"
#include "sparse24/product/product.h"

namespace skiptile::sparse24 {
namespace {

constexpr int kThreads = 256;
constexpr int kSide = 128;  // of a tile of d
constexpr int kStacks = 4;  // of 16 rows of A, in a warp
constexpr int kRuns = 4;    // of 8 rows of b, in a warp
constexpr int kNibblesAt = 4;
constexpr int kSumPitch = kSide + 8;

// Two steps of mma.sp. A row of `a` has four vectors of values, and then a word of nibbles for
// each.
struct Stage {
  gpu::SwizzledTile<kSide, 64> a;
  gpu::SwizzledTile<kSide, 64> b;

  __device__ uint32_t& nibbles(int row, int vector) {
    return reinterpret_cast<uint32_t*>(&a.chunk(row, kNibblesAt))[vector];
  }
};

struct TileGrid {
  Divisor across;
  Divisor down;
};

struct Corner {
  int batch;
  int row;
  int b_row;
};

// A thread's share of a stage.
template <DType kType>
class Fetch {
 public:
  using Bits = std::conditional_t<kType == DType::kInt8, uint8_t, uint16_t>;
  static constexpr int kPerVector = 16 / sizeof(Bits);
  static constexpr int kColumns = 8 * kPerVector;

  __device__ __forceinline__ void start(const ProductParams& params, Corner corner, int column) {
    const int columns = params.extent.columns;
#pragma unroll
    for (int at = 0; at < kOwnValues; ++at) {
      const int row = corner.row + value_row(at);
      const int kept = column / 2 + threadIdx.x % 4 * kPerVector;
      const int count = row < params.extent.rows ? columns / 2 - kept : 0;
      values_[at] = read(params.values, params.has_vector_values, corner.batch, row, kept, count);
      words_[at] = count > 0 ? *params.meta.words.at<uint32_t>(corner.batch, row, kept / 16) : 0;
    }
#pragma unroll
    for (int at = 0; at < 2 * kOwnValues; ++at) {
      const int row = corner.b_row + b_row(at);
      const int first = column + threadIdx.x % 8 * kPerVector;
      b_[at] = read(params.b, params.has_vector_b, corner.batch, row, first,
                    row < params.b_rows ? columns - first : 0);
    }
  }

  __device__ __forceinline__ void finish(const ProductParams& params, Corner corner, int column,
                                         Stage& stage) {
    const int first_group = column / 4 + threadIdx.x % 4 * kGroups;
#pragma unroll
    for (int at = 0; at < kOwnValues; ++at) {
      const int row = corner.row + value_row(at);
      const int groups =
          row < params.extent.rows ? clamped(params.extent.groups() - first_group, 0, +kGroups) : 0;
      uint4& values = stage.a.chunk(value_row(at), threadIdx.x % 4) = values_[at];
      uint32_t nibbles = words_[at] >> first_group % 8 * 4;
      uint32_t unused = groups == 8 ? 0 : ~0U << 4 * groups;
      for (uint32_t bad = bad_nibbles(nibbles) & ~unused; bad != 0; bad &= bad - 1) {
        const int group = (__ffs(bad) - 1) / 4;
        params.meta.accept(nibbles >> 4 * group & 0xF, corner.batch, row, first_group + group);
        unused |= 0xFU << 4 * group;
        memset(reinterpret_cast<char*>(&values) + group * kPairBytes, 0, kPairBytes);
      }
      stage.nibbles(value_row(at), threadIdx.x % 4) =
          (nibbles & ~unused) | (kUnusedNibble * 0x11111111U & unused);
    }
#pragma unroll
    for (int at = 0; at < 2 * kOwnValues; ++at) stage.b.chunk(b_row(at), threadIdx.x % 8) = b_[at];
  }

 private:
  static constexpr int kOwnValues = 4 * kSide / kThreads;
  static constexpr int kGroups = kPerVector / 2;  // of a vector of values
  static constexpr int kPairBytes = 16 / kGroups;

  __device__ static int value_row(int at) { return (threadIdx.x + at * kThreads) / 4; }
  __device__ static int b_row(int at) { return (threadIdx.x + at * kThreads) / 8; }

  // Zeros follow the first `count` elements. fp8 becomes fp16, which holds it exactly.
  __device__ __forceinline__ static uint4 read(const Matrix& matrix, bool has_vectors, int batch,
                                               int row, int column, int count) {
    if (has_vectors && count >= kPerVector) {
      return *reinterpret_cast<const uint4*>(matrix.at<Bits>(batch, row, column));
    }
    unsigned __int128 bits = 0;
#pragma unroll 1
    for (int at = column + lesser(count, +kPerVector) - 1; at >= column; --at) {
      bits <<= 128 / kPerVector;
      if (kType == DType::kFloat16 && matrix.dtype == DType::kFloat8E4M3) {
        bits |= float_to_float16(float8_e4m3_to_float(*matrix.at<uint8_t>(batch, row, at)));
      } else {
        bits |= *matrix.at<Bits>(batch, row, at);
      }
    }
    return bits_as<uint4>(bits);
  }

  uint4 values_[kOwnValues];
  uint32_t words_[kOwnValues];
  uint4 b_[2 * kOwnValues];
};

__device__ __forceinline__ int warp_row() { return threadIdx.x / (kThreads / 2) * 16 * kStacks; }
__device__ __forceinline__ int warp_b_row() { return threadIdx.x / gpu::kWarpSize % 4 * 8 * kRuns; }

template <DType kType, class Sum>
__device__ __forceinline__ void multiply(Stage& stage, Sum (&sums)[kStacks][kRuns][4]) {
  const int lane = threadIdx.x % gpu::kWarpSize;
  uint32_t b[kRuns][2][4];
#pragma unroll
  for (int at = 0; at < 2 * kRuns; ++at) {
    const int row = warp_b_row() + at / 2 * 8 + lane % 8;
    ptx::load_matrices(b[at / 2][at % 2],
                       ptx::shared_address(&stage.b.chunk(row, at % 2 * 4 + lane / 8)));
  }
#pragma unroll
  for (int stack = 0; stack < kStacks; ++stack) {
    const int row = warp_row() + 16 * stack;
    uint32_t a[2][4];
    uint32_t nibbles[2];
#pragma unroll
    for (int step = 0; step < 2; ++step) {
      ptx::load_matrices(
          a[step], ptx::shared_address(&stage.a.chunk(row + lane % 16, 2 * step + lane / 16)));
      if constexpr (kType == DType::kInt8) {
        nibbles[step] = stage.nibbles(row + lane / 4 + lane % 2 * 8, 2 * step + lane / 2 % 2);
      } else {
        nibbles[step] = __byte_perm(stage.nibbles(row + lane / 4, 2 * step + lane % 2),
                                    stage.nibbles(row + lane / 4 + 8, 2 * step + lane % 2), 0x5410);
      }
    }
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      Sum partial[4] = {};  // tensor cores truncate, so a long sum would drift toward zero
#pragma unroll
      for (int step = 0; step < 2; ++step) {
        ptx::sparse_mma<kType>(partial, a[step], b[run][step], nibbles[step]);
      }
#pragma unroll
      for (int at = 0; at < 4; ++at) sums[stack][run][at] += partial[at];
    }
  }
}

// Through shared memory, so that a warp reads and writes neighbours.
template <class Sum>
__device__ __forceinline__ void add_tile(const ProductParams& params, Corner corner,
                                         const Sum (&sums)[kStacks][kRuns][4]) {
  auto& tile = gpu::shared_storage<Sum[kSide][kSumPitch]>();
  const int lane = threadIdx.x % gpu::kWarpSize;
  __syncthreads();
#pragma unroll
  for (int at = 0; at < kStacks * kRuns * 4; ++at) {
    const int stack = at / (4 * kRuns);
    const int run = at / 4 % kRuns;
    tile[warp_row() + 16 * stack + lane / 4 + at / 2 % 2 * 8]
        [warp_b_row() + 8 * run + lane % 4 * 2 + at % 2] = sums[stack][run][at % 4];
  }
  __syncthreads();
  constexpr int kBatch = 16;  // whose loads go out together
  const int column = threadIdx.x % kSide;
  const int rows =
      corner.b_row + column < params.b_rows ? lesser(params.extent.rows - corner.row, +kSide) : 0;
  const auto offset = [&](int row) {
    return params.d.offset(corner.batch, corner.row + row, corner.b_row + column);
  };
#pragma unroll 1
  for (int first = threadIdx.x / kSide * kBatch; first < rows; first += kThreads / kSide * kBatch) {
    uint32_t held[kBatch];
#pragma unroll
    for (int at = 0; at < kBatch; ++at)
      held[at] = params.bits_of_d(offset(lesser(first + at, rows - 1)));
#pragma unroll
    for (int at = 0; at < kBatch; ++at) {
      if (first + at < rows)
        params.add_to_d(offset(first + at), held[at], tile[first + at][column]);
    }
  }
}

template <DType kType>
__global__ void __launch_bounds__(kThreads)
    multiply_portable(const __grid_constant__ ProductParams params, const TileGrid grid) {
  auto& stages = gpu::shared_storage<Stage[2]>();
  const auto [rest, tile_column] = grid.across.divide(blockIdx.x);
  const auto [batch, tile_row] = grid.down.divide(rest);
  const Corner corner{static_cast<int>(batch), static_cast<int>(tile_row) * kSide,
                      static_cast<int>(tile_column) * kSide};
  constexpr int kColumns = Fetch<kType>::kColumns;
  std::conditional_t<kType == DType::kInt8, uint32_t, float> sums[kStacks][kRuns][4] = {};
  Fetch<kType> fetch;
  // The first turn only loads.
#pragma unroll 1
  for (int column = 0, stage = 0; column - kColumns < params.extent.columns;
       column += kColumns, stage ^= 1) {
    fetch.start(params, corner, column);
    if (column > 0) multiply<kType>(stages[stage ^ 1], sums);
    fetch.finish(params, corner, column, stages[stage]);
    __syncthreads();
  }
  add_tile(params, corner, sums);
}

}  // namespace

void launch_tensor_core_product(const Context& context, const ProductParams& params) {
  const int across = ceil_div(params.b_rows, kSide);
  const int down = ceil_div(params.extent.rows, kSide);
  const DType dtype = params.values.dtype;
  gpu::launch(context,
              dtype == DType::kInt8       ? multiply_portable<DType::kInt8>
              : dtype == DType::kBFloat16 ? multiply_portable<DType::kBFloat16>
                                          : multiply_portable<DType::kFloat16>,
              {gpu::grid_size(int64_t{params.extent.batches} * down * across), kThreads,
               greater(2 * sizeof(Stage), sizeof(float[kSide][kSumPitch]))},
              params, TileGrid{Divisor(across), Divisor(down)});
}

}  // namespace skiptile::sparse24
