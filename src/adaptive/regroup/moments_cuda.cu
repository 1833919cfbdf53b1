// The mean and the covariance of a sample of each side's rows.
#include "adaptive/steps.cuh"

namespace skiptile::adaptive {
namespace {

constexpr int kThreads = 512;
constexpr int kPanel = 64;  // a block finds this many lines and columns of a covariance
constexpr int kChunks = 2 * kPanel / 8;
constexpr int kRowsAtOnce = kThreads / kChunks;
constexpr int kTileRows = 8 * kRowsAtOnce;

struct Storage {
  gpu::SwizzledTile<kTileRows, 2 * kPanel> centred;  // in bf16, for its range
  int tokens[kMomentSamples];
  float sums[kThreads / kWarpSize][2 * kPanel];
};

// Each warp adds the products of 16 lines with 16 columns.
__device__ __forceinline__ void add_products(Storage& shared, float (&products)[8]) {
  const int warp = threadIdx.x / kWarpSize;
  const int lane = lane_index();
  const auto address = [&](int row, int chunk) {
    return ptx::shared_address(&shared.centred.chunk(row, chunk));
  };
#pragma unroll 4
  for (int row = 0; row < kTileRows; row += 16) {
    uint32_t lines[4];
    uint32_t columns[4];
    ptx::load_matrices_transposed(
        lines, address(row + lane / 16 * 8 + lane % 8, warp % 4 * 2 + lane / 8 % 2));
    ptx::load_matrices_transposed(columns, address(row + lane % 16, 8 + warp / 4 * 2 + lane / 16));
    ptx::mma<DType::kBFloat16>(products, lines, columns);
    ptx::mma<DType::kBFloat16>(products + 4, lines, columns + 2);
  }
}

template <DType kType>
__global__ void __launch_bounds__(kThreads, 1)
    take_moments(const __grid_constant__ GpuEntry entry) {
  auto& shared = gpu::shared_storage<Storage>();
  const Side side(entry, blockIdx.x);
  const int channels = side.channels();
  const int first_line = blockIdx.y * kPanel;
  const int first_column = blockIdx.z * kPanel;
  const int samples = lesser(kMomentSamples, side.count());
  if (samples == 0 || first_line > first_column || first_column >= channels) return;
  if (side.is_values() && first_line != first_column) return;
  for (int sample = threadIdx.x; sample < kMomentSamples; sample += kThreads) {
    shared.tokens[sample] =
        sample < samples ? side.token(member_of(stratum_of(side.count(), samples, sample), 0)) : -1;
  }
  __syncthreads();

  const int chunk = threadIdx.x % kChunks;
  const int channel = (chunk < 8 ? first_line : first_column) + chunk % 8 * 8;
  // Calls body(row of the tile, values), which are NaN where there are none.
  const auto for_tile = [&](int first, auto body) {
    uint4 rows[kTileRows / kRowsAtOnce];
    side.with_reader([&](auto read) {
#pragma unroll
      for (int step = 0; step < kTileRows / kRowsAtOnce; ++step) {
        const int token = shared.tokens[first + step * kRowsAtOnce + threadIdx.x / kChunks];
        rows[step] = {~0U, ~0U, ~0U, ~0U};
        if (token >= 0 && channel < channels) rows[step] = read(token, channel / 8);
      }
    });
#pragma unroll
    for (int step = 0; step < kTileRows / kRowsAtOnce; ++step) {
      float values[8];
      gpu::unpack_vector<kType>(rows[step], values);
      body(step * kRowsAtOnce + threadIdx.x / kChunks, values);
    }
  };
  const auto sum_rows = [&](float(&values)[8]) {
#pragma unroll
    for (int at = 0; at < 8; ++at) {
      const float sum = sum_lanes<kChunks>(values[at]);
      if (lane_index() < kChunks) shared.sums[threadIdx.x / kWarpSize][8 * chunk + at] = sum;
      values[at] = 0;
    }
    __syncthreads();
    for (const auto& sums : shared.sums) {
#pragma unroll
      for (int at = 0; at < 8; ++at) values[at] += sums[8 * chunk + at];
    }
    __syncthreads();
  };

  float mean[8] = {};
  float finite[8] = {};
  for (int first = 0; first < samples; first += kTileRows) {
    for_tile(first, [&](int /*row*/, const float* values) {
#pragma unroll
      for (int at = 0; at < 8; ++at) {
        mean[at] += finite_or_zero(values[at]) / kMomentSamples;
        finite[at] += isfinite(values[at]) ? 1.0F / kMomentSamples : 0;
      }
    });
  }
  sum_rows(mean);
  sum_rows(finite);
#pragma unroll
  for (int at = 0; at < 8; ++at) {
    mean[at] = finite_or_zero(__fdividef(mean[at], finite[at]));
    if (first_line == first_column && threadIdx.x < 8)
      entry.mean(blockIdx.x)[channel + at] = mean[at];
  }
  if (side.is_values()) return;

  float products[8] = {};
  for (int first = 0; first < samples; first += kTileRows) {
    for_tile(first, [&](int row, float* values) {
#pragma unroll
      for (int at = 0; at < 8; ++at) values[at] = finite_or_zero(values[at] - mean[at]);
      shared.centred.chunk(row, chunk) = gpu::pack_vector<DType::kBFloat16>(values);
    });
    __syncthreads();
    add_products(shared, products);
    __syncthreads();
  }
  const int warp = threadIdx.x / kWarpSize;
  float* covariance = entry.covariance(blockIdx.x);
#pragma unroll
  for (int value = 0; value < 8; ++value) {
    const int line = first_line + warp % 4 * 16 + attention::row_of_half(attention::half_of(value));
    const int column =
        first_column + warp / 4 * 16 + attention::first_column() + attention::column_step(value);
    if (line > column || column >= channels) continue;
    covariance[line * channels + column] = covariance[column * channels + line] =
        products[value] / static_cast<float>(samples);
  }
}

}  // namespace

void find_moments(const Context& context, const GpuEntry& entry) {
  const Shape& shape = entry.shape;
  const unsigned panels = ceil_div(greater(shape.head_dim, shape.value_dim), kPanel);
  const dim3 grid(gpu::grid_size(entry.sorted_sides() + shape.kv_heads), panels, panels);
  with_half_type(entry.dtype, [&](auto type) {
    gpu::launch(context, take_moments<type.value>, {grid, kThreads, sizeof(Storage)}, entry);
  });
}

}  // namespace skiptile::adaptive
