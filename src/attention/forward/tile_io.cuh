// Loads rows into a swizzled tile, without TMA.
#pragma once

#include "attention/inputs.h"
#include "attention/softmax/softmax.cuh"
#include "cuda/ptx/async_copy.cuh"
#include "cuda/swizzled_tile.cuh"

namespace skiptile::attention {

// Starts to fill a tile, by `kThreads` threads. A row whose place_of(row) does not exist reads
// as zeros, and so do the columns past head_dim. With kSomeRows, it fills that many from `begin`
// on.
template <int kThreads, int kUnroll, int kSomeRows = 0, int kAllRows, int kColumns, class PlaceOf>
__device__ __forceinline__ void load_rows(gpu::SwizzledTile<kAllRows, kColumns>& tile,
                                          const Heads& tensor, int head_dim, bool negate,
                                          int thread, PlaceOf place_of, int begin = 0) {
  constexpr int kRows = kSomeRows != 0 ? kSomeRows : kAllRows;
  constexpr int kChunks = kColumns / 8;
  constexpr int kRowStep = kThreads / kChunks;
  const int chunk = static_cast<unsigned>(thread) % kChunks;
  const int first_row = static_cast<unsigned>(thread) / kChunks;
  if (kThreads % kChunks != 0 && first_row >= kRowStep) return;
  const bool has_column = 8 * chunk < head_dim;
  const auto* data = static_cast<const uint16_t*>(tensor.data);
  if (tensor.vector_rows && !negate) {
#pragma unroll kUnroll
    for (int step = 0; step < kRows; step += kRowStep) {
      if (kRows % kRowStep != 0 && first_row + step >= kRows) break;
      const int row = begin + first_row + step;
      const RowPlace place = place_of(row);
      ptx::copy_async(ptx::shared_address(&tile.chunk(row, chunk)), data + 8 * chunk + place.offset,
                      has_column && place.exists);
    }
    return;
  }
#pragma unroll 1
  for (int row = begin + first_row; row < begin + kRows; row += kRowStep) {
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

}  // namespace skiptile::attention
