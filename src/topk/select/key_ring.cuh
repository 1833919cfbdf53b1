#pragma once

#include "cuda/launch.cuh"
#include "cuda/ptx/tma.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/swizzled_tile.cuh"
#include "cuda/warp.cuh"

namespace skiptile::topk {

using gpu::uniform;

// Tiles of a run of keys. The first warp refills the stage that it used kLag tiles ago. Until a
// walk begins, the kLag stages before its first are the block's own.
template <int kKeys, int kColumns, int kWarps, int kStages, int kLag>
class KeyRing {
 public:
  using Tile = gpu::SwizzledTile<kKeys, kColumns>;
  using Position = ptx::RingPosition<kStages>;

  struct Barriers {
    ptx::Barrier full[kStages];
    ptx::Barrier empty[kStages];

    // The block must synchronise before a walk.
    __device__ void init() {
      if (threadIdx.x != 0) return;
      for (int stage = 0; stage < kStages; ++stage) {
        full[stage].init(1);
        empty[stage].init(kWarps);
      }
      ptx::fence_for_async_reads();
    }
  };

  // Starts to load. The whole block must have left any earlier walk, which ended at `reading`.
  __device__ KeyRing(Tile* stages, Barriers& barriers, Position& reading, const CUtensorMap& map,
                     int first_row, int kv_head, int keys)
      : stages_(stages),
        barriers_(barriers),
        reading_(reading),
        map_(map),
        first_row_(uniform(first_row)),
        kv_head_(uniform(kv_head)),
        tiles_(uniform(ceil_div(keys, kKeys))),
        is_first_warp_(gpu::warp_index() == 0) {
#pragma unroll 1
    for (int tile = 0; is_first_warp_ && tile < lesser(kStages - kLag, tiles_); ++tile) {
      if (ptx::elect_one()) load(tile, (reading.stage + tile) % kStages);
      __syncwarp();
    }
  }

  __device__ Tile& spare_stage() const { return stages_[(reading_.stage + kStages - 1) % kStages]; }

  // multiply(descriptor, tile) issues the products with a tile, and use(tile) takes their results.
  template <class Multiply, class Use>
  __device__ __forceinline__ void walk(Multiply multiply, Use use) {
#pragma unroll 1
    for (int tile = 0; tile < tiles_; ++tile, reading_.advance()) {
      barriers_.full[reading_.stage].wait(reading_.parity);
      ptx::wgmma_fence();
      multiply(ptx::MatrixDescriptor(ptx::shared_address(stages_ + reading_.stage)), tile);
      ptx::wgmma_commit();
      ptx::wgmma_wait<0>();
      barriers_.empty[reading_.stage].arrive_as_warp();
      if (is_first_warp_ && tile + kStages - kLag < tiles_) {
        const bool wraps = reading_.stage < kLag;
        const int before = reading_.stage + (wraps ? kStages : 0) - kLag;
        barriers_.empty[before].wait(reading_.parity ^ wraps);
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
  Position& reading_;
  const CUtensorMap& map_;
  int first_row_;
  int kv_head_;
  int tiles_;
  bool is_first_warp_;
};

}  // namespace skiptile::topk
