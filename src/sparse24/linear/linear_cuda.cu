// linear on any sm_80+ GPU: a ring of chunks fed by cp.async, and mma.sp. Each of a block's four
// warps takes 16 rows of every band in the tile.
#include "cuda/launch.cuh"
#include "cuda/ptx/mma.cuh"
#include "skiptile/error.h"
#include "sparse24/linear/fragment.cuh"

namespace skiptile::sparse24 {
namespace {

constexpr int kThreads = 128;
constexpr int kChunkBytes = GpuLayout{2}.bytes();

template <int kBands, int kTokens>
struct Stage {
  gpu::SwizzledTile<kTokens, 64> x;
  unsigned char chunks[kBands][kChunkBytes];

  __device__ void load(const LinearParams& params, int first_band, int first_token, int chunk) {
    for (int band = 0; band < kBands; ++band) {
      const std::byte* from =
          params.weight.chunk(lesser(first_band + band, params.weight.bands - 1), chunk);
      for (int byte = 16 * threadIdx.x; byte < kChunkBytes; byte += 16 * kThreads) {
        ptx::copy_async(ptx::shared_address(chunks[band] + byte), from + byte);
      }
    }
    const int column = 64 * chunk + threadIdx.x % 8 * 8;
    for (int row = threadIdx.x / 8; row < kTokens; row += kThreads / 8) {
      const bool inside = first_token + row < params.tokens && column < params.weight.columns;
      ptx::copy_async(ptx::shared_address(&x.chunk(row, threadIdx.x % 8)),
                      inside ? params.x.at<uint16_t>(0, first_token + row, column) : params.x.data,
                      inside);
    }
  }

