// Lists on Hopper: the consumers of forward/hopper, behind producers of their own.
#include "attention/forward/hopper/loader.cuh"
#include "attention/forward/hopper/roles.cuh"
#include "attention/forward/key_map.cuh"
#include "attention/lists/list_rules.cuh"

namespace skiptile::attention {
namespace hopper {

// clang-format off
inline constexpr HopperTiling kListTilings[] = {
    { 64,  64, 2, 128, 4, 4, 2, HopperTiling::kQInRegisters},
    {128, 128, 2, 128, 3, 2, 2, HopperTiling::kQInRegisters},
    {256, 256, 2,  64, 3, 2, 1, HopperTiling::kNone},
};
// clang-format on

namespace {

struct KeyMaps {
  CUtensorMap of[2];  // by operand, with boxes of one block
};

template <class T>
__device__ __forceinline__ void plan_lists(const ListParams& params, Storage<T>& shared) {
  int index = blockIdx.x;
  for (JobPosition<T> slot;; slot.advance()) {
    Job& job = shared.jobs[slot.stage];
    job.done.sleep_until(slot.parity ^ 1);
    const bool finished = index >= params.jobs();
    if (lane_index() == 0 && !finished) params.plan(index, job.work);
    __syncwarp();
    const int key_tiles = finished ? -1 : count_tiles<T::kKeys>(params, job.work);
    if (lane_index() == 0) {
      job.key_tiles = key_tiles;
      job.staged_only = true;
    }
    job.planned.arrive_as_warp();
    if (finished) return;

    const auto last_user = T::kQueryBuffers == 1 ? slot.previous() : slot.previous().previous();
    shared.jobs[last_user.stage].done.sleep_until(last_user.parity);
    load_queries<gpu::kWarpSize, 4>(shared.q[slot.buffer], params, job.work, lane_index());
    ptx::commit_copies();
    ptx::wait_for_copies<0>();
    ptx::fence_for_async_reads();
    job.has_queries.arrive();

    job.ending.sleep_until(slot.parity);
    index = uniform(lane_index() == 0 ? gridDim.x + atomicAdd(params.next_job, 1) : 0);
  }
}

template <Operand kOperand, class T, class Ring, class Tile>
__device__ __forceinline__ void load_lists(const ListParams& params, const KeyMaps& maps,
                                           Storage<T>& shared, Ring& ring, Tile* buffers) {
  ptx::RingPosition<Ring::kStages> at;
  for (JobPosition<T> slot;; slot.advance()) {
    Job& job = shared.jobs[slot.stage];
    job.planned.wait(slot.parity);
    const int key_tiles = uniform(job.key_tiles);
    if (key_tiles < 0) return;
    const int kv_head = uniform(job.work.kv_head);
    ListWalk<T::kKeys> walk(params.list_of(job.work), *params.key_count, params.first_summary);
#pragma unroll 1
    for (int left = key_tiles; left > 0; --left, at.advance()) {
      if (kOperand == kK && left == lesser(key_tiles, kLeadTiles)) job.ending.arrive_as_warp();
      auto tile = walk.next();
#pragma unroll
      for (int& row : tile.rows) row = uniform(row);
      ring.empty[at.stage].wait(at.parity ^ 1);
      if (ptx::elect_one()) {
        if (kOperand == kK) shared.rules[at.stage] = tile.rules;
        ring.full[at.stage].arrive_expecting(sizeof(Tile));
#pragma unroll
        for (int box = 0; box < tile.kBoxes; ++box) {
          load_panels(buffers[at.stage], box * kBlockKeys, maps.of[kOperand], ring.full[at.stage],
                      {tile.rows[box], kv_head, 0}, false);
        }
      }
      __syncwarp();
    }
    job.done.arrive_as_warp();
  }
}

template <class T>
__device__ __forceinline__ void scatter_rows(const ListParams& params, Storage<T>& shared) {
  for (JobPosition<T> slot;; slot.advance()) {
    Job& job = shared.jobs[slot.stage];
    job.planned.wait(slot.parity);
    if (job.key_tiles < 0) return;
    job.staged.sleep_until(slot.parity);
#pragma unroll 1
    for (int row = 0; row < T::kRows; row += 16) {
      copy_rows_out(params, job.work, shared.q[slot.buffer], row);
    }
    job.done.arrive_as_warp();
  }
}

template <DType kType, class T>
__global__ void __launch_bounds__(T::kThreads, 1)
    attend_listed(const __grid_constant__ ListParams params, const __grid_constant__ KeyMaps maps) {
  if (!params.gate.is_open()) return;
  take_roles<kType, T>(params, [&](int warp, Storage<T>& shared) {
    if (warp == 0) {
      plan_lists(params, shared);
    } else if (warp == 1) {
      load_lists<kK>(params, maps, shared, shared.k_ring, shared.k);
    } else if (warp == 2) {
      load_lists<kV>(params, maps, shared, shared.v_ring, shared.v);
    } else {
      scatter_rows(params, shared);
    }
  });
}

template <int kIndex = 0>
void launch_narrowest(const Context& context, ListParams params, const KeyMaps& maps) {
  using T = Tiling<kIndex, kListTilings, ListRules>;
  if constexpr (kIndex + 1 < std::size(kListTilings)) {
    if (greater(params.shape.head_dim, params.shape.value_dim) > T::kHeadDim)
      return launch_narrowest<kIndex + 1>(context, params, maps);
  }
  params.schedule.tile = {T::kRows, T::kKeys};
  const int blocks = lesser(params.jobs(), gpu::device_info(context.device).multiprocessors);
  with_half_type(params.dtype, [&](auto type) {
    gpu::launch(context, attend_listed<type.value, T>,
                {gpu::grid_size(blocks), T::kThreads, sizeof(Storage<T>)}, params, maps);
  });
}

}  // namespace
}  // namespace hopper

void launch_lists_on_hopper(const Context& context, const ListParams& params) {
  hopper::KeyMaps maps;
  Shape values = params.shape;
  values.head_dim = values.value_dim;
  if (!make_key_map(params.k, params.shape, kBlockKeys, maps.of[kK]) ||
      !make_key_map(params.v, values, kBlockKeys, maps.of[kV])) {
    gpu::throw_cuda_error(cudaErrorInvalidPitchValue);
  }
  hopper::launch_narrowest(context, params, maps);
}

}  // namespace skiptile::attention
