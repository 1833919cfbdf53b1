// Loads e4m3 rows into a 16-bit tile, without TMA. Each thread widens the chunks that it has
// loaded, where they lie, so no barrier stands between the two steps.
#pragma once

#include "attention/forward/tile_io.cuh"
#include "cuda/bytes.cuh"

namespace skiptile::attention {

// As load_rows().
template <int kThreads, int kRows, int kColumns, class PlaceOf>
__device__ __forceinline__ void load_float8_rows(gpu::SwizzledTile<kRows, kColumns>& tile,
                                                 const Heads& tensor, int head_dim,
                                                 PlaceOf place_of) {
  constexpr int kChunks = kColumns / 8;
  const int chunk = threadIdx.x % kChunks;
#pragma unroll 2
  for (int row = threadIdx.x / kChunks; row < kRows; row += kThreads / kChunks) {
    const RowPlace place = place_of(row);
    const bool exists = place.exists && 8 * chunk < head_dim;
    const uint8_t* from =
        static_cast<const uint8_t*>(tensor.data) + place.offset + 8 * chunk * tensor.channel_stride;
    auto* to = reinterpret_cast<uint8_t*>(&tile.chunk(row, chunk));
    if (tensor.vector_rows) {
      ptx::copy_half_async(ptx::shared_address(to), from, exists);
      continue;
    }
#pragma unroll 1
    for (int at = 0; at < 8; ++at) to[at] = exists ? from[at * tensor.channel_stride] : 0;
  }
}

template <DType kType, int kThreads, int kRows, int kColumns>
__device__ __forceinline__ void widen_rows(gpu::SwizzledTile<kRows, kColumns>& tile, float scale) {
  constexpr int kChunks = kColumns / 8;
  ptx::commit_copies();
  ptx::wait_for_copies<0>();
#pragma unroll 2
  for (int row = threadIdx.x / kChunks; row < kRows; row += kThreads / kChunks) {
    uint4& chunk = tile.chunk(row, threadIdx.x % kChunks);
    chunk = gpu::widen_float8<kType>({chunk.x, chunk.y}, scale);
  }
}

}  // namespace skiptile::attention
