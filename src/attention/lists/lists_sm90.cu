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
inline constexpr HopperTiling kQuantisedListTilings[] = {
    { 64,  64, 2, 128, 4, 4, 2, HopperTiling::kTakesTurns},
    {128, 128, 2, 128, 4, 4, 2, HopperTiling::kTakesTurns},
    {256, 256, 2,  64, 2, 2, 1, HopperTiling::kNone},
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
    await_job_step<T>(job.done, slot.parity ^ 1);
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

    if constexpr (T::kQuantised) prefetch_channels(params, job.work);
    const auto last_user = T::kQueryBuffers == 1 ? slot.previous() : slot.previous().previous();
    await_job_step<T>(shared.jobs[last_user.stage].done, last_user.parity);
    load_queries<gpu::kWarpSize, 4>(shared.q[slot.buffer], params, job.work, lane_index());
    ptx::commit_copies();
    ptx::wait_for_copies<0>();
    ptx::fence_for_async_reads();
    job.has_queries.arrive();

    await_job_step<T>(job.ending, slot.parity);
    index = uniform(lane_index() == 0 ? gridDim.x + atomicAdd(params.next_job, 1) : 0);
  }
}

// A value that no query may see could be NaN, which a weight of zero does not hide.
template <class Tile>
__device__ __forceinline__ void clear_other_rows(Tile& values, int box, uint64_t real_rows) {
#pragma unroll 1
  for (int row = lane_index(); row < kBlockKeys; row += gpu::kWarpSize) {
    if ((real_rows >> row & 1) != 0) continue;
#pragma unroll 1
    for (int chunk = 0; chunk < Tile::kChunks; ++chunk)
      values.chunk(box * kBlockKeys + row, chunk) = {};
  }
}

template <Operand kOperand, class T, class Ring, class Tile>
__device__ __forceinline__ void load_lists(const ListParams& params, const KeyMaps& maps,
                                           Storage<T>& shared, Ring& ring, Tile* buffers) {
  ptx::RingPosition<Ring::kStages> at;
  uint32_t landed_parity = 0;
  for (JobPosition<T> slot;; slot.advance()) {
    Job& job = shared.jobs[slot.stage];
    job.planned.wait(slot.parity);
    const int key_tiles = uniform(job.key_tiles);
    if (key_tiles < 0) return;
    const int kv_head = uniform(job.work.kv_head);
    if (kOperand == kK && key_tiles <= kLeadTiles) job.ending.arrive_as_warp();
    ListWalk<T::kKeys> walk(params.list_of(job.work), *params.sight);
#pragma unroll 1
    for (int left = key_tiles; left > 0; at.advance()) {
      auto tile = walk.next(params.first_summary);
      bool cleans = false;
#pragma unroll
      for (int box = 0; box < tile.kBoxes; ++box) {
        cleans |= kOperand == kV && !T::kQuantised && tile.rows[box] >= 0 &&
                  walk.real_rows(tile, box) != ~0ULL;
        tile.rows[box] = uniform(tile.rows[box]);
      }
      await_stage<T>(ring.empty[at.stage], at.parity ^ 1);
      Barrier& arrived = cleans ? shared.landed : ring.full[at.stage];
      if (ptx::elect_one()) {
        if (kOperand == kK) walk.describe(tile, job.work.queries.begin, shared.rules[at.stage]);
        arrived.arrive_expecting(loaded_bytes<T, Tile>());
#pragma unroll
        for (int box = 0; box < tile.kBoxes; ++box) {
          if constexpr (T::kQuantised) {
            // A box without keys is hidden, so any block will do.
            const int key = tile.rows[box] < 0 ? tile.rows[0] : tile.rows[box];
            buffers[at.stage].load(box, params.block_at(0, false, kv_head, key), arrived);
          } else {
            load_panels(buffers[at.stage], box * kBlockKeys, maps.of[kOperand], arrived,
                        {tile.rows[box], kv_head, 0}, false);
          }
        }
      }
      __syncwarp();
      if (--left == kLeadTiles && kOperand == kK) job.ending.arrive_as_warp();
      if (!cleans) continue;
      arrived.wait(landed_parity);
      landed_parity ^= 1;
#pragma unroll
      for (int box = 0; box < tile.kBoxes; ++box) {
        if constexpr (!T::kQuantised)
          clear_other_rows(buffers[at.stage], box, walk.real_rows(tile, box));
      }
      ptx::fence_for_async_reads();
      ring.full[at.stage].arrive_as_warp();
    }
    job.done.arrive();
  }
}

template <class T>
__device__ __forceinline__ void scatter_rows(const ListParams& params, Storage<T>& shared) {
  for (JobPosition<T> slot;; slot.advance()) {
    Job& job = shared.jobs[slot.stage];
    job.planned.wait(slot.parity);
    if (job.key_tiles < 0) return;
    await_job_step<T>(job.staged, slot.parity);
#pragma unroll 1
    for (int row = 0; row < T::kRows; row += 16) {
      copy_rows_out(params, job.work, shared.q[slot.buffer], row);
    }
    job.done.arrive();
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

template <DType kType, int kIndex = 0>
void launch_narrowest(const Context& context, ListParams params, const KeyMaps& maps) {
  constexpr bool kQuantised = kType == DType::kInt8;
  using T = Tiling<(kQuantised ? kQuantisedListTilings : kListTilings)[kIndex],
                   kQuantised ? KeyFormat::kQuantised : KeyFormat::kOwn, ListRules>;
  if constexpr (T::kHeadDim < kMaxHeadDim) {
    if (greater(params.shape.head_dim, params.shape.value_dim) > T::kHeadDim)
      return launch_narrowest<kType, kIndex + 1>(context, params, maps);
  }
  params.schedule.tile = {T::kRows, T::kKeys};
  const int blocks = lesser(params.jobs(), gpu::device_info(context.device).multiprocessors);
  gpu::launch(context, attend_listed<kType, T>,
              {gpu::grid_size(blocks), T::kThreads, sizeof(Storage<T>)}, params, maps);
}

}  // namespace
}  // namespace hopper

bool launch_lists_on_hopper(const Context& context, const ListParams& params) {
  hopper::KeyMaps maps{};
  if (params.quantised.present()) {
    hopper::launch_narrowest<DType::kInt8>(context, params, maps);
    return true;
  }
  Shape values = params.shape;
  values.head_dim = values.value_dim;
  if (!make_key_map(params.k, params.shape, kBlockKeys, maps.of[kK]) ||
      !make_key_map(params.v, values, kBlockKeys, maps.of[kV])) {
    return false;
  }
  with_half_type(params.dtype,
                 [&](auto type) { hopper::launch_narrowest<type.value>(context, params, maps); });
  return true;
}

}  // namespace skiptile::attention