  template <DType kType>
  __device__ void multiply(float (&sums)[kBands][kTokens / 2]) {
    const int lane = threadIdx.x % gpu::kWarpSize;
    const NibbleReader<kType> reader;
    const int own_values =
        GpuLayout::value_byte(threadIdx.x / gpu::kWarpSize * 16 + lane % 16, lane / 16 * 16);
#pragma unroll
    for (int step = 0; step < GpuLayout::kSteps; ++step) {
      uint32_t values[kBands][4];
      uint32_t nibbles[kBands];
#pragma unroll
      for (int band = 0; band < kBands; ++band) {
        const uint32_t chunk = ptx::shared_address(chunks[band]);
        ptx::load_matrices(values[band], chunk + own_values + step * GpuLayout::kStepValueBytes);
        nibbles[band] = reader.read(chunk, step);
      }
#pragma unroll
      for (int token = 0; token < kTokens; token += 8) {
        uint32_t columns[4];
        ptx::load_matrices(columns,
                           ptx::shared_address(&x.chunk(token + lane % 8, 4 * step + lane / 8)));
#pragma unroll
        for (int band = 0; band < kBands; ++band) {
          ptx::sparse_mma<kType>(sums[band] + token / 2, values[band], columns, nibbles[band]);
        }
      }
    }
  }
};

// Floats after each token's sums, which spread a warp's writes over all the banks.
constexpr int kSumPadding = 4;

// Writes four warps' sums to results[token][row].
template <int kCount, int kPitch>
__device__ __forceinline__ void spill_sums(const float (&sums)[kCount], float (*results)[kPitch]) {
  const int lane = threadIdx.x % gpu::kWarpSize;
  const int row = threadIdx.x / gpu::kWarpSize % 4 * 16 + lane / 4;
#pragma unroll
  for (int at = 0; at < kCount; ++at) {
    results[at / 4 * 8 + lane % 4 * 2 + at % 2][row + at / 2 % 2 * 8] = sums[at];
  }
}

template <DType kType, int kBands, int kTokens, int kStages>
__global__ void __launch_bounds__(kThreads)
    multiply_tiles(const __grid_constant__ LinearParams params, const int token_tiles) {
  auto& ring = gpu::shared_storage<Stage<kBands, kTokens>[kStages]>();
  const int first_band = blockIdx.x / token_tiles * kBands;
  const int first_token = blockIdx.x % token_tiles * kTokens;
  float sums[kBands][kTokens / 2] = {};
  for (int chunk = 1 - kStages; chunk < params.weight.chunks; ++chunk) {
    ptx::wait_for_copies<kStages - 2>();
    __syncthreads();
    const int ahead = chunk + kStages - 1;
    if (ahead < params.weight.chunks) {
      ring[ahead % kStages].load(params, first_band, first_token, ahead);
    }
    ptx::commit_copies();
    if (chunk >= 0) ring[chunk % kStages].template multiply<kType>(sums);
  }

  // Through shared memory, so that a warp writes neighbouring rows.
  auto& results = gpu::shared_storage<float[kTokens][GpuLayout::kRows + kSumPadding]>();
#pragma unroll
  for (int band = 0; band < kBands; ++band) {
    __syncthreads();
    spill_sums(sums[band], results);
    __syncthreads();
    const int own_row = threadIdx.x % GpuLayout::kRows;
    const int row = (first_band + band) * GpuLayout::kRows + own_row;
    const RowTerms terms = params.row_terms(row);
    for (int token = threadIdx.x / GpuLayout::kRows; token < kTokens; token += 2) {
      params.store(first_token + token, row, terms.apply(results[token][own_row], 1));
    }
  }
}

template <int kBands, int kTokens, int kStages>
void launch_tiles(const Context& context, const LinearParams& params) {
  const int token_tiles = ceil_div(params.tokens, kTokens);
  const int64_t tiles = int64_t{ceil_div(params.weight.bands, kBands)} * token_tiles;
  with_half_type(params.weight.dtype, [&](auto type) {
    gpu::launch(context, multiply_tiles<type.value, kBands, kTokens, kStages>,
                {gpu::grid_size(tiles), kThreads, kStages * sizeof(Stage<kBands, kTokens>)}, params,
                token_tiles);
  });
}

template <class Bits>
__global__ void stage_rows(const __grid_constant__ LinearParams params, const int pitch) {
  const int64_t token = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  if (token >= params.tokens) return;
  Bits* row = static_cast<Bits*>(params.staging) + token * pitch;
  for (int column = threadIdx.x; column < pitch; column += blockDim.x) {
    row[column] = column < params.weight.columns ? *params.x.at<Bits>(0, token, column) : 0;
  }
}

// Copies x into aligned rows that end in zeros, and returns those.
Matrix staged(const Context& context, const LinearParams& params) {
  const int bytes = size_of(params.weight.dtype);
  const auto pitch = static_cast<int>(padded_row_bytes(params.weight.columns, bytes) / bytes);
  const dim3 block = gpu::row_block(pitch, 512);
  gpu::launch(context, bytes == 1 ? stage_rows<uint8_t> : stage_rows<uint16_t>,
              {gpu::grid_size(ceil_div(params.tokens, block.y)), block}, params, pitch);
  Matrix rows = params.x;
  rows.data = params.staging;
  rows.row_stride = pitch;
  rows.column_stride = 1;
  return rows;
}

}  // namespace

void run_cuda(const Context& context, const LinearParams& given) {
  const bool hopper = gpu::use_hopper(context.device);
  if (given.weight.dtype == DType::kFloat8E4M3 && !hopper) {
    throw Error(Error::Kind::kValue,
                "sparse24.linear: fp8 needs a Hopper GPU; on this one, use bf16 or fp16");
  }
  LinearParams params = given;
  if (params.staging != nullptr) params.x = staged(context, given);
  if (hopper) return launch_hopper_linear(context, params);
  // Each ring fits the 99 KB of the smallest GPUs.
  if (params.tokens <= 16) return launch_tiles<1, 16, 10>(context, params);
  const int64_t large_tiles = int64_t{params.weight.bands / 4} * ceil_div(params.tokens, 64);
  if (large_tiles < gpu::device_info(context.device).multiprocessors) {
    return launch_tiles<1, 64, 6>(context, params);
  }
  launch_tiles<4, 64, 3>(context, params);
}

}  // namespace skiptile::sparse24
