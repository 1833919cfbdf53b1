// Lists on mma.sync, with the loop of forward/mma_sync_cuda.cu.
#include "attention/forward/row_tile.cuh"
#include "attention/forward/warp_attention.cuh"
#include "attention/lists/list_rules.cuh"
#include "attention/quantize/mma_sync.cuh"
#include "cuda/warp.cuh"

namespace skiptile::attention {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * gpu::kWarpSize;

struct Box {
  int first_row;
  uint64_t real_rows;
  ListRules rules;
};

template <int kColumns>
struct Storage {
  static constexpr int kStacks = kColumns > 128 ? 1 : 2;
  static constexpr int kRows = kWarps * kStacks * 16;

  gpu::SwizzledTile<kRows, kColumns> q;
  gpu::SwizzledTile<kBlockKeys, kColumns> k;
  gpu::SwizzledTile<kBlockKeys, kColumns> v;
  Work work;
  ListWalk<kBlockKeys> walk;  // one thread's, because the others have no registers for it
  Box boxes[2];
};

template <DType kType, int kColumns>
__global__ void __launch_bounds__(kThreads, 2) attend(const __grid_constant__ ListParams params) {
  constexpr int kStacks = Storage<kColumns>::kStacks;
  if (!params.gate.is_open()) return;
  auto& shared = gpu::shared_storage<Storage<kColumns>>();
  Work& work = shared.work;
  if (threadIdx.x == 0) {
    params.plan(blockIdx.x, work);
    shared.walk = {params.list_of(work), *params.sight};
  }
  __syncthreads();
  const int tiles = count_tiles<kBlockKeys>(params, work);
  const auto plan_box = [&](int tile) {
    if (threadIdx.x != 0 || tile >= tiles) return;
    const auto next = shared.walk.next(params.first_summary);
    Box& box = shared.boxes[tile % 2];
    box.first_row = next.rows[0];
    box.real_rows =
        shared.walk.real_rows(next, 0) & Sight::lowest(params.shape.keys - box.first_row);
    shared.walk.describe(next, work.queries.begin, box.rules);
  };
  const auto load = [&](auto& buffer, const Heads& tensor, int channels, int tile) {
    const Box& box = shared.boxes[tile % 2];
    load_tile<kThreads, 1>(
        buffer, {tensor, 0, work.kv_head, channels}, gpu::fresh_thread_index(),
        [&](int row) { return (box.real_rows >> row & 1) != 0 ? box.first_row + row : -1; });
  };
  plan_box(0);
  const int first_row = threadIdx.x / gpu::kWarpSize * kStacks * 16;
  load_queries<kThreads>(shared.q, params, work, threadIdx.x);
  await_tile();
  if (tiles > 0) load(shared.k, params.k, params.shape.head_dim, 0);
  WarpAttention<kType, kColumns, kStacks, kBlockKeys> warp;
  for (int tile = 0; tile < tiles; ++tile) {
    await_tile();
    load(shared.v, params.v, params.shape.value_dim, tile);
    plan_box(tile + 1);
    warp.multiply_keys(shared.q, first_row, shared.k);
    const ListRules& rules = shared.boxes[tile % 2].rules;
#pragma unroll
    for (int stack = 0; stack < kStacks; ++stack) {
      apply_rules<false>(warp.logits[stack], params, work, rules, rules.steps,
                         first_row + 16 * stack);
    }
    await_tile();
    if (tile + 1 < tiles) load(shared.k, params.k, params.shape.head_dim, tile + 1);
    warp.multiply_values(shared.v, params.log2_scale);
  }
#pragma unroll
  for (int stack = 0; stack < kStacks; ++stack) {
    const LogSum weights[2] = {warp.softmax[stack].row_sum(0), warp.softmax[stack].row_sum(1)};
    stage_rows<kType>(params, work, weights, warp.sums[stack], shared.q, first_row + 16 * stack);
    copy_rows_out(params, work, shared.q, first_row + 16 * stack);
  }
}

template <int kColumns>
struct QuantisedStorage {
  using Job = QuantisedJob<kColumns, Storage<kColumns>::kStacks, ListRules>;

  struct Shared : Job::Storage {
    ListWalk<kBlockKeys> walk;
    int tiles_left;
  };
};

template <int kColumns>
__global__ void __launch_bounds__(kThreads, kQuantisedBlocks<kColumns>)
    attend_quantised(const __grid_constant__ ListParams params) {
  if (!params.gate.is_open()) return;
  auto& shared = gpu::shared_storage<typename QuantisedStorage<kColumns>::Shared>();
  if (threadIdx.x == 0) params.plan(blockIdx.x, shared.work);
  __syncthreads();
  const int tiles = count_tiles<kBlockKeys>(params, shared.work);
  if (threadIdx.x == 0) {
    shared.walk = {params.list_of(shared.work), *params.sight};
    shared.tiles_left = tiles;
  }
  QuantisedStorage<kColumns>::Job::template run<false>(params, shared, [&](auto& step) {
    if (threadIdx.x != 0) return;
    step.key = -1;
    if (shared.tiles_left-- <= 0) return;
    const auto next = shared.walk.next(params.first_summary);
    step.key = next.rows[0];
    shared.walk.describe(next, shared.work.queries.begin, step.rules);
  });
}

}  // namespace

void attend_to_lists(const Context& context, ListParams params) {
  if (gpu::use_hopper(context.device) && launch_lists_on_hopper(context, params)) return;
  with_tile_columns(greater(params.shape.head_dim, params.shape.value_dim), [&](auto columns) {
    using Shared = Storage<columns.value>;
    params.schedule.tile = {Shared::kRows, kBlockKeys};
    if (params.quantised.present()) {
      return gpu::launch(context, attend_quantised<columns.value>,
                         {gpu::grid_size(params.jobs()), kThreads,
                          sizeof(typename QuantisedStorage<columns.value>::Shared)},
                         params);
    }
    with_half_type(params.dtype, [&](auto type) {
      gpu::launch(context, attend<type.value, columns.value>,
                  {gpu::grid_size(params.jobs()), kThreads, sizeof(Shared)}, params);
    });
  });
}

}  // namespace skiptile::attention
