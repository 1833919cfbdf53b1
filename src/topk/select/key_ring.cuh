#pragma once

#include "cuda/launch.cuh"
#include "cuda/ptx/tma.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/swizzled_tile.cuh"

namespace skiptile::topk {

// Tiles of one split's keys. The last kLag stages are the block's own at first. The first warp
// refills the stage that it used kLag tiles ago.
template <int kKeys, int kColumns, int kWarps, int kStages, int kLag>
class KeyRing {
 public:
  using Tile = gpu::SwizzledTile<kKeys, kColumns>;

  struct Barriers {
    ptx::Barrier full[kStages];
    ptx::Barrier empty[kStages];
  };

  // The block must synchronise before it uses the ring.
  __device__ KeyRing(Tile* stages, Barriers& barriers, const CUtensorMap& map, int first_row,
                     int kv_head, int keys)
      : stages_(stages),
        barriers_(barriers),
        map_(map),
        first_row_(first_row),
        kv_head_(kv_head),
        tiles_(ceil_div(keys, kKeys)) {
    if (threadIdx.x != 0) return;
    for (int stage = 0; stage < kStages; ++stage) {
      barriers.full[stage].init(1);
      barriers.empty[stage].init(kWarps);
    }
    ptx::fence_for_async_reads();
    for (int tile = 0; tile < lesser(kStages - kLag, tiles_); ++tile) load(tile, tile);
  }

  // multiply(descriptor) issues the products with a tile, and use(tile) takes their results.
  template <class Multiply, class Use>
  __device__ __forceinline__ void walk(Multiply multiply, Use use) {
    ptx::RingPosition<kStages> reading;
#pragma unroll 1
    for (int tile = 0; tile < tiles_; ++tile, reading.advance()) {
      barriers_.full[reading.stage].wait(reading.parity);
      ptx::wgmma_fence();
      multiply(ptx::MatrixDescriptor(ptx::shared_address(stages_ + reading.stage)));
      ptx::wgmma_commit();
      ptx::wgmma_wait<0>();
      barriers_.empty[reading.stage].arrive_as_warp();
      if (threadIdx.x < gpu::kWarpSize && tile + kStages - kLag < tiles_) {
        const bool wraps = reading.stage < kLag;
        const int before = reading.stage + (wraps ? kStages : 0) - kLag;
        barriers_.empty[before].wait(reading.parity ^ wraps);
        if (ptx::elect_one()) load(tile + kStages - kLag, before);
        __syncwarp();
      }
      use(tile);
    }
  }

 private:
  __device__ __forceinline__ void load(int tile, int stage) {
    ptx::Barrier& full = barriers_.full[stage];
    full.arrive_expecting(sizeof(Tile));
#pragma unroll
    for (int panel = 0; panel < kColumns / Tile::kPanelColumns; ++panel) {
      ptx::load_box(ptx::shared_address(stages_ + stage) + panel * Tile::kPanelBytes, map_, full,
                    panel * Tile::kPanelColumns, first_row_ + tile * kKeys, kv_head_, 0);
    }
  }

  Tile* stages_;
  Barriers& barriers_;
  const CUtensorMap& map_;
  int first_row_;
  int kv_head_;
  int tiles_;
};

}  // namespace skiptile::topk
