// fp32 on CUDA cores, whose products are exact. A warp owns 8 rows of A, and each kept element
// scales the row of b's transposed panel that its column names.
#include "cuda/launch.cuh"
#include "cuda/packet.cuh"
#include "sparse24/product/product.h"

namespace skiptile::sparse24 {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * gpu::kWarpSize;
constexpr int kWarpRows = 8;
constexpr int kTileRows = kWarps * kWarpRows;
constexpr int kTileWidth = 4 * gpu::kWarpSize;
constexpr int kPanelColumns = 32;
constexpr int kPanelGroups = kPanelColumns / 4;
constexpr int kZeroRow = kPanelColumns;  // where absent and bad groups point

struct alignas(16) KeptPair {
  float low;
  float high;
  int low_row;
  int high_row;
};

__device__ KeptPair read_group(const ProductParams& params, int batch, int row, int group) {
  const KeptPair nothing{0, 0, kZeroRow, kZeroRow};
  if (row >= params.extent.rows || group >= params.extent.groups()) return nothing;
  const uint32_t nibble = params.meta.nibble(batch, row, group);
  const Matrix& values = params.values;
  const int first = group % kPanelGroups * 4;
  const KeptPair pair{params.read<float>(values, values.offset(batch, row, 2 * group)),
                      params.read<float>(values, values.offset(batch, row, 2 * group + 1)),
                      first + static_cast<int>(nibble & 3), first + static_cast<int>(nibble >> 2)};
  return params.meta.accept(nibble, batch, row, group) ? pair : nothing;
}

__global__ void __launch_bounds__(kThreads, 2)
    multiply_tiles(const __grid_constant__ ProductParams params, const Divisor across,
                   const Divisor down) {
  using Four = gpu::Packet<float, 4>;
  __shared__ Four panel[kPanelColumns + 1][gpu::kWarpSize + 1];
  __shared__ KeptPair kept[kTileRows][kPanelGroups];
  const auto [rest, tile_column] = across.divide(blockIdx.x);
  const auto [batch, tile_row] = down.divide(rest);
  const int lane = threadIdx.x % gpu::kWarpSize;
  const int warp = threadIdx.x / gpu::kWarpSize;
  const int first_row = tile_row * kTileRows;
  const int first_b_row = tile_column * kTileWidth;
  if (warp == 0) panel[kZeroRow][lane] = {};

  Four sums[kWarpRows] = {};
  for (int column = 0; column < params.extent.columns; column += kPanelColumns) {
    for (int slot = warp; slot < gpu::kWarpSize; slot += kWarps) {
      Four four;
#pragma unroll
      for (int at = 0; at < 4; ++at) {
        const int b_row = first_b_row + 4 * slot + at;
        const bool inside = b_row < params.b_rows && column + lane < params.extent.columns;
        four[at] =
            inside ? params.read<float>(params.b, params.b.offset(batch, b_row, column + lane)) : 0;
      }
      panel[lane][slot] = four;
    }
    for (int at = threadIdx.x; at < kTileRows * kPanelGroups; at += kThreads) {
      const int row = at / kPanelGroups;
      const int group = at % kPanelGroups;
      kept[row][group] = read_group(params, batch, first_row + row, column / 4 + group);
    }
    __syncthreads();
#pragma unroll
    for (int row = 0; row < kWarpRows; ++row) {
      Four partial{};  // summing a panel apart keeps the rounding error down
#pragma unroll 2
      for (int group = 0; group < kPanelGroups; ++group) {
        const KeptPair pair = kept[warp * kWarpRows + row][group];
        const Four low = panel[pair.low_row][lane];
        const Four high = panel[pair.high_row][lane];
#pragma unroll
        for (int at = 0; at < 4; ++at) {
          partial[at] += pair.low * low[at];
          partial[at] += pair.high * high[at];
        }
      }
#pragma unroll
      for (int at = 0; at < 4; ++at) sums[row][at] += partial[at];
    }
    __syncthreads();
  }

#pragma unroll
  for (int row = 0; row < kWarpRows; ++row) {
#pragma unroll
    for (int at = 0; at < 4; ++at) {
      const int d_row = first_row + warp * kWarpRows + row;
      const int d_column = first_b_row + 4 * lane + at;
      if (d_row < params.extent.rows && d_column < params.b_rows) {
        params.add_to_d(params.d.offset(batch, d_row, d_column), sums[row][at]);
      }
    }
  }
}

}  // namespace

void run_cuda(const Context& context, const ProductParams& params) {
  if (params.values.dtype != DType::kFloat32) return launch_tensor_core_product(context, params);
  const int across = ceil_div(params.b_rows, kTileWidth);
  const int down = ceil_div(params.extent.rows, kTileRows);
  gpu::launch(context, multiply_tiles,
              {gpu::grid_size(int64_t{params.extent.batches} * down * across), kThreads}, params,
              Divisor(across), Divisor(down));
}

}  // namespace skiptile::sparse24
