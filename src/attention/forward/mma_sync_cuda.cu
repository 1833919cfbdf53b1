// A block of four warps takes one job. V loads during the product with K, and the next K during the
// product with V.
#include "attention/forward/float8_rows.cuh"
#include "attention/forward/mma_sync.cuh"
#include "attention/forward/row_tile.cuh"
#include "attention/forward/tile_rules.cuh"
#include "attention/forward/warp_attention.cuh"
#include "attention/quantize/mma_sync.cuh"
#include "cuda/early_launch.cuh"

namespace skiptile::attention {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * gpu::kWarpSize;
constexpr int kBlocksPerMultiprocessor = 2;

template <int kColumns_, int kStacks_>
struct Tiling {
  static constexpr int kColumns = kColumns_;
  static constexpr int kStacks = kStacks_;
  static constexpr int kRows = kWarps * kStacks * 16;
  static constexpr int kKeys = kColumns > 128 ? 32 : 64;

  struct Storage {
    gpu::SwizzledTile<kRows, kColumns> q;
    gpu::SwizzledTile<kKeys, kColumns> k;
    gpu::SwizzledTile<kKeys, kColumns> v;
    Work work;
  };
};

// Starts to load a tile of k or v. Keys that no row sees read as zeros.
template <class Tile>
__device__ __forceinline__ void load_keys(Tile& buffer, bool float8, const EngineParams& params,
                                          const Work& work, const KeyTile& tile,
                                          const Heads& tensor, int channels) {
  if (!params.paged() && !tile.mixed) {
    load_tile<kThreads, 8>(
        buffer, {tensor, work.batch, work.kv_head, channels}, threadIdx.x,
        [&](int row) { return tile.window.keys.holds(row) ? tile.begin + row : -1; });
    return;
  }
  const auto place_of = [&](int row) {
    if (is_masked_out(params, work, tile, row)) return RowPlace{};
    const auto [outer, token] = params.slot_of(work, tile.begin + row);
    return RowPlace{tensor.offset(outer, token, work.kv_head), outer >= 0};
  };
  if (float8) return load_float8_rows<kThreads>(buffer, tensor, channels, place_of);
  load_rows<kThreads, 2>(buffer, tensor, channels, false, threadIdx.x, place_of);
}

// False if the block has nothing to do.
__device__ __forceinline__ bool plan_job(const EngineParams& params, Work& work) {
  gpu::await_previous_kernel();
  if (!params.gate.is_open()) return false;
  if (threadIdx.x == 0) params.plan(blockIdx.x, work);
  __syncthreads();
  return work.queries.size() > 0;
}

template <DType kType, class T>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    attend(const __grid_constant__ EngineParams params) {
  auto& shared = gpu::shared_storage<typename T::Storage>();
  Work& work = shared.work;
  if (!plan_job(params, work)) return;

  const int first_row = threadIdx.x / gpu::kWarpSize * T::kStacks * 16;
  const bool has_rows = T::kStacks > 1 || first_row < params.row_count(work);
  const bool float8 = T::kStacks == 1 && params.key_dtype == DType::kFloat8E4M3;
  const auto await_keys = [&](auto& buffer, const HeadScales& scales, bool loaded) {
    if (float8 && loaded) widen_rows<kType, kThreads>(buffer, scales(work.kv_head));
    await_tile();
  };
  load_queries<kThreads>(shared.q, params, work, threadIdx.x);
  KeyTiles tiles(work, T::kKeys);
  KeyTile tile{};
  const auto load_next_keys = [&] {
    if (!tiles.next(tile)) return false;
    narrow_to_mask<T::kKeys>(params, work, tile);
    load_keys(shared.k, float8, params, work, tile, params.keys(work), params.shape.head_dim);
    return true;
  };

  WarpAttention<kType, T::kColumns, T::kStacks, T::kKeys> warp;
  bool more = load_next_keys();
  await_keys(shared.k, params.k_scale, more);
  while (more) {
    load_keys(shared.v, float8, params, work, tile, params.values(work), params.shape.value_dim);
    if (has_rows) {
      warp.multiply_keys(shared.q, first_row, shared.k);
      const TileRules rules = rules_of<T::kKeys>(params, work, tile);
#pragma unroll
      for (int stack = 0; stack < T::kStacks; ++stack) {
        apply_rules<T::kStacks == 1>(warp.logits[stack], params, work, rules, rules.steps,
                                     first_row + 16 * stack);
      }
    }
    await_keys(shared.v, params.v_scale, true);
    more = load_next_keys();
    if (has_rows) warp.multiply_values(shared.v, params.log2_scale);
    await_keys(shared.k, params.k_scale, more);
  }
#pragma unroll
  for (int stack = 0; stack < T::kStacks; ++stack) {
    const LogSum weights[2] = {warp.softmax[stack].row_sum(0), warp.softmax[stack].row_sum(1)};
    store_rows<kType>(params, work, weights, warp.sums[stack], shared.q, first_row + 16 * stack);
  }
}

template <class T>
using JobOf = QuantisedJob<T::kColumns, T::kStacks, TileRules>;

template <class T>
__global__ void __launch_bounds__(kThreads, kQuantisedBlocks<T::kColumns>)
    attend_quantised(const __grid_constant__ EngineParams params) {
  auto& shared = gpu::shared_storage<typename JobOf<T>::Storage>();
  if (!plan_job(params, shared.work)) return;
  KeyTiles tiles(shared.work, kBlockKeys);
  JobOf<T>::template run<T::kStacks == 1>(params, shared, [&](auto& step) {
    KeyTile tile{-1};
    if (tiles.next(tile)) narrow_to_mask<kBlockKeys>(params, shared.work, tile);
    if (lane_index() == 0) step = {tile.begin, rules_of<kBlockKeys>(params, shared.work, tile)};
  });
}

// Calls body(Tiling). Two stacks leave no registers for soft caps, floating masks and e4m3 pages.
template <class Body>
void with_tiling(const EngineParams& params, Body&& body) {
  const SequenceMask& mask = params.mask.sequences;
  const bool few_rows = params.mask.kind == Mask::Kind::kSequences &&
                        int64_t{mask.longest_queries} * params.shape.group() <= 64;
  with_tile_columns(greater(params.shape.head_dim, params.shape.value_dim), [&](auto columns) {
    if constexpr (columns.value <= 128) {
      if (!few_rows && mask.block_size != 64 && !params.edits.scales &&
          params.key_dtype == params.dtype)
        return body(Tiling<columns.value, 2>{});
    }
    body(Tiling<columns.value, 1>{});
  });
}

}  // namespace

