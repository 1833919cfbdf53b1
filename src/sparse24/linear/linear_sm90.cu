// linear on Hopper. A few threads feed a ring of chunks by TMA, and each consumer warpgroup
// multiplies its bands with wgmma. docs/architecture.md says why.
#include "cuda/tensor_map.cuh"
#include "cuda/warp.cuh"
#include "sparse24/linear/consumer.cuh"
#include "sparse24/linear/epilogue.cuh"

namespace skiptile::sparse24 {
namespace {

template <class T>
__device__ __forceinline__ void consume_one_tile(const Block<T>& block, int group) {
  const TileOrigin origin = block.origin(block.first_job());
  static_assert(T::kOwnBands == 1);
  const int warp_row = origin.band * GpuLayout::kRows + threadIdx.x / gpu::kWarpSize * 16;
  const int row = warp_row + threadIdx.x % gpu::kWarpSize / 4;
  const RowTerms terms[] = {block.params.row_terms(row), block.params.row_terms(row + 8)};
  typename T::Sums sums;
  Consumer<T>(block, group).multiply_tile(sums);
  add_splits(block, origin, warp_row, terms, sums[0]);
}

template <class T>
__device__ __forceinline__ void consume_tiles(const Block<T>& block, const CUtensorMap& out,
                                              int group) {
  Consumer<T> consumer(block, group);
  block.for_tiles([&](TileOrigin origin) {
    if constexpr (T::kFp8) fetch_token_scales(block, origin, group);
    typename T::Sums sums;
    consumer.multiply_tile(sums);
    if (block.params.out.dtype == DType::kBFloat16) {
      send_tile<T, DType::kBFloat16>(block, out, origin, group, sums);
    } else {
      send_tile<T, DType::kFloat16>(block, out, origin, group, sums);
    }
  });
  ptx::wait_for_store_reads();
}

template <class T>
__global__ void __launch_bounds__(T::kThreads, 1)
    multiply_sparse(const __grid_constant__ LinearParams params,
                    const __grid_constant__ LinearMaps maps,
                    const __grid_constant__ Schedule schedule) {
  const Block<T> block(params, schedule);
  const int warp = gpu::warp_index();
  if (threadIdx.x < schedule.stages) {
    block.barriers.full[threadIdx.x].init(1);
    block.barriers.empty[threadIdx.x].init(4 * T::kConsumers * schedule.team_blocks);
  }
  if (warp == 4 * T::kConsumers && ptx::elect_one()) {
    block.barriers.drained.init(4 * T::kConsumers * schedule.splits);
    block.barriers.delivered.init(1);
    ptx::prefetch_map(maps.x);
    if (schedule.team_tokens > 1) ptx::prefetch_map(maps.last_x);
    prefetch_weights(block);
  }
  __syncthreads();
  if (schedule.cluster_blocks() > 1) ptx::meet_cluster();
  gpu::await_previous_kernel();

  // A team ends in a meeting, because teammates reach into a block until then.
  if (warp >= 4 * T::kConsumers) {
    if constexpr (T::kPersistent) ptx::release_registers<40>();
    const int feeder = warp - 4 * T::kConsumers;
    if (feeder < T::kFeeders && ptx::elect_one()) feed_ring(block, maps, feeder);
    __syncwarp();
    if constexpr (T::kPersistent) ptx::meet_cluster();
  } else {
    if constexpr (T::kPersistent) ptx::claim_registers<232>();
    if constexpr (T::kPersistent) {
      consume_tiles(block, maps.out, warp / 4);
      __syncwarp();
      ptx::meet_cluster();
    } else {
      consume_one_tile(block, warp / 4);
    }
  }
}

CUtensorMap map_of(const Matrix& matrix, int tokens, int64_t row_bytes, int box_tokens) {
  const int64_t stride = matrix.row_stride * size_of(matrix.dtype) / 2;
  return gpu::make_tensor_map({matrix.data, {row_bytes / 2, tokens, 1, 1}, {stride}}, box_tokens)
      .value();
}

template <class T>
void launch_tiling(const Context& context, const LinearParams& params, const Plan& plan) {
  const int shared_bytes = gpu::device_info(context.device).max_shared_bytes;
  const int room = plan.leaves_room ? shared_bytes / 2 - 1024 : shared_bytes;
  Schedule schedule = plan.schedule;
  schedule.stages = lesser((room - T::kRingOffset) / T::kStageBytes, int{RingBarriers::kMaxStages});
  LinearMaps maps;
  const auto map_of_x = [&](int box_tokens) {
    return map_of(params.x, params.tokens,
                  padded_row_bytes(params.weight.columns, size_of(T::kType)), box_tokens);
  };
  maps.last_x = maps.x = map_of_x(lesser(params.tokens, T::kTokens));
  if (params.tokens > T::kTokens && params.tokens % T::kTokens != 0) {
    maps.last_x = map_of_x(params.tokens % T::kTokens);
  }
  if constexpr (T::kPersistent) {
    maps.out = map_of(params.out, params.tokens, 2LL * params.weight.rows, T::kOutgoingTokens);
  }
  const size_t bytes =
      T::kRingOffset + greater(schedule.stages * T::kStageBytes, int{T::kSumBytes});
  gpu::allow_shared_bytes(context, multiply_sparse<T>, bytes);
  const gpu::HopperLaunch launch(context, {gpu::grid_size(plan.blocks), T::kThreads, bytes}, true,
                                 schedule.cluster_blocks());
  gpu::check_cuda(cudaLaunchKernelEx(launch.config(), multiply_sparse<T>, params, maps, schedule));
}

template <DType kType, size_t kIndex = 0>
void launch_plan(const Context& context, const LinearParams& params, const Plan& plan) {
  constexpr std::span<const Tile> kTiles = tiles_for(kType);
  if constexpr (kIndex < kTiles.size()) {
    if (plan.tile != kIndex) return launch_plan<kType, kIndex + 1>(context, params, plan);
    launch_tiling<Tiling<kType, kTiles[kIndex].shape>>(context, params, plan);
  }
}

}  // namespace

void launch_hopper_linear(const Context& context, const LinearParams& params) {
  const Plan plan = plan_linear(params, gpu::device_info(context.device).multiprocessors);
  if (params.weight.dtype == DType::kFloat8E4M3) {
    return launch_plan<DType::kFloat8E4M3>(context, params, plan);
  }
  with_half_type(params.weight.dtype,
                 [&](auto type) { launch_plan<type.value>(context, params, plan); });
}

}  // namespace skiptile::sparse24
