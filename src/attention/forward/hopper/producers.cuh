// The planner draws the next job, plans its keys and loads its rows of q. The storer sends finished
// rows out. Each is one warp.
#pragma once

#include "attention/forward/hopper/loader.cuh"
#include "attention/forward/row_tile.cuh"

namespace skiptile::attention::hopper {

template <class T>
__device__ __forceinline__ void fetch_queries(const EngineParams& params, const TensorMaps& maps,
                                              const HopperParams& launch, Job& job,
                                              typename T::QueryTile& tile) {
  const Work& work = job.work;
  if (launch.has_query_map && !work.placed) {
    if (lane_index() != 0) return job.has_queries.arrive();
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
  job.has_queries.arrive();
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

// `Params` are EngineParams, perhaps with a plan() of their own.
template <class T, class Params>
__device__ __forceinline__ void plan_jobs(const Params& params, const TensorMaps& maps,
                                          const HopperParams& launch, Storage<T>& shared) {
  if (lane_index() == 0 && launch.has_query_map) ptx::prefetch_map(maps.queries);
  if (!launch.plans_early) gpu::await_previous_kernel();
  int index = -1;
  for (JobPosition<T> slot;; slot.advance()) {
    Job& job = shared.jobs[slot.stage];
    await_job_step<T>(job.done, slot.parity ^ 1);
    const auto previous = slot.previous();
    if (launch.draws) await_job_step<T>(shared.jobs[previous.stage].ending, previous.parity);
    if (lane_index() == 0) {
      do {
        index = index < 0 ? (params.gate.is_open() ? blockIdx.x : launch.jobs)
                          : gridDim.x + (launch.draws ? atomicAdd(params.next_job, 1) : index);
        if (index < launch.jobs) params.plan(index, job.work);
      } while (index < launch.jobs && job.work.queries.size() <= 0);
    }
    const bool finished = uniform(index) >= launch.jobs;
    __syncwarp();
    const Work& work = job.work;
    if (!finished) prefetch_marks<T::kKeys>(work);
    const int key_tiles = finished ? -1 : KeyTiles(work, T::kKeys).count();
    if (lane_index() == 0) {
      job.key_tiles = key_tiles;
      // TMA cuts a box off at the tensor's edge, but not at a sequence's.
      job.staged_only = launch.has_out_map && !work.placed && work.partial < 0 &&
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
    if constexpr (T::kQuantised) prefetch_channels(params, work);
    const auto last_user = T::kQueryBuffers == 1 ? previous : previous.previous();
    await_job_step<T>(shared.jobs[last_user.stage].done, last_user.parity);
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
    await_job_step<T>(job.staged, slot.parity);
    if (job.staged_only && lane_index() == 0) {
      const Work& work = job.work;
#pragma unroll
      for (int panel = 0; panel < ceil_div(T::kValueDim, Tile::kPanelColumns); ++panel) {
        ptx::store_box(maps.out,
                       ptx::shared_address(&shared.q[slot.buffer]) + panel * Tile::kPanelBytes,
                       panel * Tile::kPanelColumns, work.head, work.queries.begin, work.batch);
      }
      ptx::wait_for_store_reads();
    }
    job.done.arrive();
  }
}

}  // namespace skiptile::attention::hopper
