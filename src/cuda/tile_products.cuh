// A warpgroup's product of 64 rows with the rows of a swizzled tile, such as queries with keys.
#pragma once

#include "cuda/launch.cuh"
#include "cuda/ptx/async_copy.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/swizzled_tile.cuh"

namespace skiptile::gpu {

// A warp's 16 rows, as the A operands of its products.
template <class Tile, int kWords>
__device__ __forceinline__ void read_operands(const Tile& tile, int first_row,
                                              uint32_t (&operands)[kWords]) {
  const int lane = threadIdx.x % kWarpSize;
  const uint32_t at = ptx::shared_address(&tile) + tile.offset(first_row + lane % 16, lane / 16);
#pragma unroll
  for (int step = 0; step < kWords / 4; ++step)
    ptx::load_matrices(operands + 4 * step, tile.along(at, step));
}

// Issues the product for rows that are in registers.
template <DType kType, int kColumns, int kCount>
__device__ __forceinline__ void multiply_rows(float (&logits)[kCount], const uint32_t* operands,
                                              ptx::MatrixDescriptor keys) {
  using Tile = SwizzledTile<2 * kCount, kColumns>;
  ptx::wgmma<kType, false, false>(logits, operands, keys.at(0));
#pragma unroll
  for (int step = 1; step < kColumns / 16; ++step)
    ptx::wgmma<kType, true, false>(logits, operands + 4 * step, keys.at(Tile::along(0, step)));
}

// The same for 64 rows of a tile in shared memory.
template <DType kType, class RowTile, class ColumnTile, int kCount>
__device__ __forceinline__ void multiply_tiles(float (&logits)[kCount], ptx::MatrixDescriptor rows,
                                               ptx::MatrixDescriptor columns) {
  ptx::wgmma<kType, false>(logits, rows.at(0), columns.at(0));
#pragma unroll
  for (int step = 1; step < RowTile::kChunks / 2; ++step) {
    ptx::wgmma<kType, true>(logits, rows.at(RowTile::along(0, step)),
                            columns.at(ColumnTile::along(0, step)));
  }
}

}  // namespace skiptile::gpu
