// The planner draws the next job, plans its keys and loads its rows of q. Two loaders walk the key
// tiles and feed the rings of K and V. The storer sends finished rows out. Each is one warp.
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
                                            Barrier& arrived, int3 at, bool read_once) {
  const uint32_t to = ptx::shared_address(&tile) + row * Tile::kRowBytes;
  const auto load_with = [&](auto load) {
#pragma unroll
    for (int panel = 0; panel < Tile::kPanels; ++panel) {
      load(to + panel * Tile::kPanelBytes, map, arrived, panel * Tile::kPanelColumns, at.x, at.y,
           at.z);
    }
  };
  if (read_once) {
    load_with([](auto&&... box) { ptx::stream_box(box...); });
  } else {
    load_with([](auto&&... box) { ptx::load_box(box...); });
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
    load_panels(tile, 0, maps.queries, job.has_queries, {work.head, work.queries.begin, work.batch},
                true);
    return;
  }
  load_queries<gpu::kWarpSize>(tile, params, work, lane_index());
  ptx::commit_copies();
  ptx::wait_for_copies<0>();
  ptx::fence_for_async_reads();
  job.has_queries.arrive_as_warp();
}

// Or each step of the walks would wait for L2.
template <int kKeys>
__device__ __forceinline__ void prefetch_marks(const Work& work) {
  constexpr int kSectorBytes = 32;
  const KeyMarks& marks = work.marks;
  if (marks.bytes == nullptr || work.run_count == 0) return;
  const KeyRun& run = work.runs[0];
  const int end = (run.first_key + run.tiles * kKeys) >> marks.shift;
#pragma unroll 1
  for (int mark = (run.first_key >> marks.shift) + lane_index() * kSectorBytes; mark < end;
       mark += gpu::kWarpSize * kSectorBytes) {
    ptx::prefetch_to_l1(marks.bytes + mark * marks.stride);
  }
}

template <class T>
__device__ __forceinline__ void plan_jobs(const EngineParams& params, const TensorMaps& maps,
                                          const HopperParams& launch, Storage<T>& shared) {
  if (lane_index() == 0 && launch.has_query_map) ptx::prefetch_map(maps.queries);
  if (!launch.plans_early) gpu::await_previous_kernel();
  int index = -1;
  for (JobPosition<T> slot;; slot.advance()) {
    Job& job = shared.jobs[slot.stage];
    job.done.sleep_until(slot.parity ^ 1);
    const auto previous = slot.previous();
    if (launch.draws) shared.jobs[previous.stage].ending.sleep_until(previous.parity);
    if (lane_index() == 0) {
      do {
        index = index < 0 ? blockIdx.x
                          : gridDim.x + (launch.draws ? atomicAdd(params.next_job, 1) : index);
        if (index < launch.jobs) params.plan(index, job.work);
      } while (index < launch.jobs && job.work.queries.size() <= 0);
    }
    const bool finished = __shfl_sync(gpu::kAllLanes, index, 0) >= launch.jobs;
    __syncwarp();
    const Work& work = job.work;
    if (!finished) prefetch_marks<T::kKeys>(work);
    const int key_tiles = finished ? -1 : KeyTiles(work, T::kKeys).count();
    if (lane_index() == 0) {
      job.key_tiles = key_tiles;
      // TMA cuts a box off at the tensor's edge, but not at a sequence's.
      job.stored_by_map = launch.has_out_map && !work.placed && work.partial < 0 &&
                          (work.queries.size() == params.schedule.tile.queries ||
                           work.queries.end == params.shape.queries);
    }
    job.planned.arrive_as_warp();
    // Consumers and the storer touch memory only after q has come.
    gpu::await_previous_kernel();
    if (params.schedule.partials() != 0) gpu::let_next_kernel_start();
    if (finished) return;

    if (T::kQueryBuffers == 1 && launch.has_query_map && lane_index() < T::QueryTile::kPanels) {
      ptx::prefetch_box(maps.queries, lane_index() * T::QueryTile::kPanelColumns, work.head,
                        work.queries.begin, work.batch);
    }
    const auto last_user = T::kQueryBuffers == 1 ? previous : previous.previous();
    shared.jobs[last_user.stage].done.sleep_until(last_user.parity);
    fetch_queries<T>(params, maps, launch, job, shared.q[slot.buffer]);
    __syncwarp();
  }
}

// Blocks tend to finish their jobs together. If consumers stored the rows, they would wait for L2.
template <class T>
__device__ __forceinline__ void store_jobs(const TensorMaps& maps, Storage<T>& shared) {
  using Tile = typename T::QueryTile;
  for (JobPosition<T> slot;; slot.advance()) {
    Job& job = shared.jobs[slot.stage];
    job.planned.wait(slot.parity);
    if (job.key_tiles < 0) return;
    job.staged.sleep_until(slot.parity);
    if (job.stored_by_map && lane_index() == 0) {
      const Work& work = job.work;
#pragma unroll
      for (int panel = 0; panel < T::ValueTileData::kPanels; ++panel) {
        ptx::store_box(maps.out,
                       ptx::shared_address(&shared.q[slot.buffer]) + panel * Tile::kPanelBytes,
                       panel * Tile::kPanelColumns, work.head, work.queries.begin, work.batch);
      }
      ptx::wait_for_store_reads();
    }
    job.done.arrive_as_warp();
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

// Into L2, which the kernel ahead may still write.
template <int kKeys, class Tile>
__device__ __forceinline__ void prefetch_first_tiles(const CUtensorMap& map, const Job& job) {
  constexpr int kTiles = 2;
  const int tile = lane_index() / Tile::kPanels;
  if (tile >= lesser(job.key_tiles, kTiles)) return;
  const Work& work = job.work;
  ptx::prefetch_box(map, lane_index() % Tile::kPanels * Tile::kPanelColumns,
                    work.runs[0].first_key + tile * kKeys, work.kv_head, work.batch);
}

template <class T, Operand kOperand, class Tile, int kStages>
__device__ __forceinline__ void feed_ring(const EngineParams& params, const TensorMaps& maps,
                                          const HopperParams& launch, Storage<T>& shared,
                                          Tile* tiles, RingBarriers<kStages>& barriers) {
  if (lane_index() == 0) ptx::prefetch_map(maps.keys[0][kOperand]);
  ptx::RingPosition<kStages> ring;
  uint32_t landed_parity = 0;
  shared.jobs[0].planned.wait(0);
  if (launch.plans_early)
    prefetch_first_tiles<T::kKeys, Tile>(maps.keys[0][kOperand], shared.jobs[0]);
  gpu::await_previous_kernel();
  for (JobPosition<T> slot;; slot.advance()) {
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
        load_panels(tiles[ring.stage], row, maps.keys[work.placed][kOperand], arrived,
                    {token, work.kv_head, outer}, launch.streams_keys);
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
