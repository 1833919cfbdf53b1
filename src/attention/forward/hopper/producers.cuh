// The planner draws the next job, plans its keys and loads its rows of q. Two loaders walk the key
// tiles and feed the rings of K and V. Each is one warp.
#pragma once

#include "attention/forward/hopper/storage.cuh"
#include "attention/forward/row_tile.cuh"
#include "cuda/early_launch.cuh"
#include "cuda/ptx/tma.cuh"

namespace skiptile::attention::hopper {

// A block draws its next job this many tiles before it needs it. Any sooner, it would take work
// that an idle block could have had.
inline constexpr int kLeadTiles = 16;

template <class Tile>
__device__ __forceinline__ void load_panels(Tile& tile, int row, const CUtensorMap& map,
                                            Barrier& arrived, int y, int z, int w) {
  const uint32_t to = ptx::shared_address(&tile) + row * Tile::kRowBytes;
#pragma unroll
  for (int panel = 0; panel < Tile::kPanels; ++panel) {
    ptx::load_box(to + panel * Tile::kPanelBytes, map, arrived, panel * Tile::kPanelColumns, y, z,
                  w);
  }
}

template <class T>
__device__ __forceinline__ void fetch_queries(const EngineParams& params, const TensorMaps& maps,
                                              const HopperParams& launch, Job& job,
                                              typename T::QueryTile& tile) {
  const Work& work = job.work;
  if (launch.has_query_map && !work.placed) {
    if (lane_index() != 0) return;
    const int rows = params.schedule.tile.queries * params.schedule.tile.heads.value();
    ptx::fence_for_async_reads();  // the last output went through this tile
    job.has_queries.arrive_expecting(rows * tile.kPanels * tile.kRowBytes);
    load_panels(tile, 0, maps.queries, job.has_queries, work.head, work.queries.begin, work.batch);
    return;
  }
  load_queries<gpu::kWarpSize>(tile, params, work, lane_index());
  ptx::commit_copies();
  ptx::wait_for_copies<0>();
  ptx::fence_for_async_reads();
  job.has_queries.arrive_as_warp();
}

template <class T>
__device__ __forceinline__ void plan_jobs(const EngineParams& params, const TensorMaps& maps,
                                          const HopperParams& launch, Storage<T>& shared) {
  if (lane_index() == 0 && launch.has_query_map) ptx::prefetch_map(maps.queries);
  // Every other role waits for this one.
  gpu::await_previous_kernel();
  if (params.schedule.partials() != 0) gpu::let_next_kernel_start();
  int index = -1;
  for (uint32_t count = 0;; ++count) {
    Job& job = shared.jobs[count % 2];
    Job& previous = shared.jobs[1 - count % 2];
    const uint32_t previous_parity = (count - 1) / 2 % 2;  // for the first job, 1 passes at once
    job.done.wait((count / 2 % 2) ^ 1);
    if (launch.draws) previous.ending.wait(previous_parity);
    if (lane_index() == 0) {
      do {
        index = index < 0 ? blockIdx.x
                          : gridDim.x + (launch.draws ? atomicAdd(params.next_job, 1) : index);
        if (index < launch.jobs) params.plan(index, job.work);
      } while (index < launch.jobs && job.work.queries.size() <= 0);
    }
    const bool finished = __shfl_sync(gpu::kAllLanes, index, 0) >= launch.jobs;
    __syncwarp();
    const int key_tiles = finished ? -1 : KeyTiles(job.work, T::kKeys).count();
    if (lane_index() == 0) job.key_tiles = key_tiles;
    job.planned.arrive_as_warp();
    if (finished) return;

    if (T::kQueryBuffers == 1) previous.done.wait(previous_parity);
    fetch_queries<T>(params, maps, launch, job, shared.queries(count % 2));
    __syncwarp();
  }
}

// Where a lane's box of a tile lies. A page that the tile does not need is -1, which reads as
// zeros.
__device__ __forceinline__ Paging::Slot box_slot(const EngineParams& params, const Work& work,
                                                 const KeyTile& tile, Interval rows) {
  if (!params.paged()) return {work.batch, tile.begin};
  const Interval needed = tile.window.keys;
  if (rows.end <= needed.begin || rows.begin >= needed.end) return {-1, 0};
  return params.paging.slot(work.sequence, tile.begin + rows.begin);
}

template <int kKeys, class Tile>
__device__ __forceinline__ void clear_hidden_rows(Tile& data, const EngineParams& params,
                                                  const Work& work, const KeyTile& tile) {
#pragma unroll 1
  for (int row = lane_index(); row < kKeys; row += gpu::kWarpSize) {
    if (!is_masked_out(params, work, tile, row)) continue;
#pragma unroll 4
    for (int chunk = 0; chunk < Tile::kChunks; ++chunk) data.chunk(row, chunk) = {};
  }
  ptx::fence_for_async_reads();
}

template <class T, Operand kOperand, class Tile, int kStages>
__device__ __forceinline__ void feed_ring(const EngineParams& params, const TensorMaps& maps,
                                          const HopperParams& launch, Storage<T>& shared,
                                          Tile* tiles, RingBarriers<kStages>& barriers) {
  if (lane_index() == 0) ptx::prefetch_map(maps.keys[0][kOperand]);
  ptx::RingPosition<kStages> ring;
  uint32_t landed_parity = 0;
  for (ptx::RingPosition<2> slot;; slot.advance()) {
    Job& job = shared.jobs[slot.stage];
    job.planned.wait(slot.parity);
    int left = job.key_tiles;
    if (left < 0) return;
    if (kOperand == kK && left <= kLeadTiles) job.ending.arrive_as_warp();
    const Work& work = job.work;
    KeyTiles walk(work, T::kKeys);
    for (KeyTile tile; walk.next(tile); ring.advance()) {
      const bool cleans = kOperand == kV && (tile.mixed || tile.begin < work.sound_keys.begin ||
                                             tile.begin + T::kKeys > work.sound_keys.end);
      narrow_to_mask<T::kKeys>(params, work, tile);
      const int row = lane_index() * launch.box_keys;
      const auto [outer, token] = box_slot(params, work, tile, {row, row + launch.box_keys});

      barriers.empty[ring.stage].wait(ring.parity ^ 1);
      Barrier& arrived = cleans ? shared.landed : barriers.full[ring.stage];
      if (lane_index() == 0) {
        if (kOperand == kK) shared.rules[ring.stage] = rules_of<T::kKeys>(params, work, tile);
        arrived.arrive_expecting(sizeof(Tile));
      }
      __syncwarp();
      if (row < T::kKeys) {
        load_panels(tiles[ring.stage], row, maps.keys[work.placed][kOperand], arrived, token,
                    work.kv_head, outer);
      }
      __syncwarp();
      if (cleans) {
        arrived.wait(landed_parity);
        landed_parity ^= 1;
        clear_hidden_rows<T::kKeys>(tiles[ring.stage], params, work, tile);
        barriers.full[ring.stage].arrive_as_warp();
      }
      if (kOperand == kK && --left == kLeadTiles) job.ending.arrive_as_warp();
    }
    job.done.arrive_as_warp();
  }
}

}  // namespace skiptile::attention::hopper
