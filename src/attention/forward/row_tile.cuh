// A work's rows on their way in and out of a GPU kernel.
#pragma once

#include "attention/forward/forward.h"
#include "attention/forward/tile_io.cuh"
#include "cuda/ptx/mma.cuh"

namespace skiptile::attention {

template <int kThreads, int kUnroll = 1, class Tile, class Params>
__device__ __forceinline__ void load_queries(Tile& tile, const Params& params, const Work& work,
                                             int thread) {
  load_rows<kThreads, kUnroll>(
      tile, params.q, params.shape.head_dim, params.negate_q, thread, [&](int row) {
        const Row place = params.row_of(work, row);
        return RowPlace{params.q.offset(work.batch, place.token, place.head), place.token >= 0};
      });
}

// Leaves a warp's 16 rows as they are, for the merge.
template <int kCount>
__device__ __forceinline__ void store_partial_rows(const EngineParams& params, const Work& work,
                                                   const LogSum (&weights)[2],
                                                   const float (&sums)[kCount], int first_row) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = first_row + row_of_half(half);
    if (row >= params.row_count(work)) continue;
    if (first_column() == 0) *params.partial_weights(work.partial, row) = weights[half];
    float* to = params.partial_sums(work.partial, row) + first_column();
#pragma unroll
    for (int value = 0; value < kCount; value += 2) {
      if (half_of(value) == half && column_step(value) < params.shape.value_dim) {
        *reinterpret_cast<float2*>(to + column_step(value)) = {sums[value], sums[value + 1]};
      }
    }
  }
}

// Finishes a warp's 16 rows, and leaves them in the same rows of the query tile.
template <DType kType, int kCount, class Tile>
__device__ __forceinline__ void stage_rows(const EngineParams& params, const Work& work,
                                           const LogSum (&weights)[2], const float (&sums)[kCount],
                                           Tile& tile, int first_row) {
  float factors[2] = {weights[0].normaliser(), weights[1].normaliser()};
  if (params.lse != nullptr || params.sinks.data != nullptr) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Row row = params.row_of(work, first_row + row_of_half(half));
      factors[half] = params.end(work, row, weights[half], first_column() == 0);
    }
  }
  flag_unless_finite(sums, params.saw_nan);
  const auto pair = [&](int value) {
    const float factor = factors[half_of(value)];
    return gpu::pack_halves<kType>(sums[value] * factor, sums[value + 1] * factor);
  };
  __syncwarp();
#if __CUDA_ARCH__ >= 900
  const uint32_t at =
      ptx::shared_address(&tile) + tile.offset(first_row + lane_index() % 16, lane_index() / 16);
#pragma unroll
  for (int value = 0; value < kCount; value += 8) {
    ptx::store_matrices(tile.along(at, value / 8),
                        {pair(value), pair(value + 2), pair(value + 4), pair(value + 6)});
  }
#else
#pragma unroll
  for (int value = 0; value < kCount; value += 2) {
    uint4& chunk = tile.chunk(first_row + row_of_half(half_of(value)), value / 4);
    reinterpret_cast<uint32_t*>(&chunk)[lane_index() % 4] = pair(value);
  }
#endif
}

// Writes a warp's 16 staged rows out, four at a time.
template <class Params, class Tile>
__device__ __forceinline__ void copy_rows_out(const Params& params, const Work& work, Tile& tile,
                                              int first_row) {
  const Heads& out = params.out;
  const int chunks = params.shape.value_dim / 8;
  __syncwarp();
#pragma unroll 2
  for (int step = 0; step < 16; step += 4) {
    const int row = first_row + step + lane_index() / 8;
    const Row place = params.row_of(work, row);
    if (place.token < 0) continue;
    uint16_t* to =
        static_cast<uint16_t*>(out.data) + out.offset(work.batch, place.token, place.head);
    if (out.vector_rows) {
#pragma unroll
      for (int panel = 0; panel < Tile::kPanels; ++panel) {
        const int chunk = 8 * panel + lane_index() % 8;
        if (chunk < chunks) reinterpret_cast<uint4*>(to)[chunk] = tile.chunk(row, chunk);
      }
    } else {
#pragma unroll 1
      for (int channel = lane_index() % 8; channel < 8 * chunks; channel += 8) {
        to[channel * out.channel_stride] =
            reinterpret_cast<const uint16_t*>(&tile.chunk(row, channel / 8))[channel % 8];
      }
    }
  }
}

// With `stage_only`, the copy is left to the caller.
template <DType kType, int kCount, class Tile>
__device__ __forceinline__ void store_rows(const EngineParams& params, const Work& work,
                                           const LogSum (&weights)[2], const float (&sums)[kCount],
                                           Tile& tile, int first_row, bool stage_only = false) {
  if (work.partial >= 0) return store_partial_rows(params, work, weights, sums, first_row);
  stage_rows<kType>(params, work, weights, sums, tile, first_row);
  if (!stage_only) copy_rows_out(params, work, tile, first_row);
}

}  // namespace skiptile::attention