Schedule schedule_for_mma_sync(const Context& context, const EngineCall& call) {
  const int resident = gpu::device_info(context.device).multiprocessors * kBlocksPerMultiprocessor;
  ScheduleLimits limits = call.limits();
  limits.page_size = 0;  // it reads row by row
  Schedule schedule;
  with_tiling(call, [&]<class T>(T) {
    const int keys = call.quantised.present() ? kBlockKeys : T::kKeys;
    // mma.sync reaches about half the rate of wgmma.
    const float cycles =
        2 * tensor_cycles(T::kRows * kBlocksPerMultiprocessor, keys, 2 * T::kColumns);
    schedule = make_schedule(call.shape, call.mask, {T::kRows, keys, resident, cycles}, limits);
  });
  return schedule;
}

void launch_mma_sync(const Context& context, const EngineCall& call) {
  with_tiling(call, [&]<class T>(T) {
    if (call.quantised.present()) {
      return gpu::launch_chained(
          context, true, attend_quantised<T>,
          {gpu::grid_size(call.schedule.jobs()), kThreads, sizeof(typename JobOf<T>::Storage)},
          call);
    }
    with_half_type(call.dtype, [&](auto type) {
      gpu::launch_chained(
          context, call.needs_preparing(), attend<type.value, T>,
          {gpu::grid_size(call.schedule.jobs()), kThreads, sizeof(typename T::Storage)}, call);
    });
  });
}

}  // namespace skiptile::attention
