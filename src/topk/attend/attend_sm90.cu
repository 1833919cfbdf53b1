// Hopper's kernel for a packed batch. A block draws job after job, and has three warpgroups of
// consumers.
#include "attention/forward/key_map.cuh"
#include "topk/attend/group_consumer.cuh"
#include "topk/attend/piece_loader.cuh"

namespace skiptile::topk {
namespace {

using ptx::kWarpgroupThreads;

constexpr int kConsumerThreads = AttendPlan::kWarpgroupPairs / 16 * gpu::kWarpSize;
// The producers make up a warpgroup. One warp alone issues copies more slowly than L2 serves them.
constexpr int kLoaders = 2;
constexpr int kListers = 2;
constexpr int kDozeNanoseconds = 300;
constexpr int kConsumerRegisters = 152;
constexpr int kProducerRegisters = 56;

using JobPosition = ptx::RingPosition<kJobSlots>;

template <int kColumns>
__device__ __forceinline__ Block<kColumns> block_at(const AttendParams& params,
                                                    const Loading& loading, JobPosition slot) {
  Header& header = gpu::shared_storage<Header>();
  return {params, loading, header, header.jobs[slot.stage],
          static_cast<int>(slot.stage) * params.plan.tile_rows};
}

// False for the job without rows that ends the block.
__device__ __forceinline__ bool await_job(Job& job, JobPosition slot) {
  job.drawn.wait(slot.parity);
  return gpu::uniform(job.tile.rows) > 0;
}

// By one lane.
__device__ __forceinline__ void draw_job(const AttendParams& params, Job& job) {
  const int items = params.plan.slots * params.shape.kv_heads;
  job.tile.rows = 0;
  job.split = 0;
  for (int item; job.tile.rows == 0 && (item = atomicAdd(params.next_job, 1)) < items;) {
    job.tile = tile_of_item(params, item);
    job.kv_head = item / params.plan.slots;
    job.is_late = items - item < 2 * gridDim.x;
  }
}

// These warps work one job ahead. Near the end that would take a job from an idle block.
template <int kColumns>
__device__ __forceinline__ void list_jobs(const AttendParams& params, const Loading& loading,
                                          int warp) {
  const int thread = warp * gpu::kWarpSize + lane_index();
  for (JobPosition slot;; slot.advance()) {
    const Block<kColumns> block = block_at<kColumns>(params, loading, slot);
    Job& job = block.job;
    const QueryTile& tile = job.tile;
    if (warp == 0) {
      job.loaded.doze_until<kDozeNanoseconds>(slot.parity ^ 1);
      job.done.doze_until<kDozeNanoseconds>(slot.parity ^ 1);
      if (lane_index() == 0) draw_job(params, job);
      job.drawn.arrive_as_warp();
    }
    ptx::named_barrier_sync(1, kListers * gpu::kWarpSize);
    if (gpu::uniform(tile.rows) == 0) return;
    if (thread < tile.rows) prefetch_list(params.lists, job.kv_head, tile.first_row + thread);
#pragma unroll 1
    for (int index = thread; index < 2 * AttendPlan::kWarpgroupPairs;
         index += kListers * gpu::kWarpSize) {
      prefetch_own_rows(params, tile, job.kv_head, index);
    }
    read_lists(block, tile, job.kv_head, warp, kListers);
    job.listed.arrive();
    if (warp == 0 && job.is_late) job.loaded.doze_until<kDozeNanoseconds>(slot.parity);
  }
}

template <int kColumns>
__device__ __forceinline__ void load_pieces(const Block<kColumns>& block, int loader,
                                            const Casting& casting, ptx::RingPosition<>& ring) {
  const int k_begin = gpu::uniform(static_cast<int>(block.job.tile.k_begin));
  const int k_length = gpu::uniform(block.job.tile.k_length);
  const int kv_head = gpu::uniform(block.job.kv_head);
  feed_ring<kLoaders>(block, loader, ring, casting, [&](PieceInfo piece, int key, int /*key_end*/) {
    ptx::Barrier& full = block.header.full[ring.stage];
    if (key + kPieceKeys > k_length) {  // what follows the sequence may be NaN
      if (lane_index() == 0) block.header.pieces[ring.stage] = piece;
#pragma unroll 1
      for (int operand = 0; operand < 2; ++operand) {
        engine::load_tile<gpu::kWarpSize, 1>(
            block.stage(ring.stage).operands[operand],
            {operand == 0 ? block.params.k : block.params.v, 0, kv_head, kColumns}, lane_index(),
            [&](int row) { return key + row < k_length ? k_begin + key + row : -1; });
      }
      ptx::commit_copies();
      ptx::wait_for_copies<0>();
      ptx::fence_for_async_reads();
      full.arrive_as_warp();
    } else if (ptx::elect_one()) {
      block.header.pieces[ring.stage] = piece;
      full.arrive_expecting(sizeof(Stage<kColumns>));
#pragma unroll
      for (int operand = 0; operand < 2; ++operand) {
        ptx::load_box(ptx::shared_address(&block.stage(ring.stage).operands[operand]),
                      block.loading.maps[operand], full, 0, k_begin + key, 0, kv_head);
      }
    }
  });
}

template <int kColumns>
__device__ __forceinline__ void load_jobs(const AttendParams& params, const Loading& loading,
                                          int loader) {
  const Casting casting(params.plan);
  ptx::RingPosition<> ring;
  for (JobPosition slot;; slot.advance()) {
    const Block<kColumns> block = block_at<kColumns>(params, loading, slot);
    if (!await_job(block.job, slot)) return;
    block.job.listed.wait(slot.parity);
    load_pieces(block, loader, casting, ring);
    block.job.loaded.arrive();
  }
}

template <DType kType, int kColumns>
__device__ __forceinline__ void consume_jobs(const AttendParams& params, const Loading& loading) {
  ptx::RingPosition<> ring;
  for (JobPosition slot;; slot.advance()) {
    const Block<kColumns> block = block_at<kColumns>(params, loading, slot);
    if (!await_job(block.job, slot)) return;
    GroupConsumer<kType, kColumns>(block, ring).run();
    block.job.done.arrive();
  }
}

template <DType kType, int kColumns>
__global__ void __launch_bounds__(kConsumerThreads + kWarpgroupThreads, 1)
    gather_blocks(const __grid_constant__ AttendParams params,
                  const __grid_constant__ Loading loading) {
  Header& header = gpu::shared_storage<Header>();
  const int consumers = params.plan.warps - 1;
  if (threadIdx.x < loading.stages) {
    header.full[threadIdx.x].init(1);
    header.empty[threadIdx.x].init(consumers * gpu::kWarpSize);
    ptx::fence_for_async_reads();
  }
  if (threadIdx.x < kJobSlots) {
    Job& job = header.jobs[threadIdx.x];
    job.drawn.init(1);
    job.listed.init(kListers * gpu::kWarpSize);
    job.loaded.init(kLoaders * gpu::kWarpSize);
    job.done.init(consumers * gpu::kWarpSize);
  }
  __syncthreads();
  const int warp = gpu::warp_index();
  const int producer = warp - kConsumerThreads / gpu::kWarpSize;
  if (producer >= 0) {
    ptx::release_registers<kProducerRegisters>();
    if (producer < kLoaders) return load_jobs<kColumns>(params, loading, producer);
    list_jobs<kColumns>(params, loading, producer - kLoaders);
  } else {
    ptx::claim_registers<kConsumerRegisters>();
    if (warp < consumers) consume_jobs<kType, kColumns>(params, loading);
  }
}

// Its coordinates are (channel, token, panel, head), so that one copy takes a whole piece.
bool map_pieces(const Heads& tensor, const engine::Shape& shape, CUtensorMap& map) {
  const int panels = shape.head_dim / 64;
  return engine::map_heads(tensor, {64, shape.keys, panels, shape.kv_heads},
                           {tensor.token_stride, 64, tensor.head_stride}, kPieceKeys, panels, map);
}

template <int kColumns>
bool try_gather(const Context& context, AttendParams params) {
  params.plan = AttendPlan::for_warpgroups(params);
  Loading loading{};
  if (!map_pieces(params.k, params.shape, loading.maps[0]) ||
      !map_pieces(params.v, params.shape, loading.maps[1])) {
    return false;
  }
  const int64_t items = int64_t{params.plan.slots} * params.shape.kv_heads;
  const int multiprocessors = gpu::device_info(context.device).multiprocessors;
  const gpu::LaunchShape shape{lesser<unsigned>(gpu::grid_size(items), multiprocessors),
                               kConsumerThreads + kWarpgroupThreads,
                               size_ring<kColumns>(context, params, kJobSlots, loading)};
  gpu::check_cuda(cudaMemsetAsync(params.next_job, 0, sizeof(int), gpu::stream_of(context)));
  with_half_type(params.dtype, [&](auto type) {
    gpu::launch(context, gather_blocks<type.value, kColumns>, shape, params, loading);
  });
  return true;
}

}  // namespace

bool try_hopper_gather(const Context& context, const AttendParams& params) {
  const AttendPlan& plan = params.plan;
  if (!gpu::use_hopper(context.device) || params.paged || plan.alone || plan.splits > 1 ||
      params.branch == Branch::kCompressed || params.longest_q < plan.tile_rows ||
      !params.q.vector_rows || !params.out.vector_rows) {
    return false;
  }
  if (params.shape.head_dim == 64) return try_gather<64>(context, params);
  return params.shape.head_dim == 128 && try_gather<128>(context, params);
}

}  // namespace skiptile::topk
