// Moves rows of one head between global memory and a swizzled tile, without TMA.
#pragma once

#include "attention/forward/forward.h"
#include "attention/softmax/softmax.cuh"
#include "cuda/ptx/async_copy.cuh"
#include "cuda/swizzled_tile.cuh"

namespace skiptile::attention {

// Starts to fill a tile, by `kThreads` threads. A row whose place_of(row) does not exist reads
// as zeros, and so do the columns past head_dim.
template <int kThreads, int kUnroll, int kRows, int kColumns, class PlaceOf>
__device__ __forceinline__ void load_rows(gpu::SwizzledTile<kRows, kColumns>& tile,
                                          const Heads& tensor, int head_dim, bool negate,
                                          int thread, PlaceOf place_of) {
  constexpr int kChunks = kColumns / 8;
  constexpr int kRowStep = kThreads / kChunks;
  const int chunk = static_cast<unsigned>(thread) % kChunks;
  const int first_row = static_cast<unsigned>(thread) / kChunks;
  const bool has_column = 8 * chunk < head_dim;
  const auto* data = static_cast<const uint16_t*>(tensor.data);
  if (tensor.vector_rows && !negate) {
#pragma unroll kUnroll
    for (int step = 0; step < kRows; step += kRowStep) {
      const int row = first_row + step;
      if (kRows % kRowStep != 0 && row >= kRows) break;
      const RowPlace place = place_of(row);
      ptx::copy_async(ptx::shared_address(&tile.chunk(row, chunk)), data + 8 * chunk + place.offset,
                      has_column && place.exists);
    }
    return;
  }
#pragma unroll 1
  for (int row = first_row; row < kRows; row += kRowStep) {
    const RowPlace place = place_of(row);
    const uint16_t* from = data + place.offset + 8 * chunk * tensor.channel_stride;
    auto* to = reinterpret_cast<uint16_t*>(&tile.chunk(row, chunk));
#pragma unroll 2
    for (int at = 0; at < 8; ++at, from += tensor.channel_stride) {
      to[at] = has_column && place.exists ? *from ^ (negate ? 0x8000 : 0) : 0;
    }
  }
}

struct HeadRows {
  const Heads& tensor;
  int batch;
  int head;
  int head_dim;
  bool negate = false;
};

// load_rows() from one head. token_of(row) is -1 for a row of zeros.
template <int kThreads, int kUnroll, class Tile, class TokenOf>
__device__ __forceinline__ void load_tile(Tile& tile, const HeadRows& rows, int thread,
                                          TokenOf token_of) {
  const int64_t head = rows.tensor.offset(rows.batch, 0, rows.head);
  load_rows<kThreads, kUnroll>(tile, rows.tensor, rows.head_dim, rows.negate, thread, [&](int row) {
    const int token = token_of(row);
    return RowPlace{head + token * rows.tensor.token_stride, token >= 0};
  });
}

// Finishes a warp's 16 rows and writes them out, through the same rows of the query tile.
template <DType kType, int kRows, int kColumns>
__device__ __forceinline__ void store_rows(const EngineParams& params, const Work& work,
                                           OnlineSoftmax& softmax, float (&sums)[kColumns / 2],
                                           gpu::SwizzledTile<kRows, kColumns>& tile,
                                           int first_row) {
  LogSum rows[2];
  softmax.finish(sums, params.log2_scale, rows);
  flag_unless_finite(sums, params.saw_nan);
  __syncwarp();
#pragma unroll
  for (int value = 0; value < kColumns / 2; value += 2) {
    uint4& chunk = tile.chunk(first_row + row_of_half(half_of(value)), value / 4);
    reinterpret_cast<uint32_t*>(&chunk)[lane_index() % 4] =
        gpu::pack_halves<kType>(sums[value], sums[value + 1]);
  }
  if (params.lse != nullptr && first_column() == 0) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      params.store_lse(work, params.token_of(work, first_row + row_of_half(half)),
                       rows[half].log2());
    }
  }
  __syncwarp();

  constexpr int kChunks = kColumns / 8;
  const Heads& out = params.out;
  const int chunk = lane_index() % kChunks;
  const int own_token = params.token_of(work, first_row + lane_index() % 16);
  uint16_t* column = static_cast<uint16_t*>(out.data) + out.offset(work.batch, 0, work.head) +
                     8 * chunk * out.channel_stride;
#pragma unroll 4
  for (int step = 0; step < 16; step += gpu::kWarpSize / kChunks) {
    const int row = step + lane_index() / kChunks;
    const int token = __shfl_sync(gpu::kAllLanes, own_token, row);
    if (token < 0 || 8 * chunk >= params.shape.head_dim) continue;
    const uint4& from = tile.chunk(first_row + row, chunk);
    uint16_t* to = column + token * out.token_stride;
    if (out.vector_rows) {
      *reinterpret_cast<uint4*>(to) = from;
    } else {
#pragma unroll 1
      for (int at = 0; at < 8; ++at)
        to[at * out.channel_stride] = reinterpret_cast<const uint16_t*>(&from)[at];
    }
  }
}

}  // namespace skiptile::attention
