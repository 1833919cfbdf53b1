// A work's rows on their way in and out of a GPU kernel.
#pragma once

#include "attention/forward/forward.h"
#include "attention/forward/tile_io.cuh"

namespace skiptile::attention {

template <int kThreads, class Tile>
__device__ __forceinline__ void load_queries(Tile& tile, const EngineParams& params,
                                             const Work& work, int thread) {
  load_rows<kThreads, 1>(
      tile, params.q, params.shape.head_dim, params.negate_q, thread, [&](int row) {
        const Row place = params.row_of(work, row);
        return RowPlace{params.q.offset(work.batch, place.token, place.head), place.token >= 0};
      });
}

// Leaves a warp's 16 rows as they are, for the merge.
template <DType kType, int kCount>
__device__ __forceinline__ void store_partial_rows(const EngineParams& params, const Work& work,
                                                   const OnlineSoftmax<kType>& softmax,
                                                   const float (&sums)[kCount], int first_row) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const LogSum weights = softmax.row_sum(half);
    const int row = first_row + row_of_half(half);
    if (row >= params.row_count(work)) continue;
    if (first_column() == 0) *params.partial_weights(work.partial, row) = weights;
    float* to = params.partial_sums(work.partial, row) + first_column();
#pragma unroll
    for (int value = 0; value < kCount; value += 2) {
      if (half_of(value) == half && column_step(value) < params.shape.value_dim) {
        *reinterpret_cast<float2*>(to + column_step(value)) = {sums[value], sums[value + 1]};
      }
    }
  }
}

// Finishes a warp's 16 rows and writes them out, through the same rows of the query tile.
template <DType kType, int kCount, class Tile>
__device__ __forceinline__ void store_rows(const EngineParams& params, const Work& work,
                                           const OnlineSoftmax<kType>& softmax,
                                           float (&sums)[kCount], Tile& tile, int first_row) {
  if (work.partial >= 0) return store_partial_rows(params, work, softmax, sums, first_row);
  const Heads& out = params.out;
  float factors[2];
  int64_t offsets[2];
  bool exists[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const Row row = params.row_of(work, first_row + row_of_half(half));
    factors[half] = params.end(work, row, softmax.row_sum(half), first_column() == 0);
    offsets[half] = out.offset(work.batch, row.token, row.head);
    exists[half] = row.token >= 0;
  }
  flag_unless_finite(sums, params.saw_nan);
  __syncwarp();
#pragma unroll
  for (int value = 0; value < kCount; value += 2) {
    const float factor = factors[half_of(value)];
    uint4& chunk = tile.chunk(first_row + row_of_half(half_of(value)), value / 4);
    reinterpret_cast<uint32_t*>(&chunk)[lane_index() % 4] =
        gpu::pack_halves<kType>(sums[value] * factor, sums[value + 1] * factor);
  }
  __syncwarp();

  // The four lanes that hold a row write 64 bytes of it at a time.
  const int chunks = params.shape.value_dim / 8;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (!exists[half]) continue;
    const int row = first_row + row_of_half(half);
    uint16_t* to = static_cast<uint16_t*>(out.data) + offsets[half];
    if (out.vector_rows) {
#pragma unroll
      for (int first = 0; first < kCount / 4; first += 4) {
        const int chunk = first + lane_index() % 4;
        if (chunk < chunks) reinterpret_cast<uint4*>(to)[chunk] = tile.chunk(row, chunk);
      }
    } else {
#pragma unroll 1
      for (int channel = lane_index() % 4; channel < 8 * chunks; channel += 4) {
        to[channel * out.channel_stride] =
            reinterpret_cast<const uint16_t*>(&tile.chunk(row, channel / 8))[channel % 8];
      }
    }
  }
}

}  // namespace skiptile::attention
