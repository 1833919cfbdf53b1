#pragma once

#include "core/portable.h"

namespace skiptile::gpu {

// A tile of 16-bit elements in shared memory, in the layout of TMA's and wgmma's 128-byte swizzle.
// It is cut into panels of 64 columns, and a row's 16-byte chunks are permuted by the row's number,
// so that the same chunk of eight rows touches every bank once.
template <int kRows, int kColumns>
struct alignas(1024) SwizzledTile {
  static constexpr int kPanelColumns = 64;
  static constexpr int kPanels = kColumns / kPanelColumns;
  static constexpr int kRowBytes = 128;
  static constexpr int kPanelBytes = kRows * kRowBytes;
  static constexpr int kChunks = kColumns / 8;  // in a row
  static_assert(kRows % 8 == 0 && kColumns % kPanelColumns == 0, "a tile holds whole patterns");

  unsigned char bytes[kRows * kColumns * 2];

  SKIPTILE_HD static constexpr uint32_t offset(uint32_t row, uint32_t chunk) {
    return chunk / 8 * kPanelBytes + row * kRowBytes + (chunk ^ row) % 8 * 16;
  }

  // From the offset of a row's chunk 0 or 1, that of the chunk 16 * `step` columns on.
  SKIPTILE_HD static constexpr uint32_t along(uint32_t offset, uint32_t step) {
    return (offset ^ step % 4 * 32) + step / 4 * kPanelBytes;
  }

  SKIPTILE_HD uint4& chunk(int row, int chunk) {
    return *reinterpret_cast<uint4*>(bytes + offset(row, chunk));
  }
};

// The block's dynamic shared memory, which starts on a multiple of 1024 if there is no static one.
template <class Storage>
__device__ __forceinline__ Storage& shared_storage() {
  extern __shared__ __align__(1024) unsigned char dynamic_shared[];
  return *reinterpret_cast<Storage*>(dynamic_shared);
}

}  // namespace skiptile::gpu
