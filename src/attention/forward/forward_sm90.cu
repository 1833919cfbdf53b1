// The engine on Hopper. Blocks are persistent, and their warps have roles:
//   the planner draws the next tile of queries, plans its keys and gathers its rows of q;
//   two loaders walk the key tiles and feed rings of K and V by TMA;
//   each consumer warpgroup attends with 64 of the queries.
// docs/attention.md says why.
#include "attention/forward/key_map.cuh"
#include "attention/forward/tile_io.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/ptx/tma.cuh"
#include "cuda/ptx/wgmma.cuh"

namespace skiptile::attention {
namespace {

using ptx::Barrier;
using ptx::kWarpgroupThreads;

template <int kHeadDim_, int kConsumers_, int kKeys_, int kStages_, bool kQInRegisters_>
struct Tiling {
  static constexpr int kHeadDim = kHeadDim_;
  static constexpr int kConsumers = kConsumers_;
  static constexpr int kKeys = kKeys_;
  static constexpr int kStages = kStages_;
  static constexpr bool kQInRegisters = kQInRegisters_;
  static constexpr bool kTakeTurns = kConsumers > 1;

  static constexpr int kQueries = 64 * kConsumers;
  static constexpr int kConsumerWarps = 4 * kConsumers;
  static constexpr int kThreads = (kConsumers + 1) * kWarpgroupThreads;
  static constexpr int kBlocksPerMultiprocessor = kConsumers == 1 ? 2 : 1;
  static constexpr int kProducerRegisters = kConsumers == 3 ? 32 : 40;
  static constexpr int kConsumerRegisters = kConsumers == 3 ? 160 : kConsumers == 2 ? 232 : 216;

  using QueryTileData = gpu::SwizzledTile<kQueries, kHeadDim>;
  using KeyTileData = gpu::SwizzledTile<kKeys, kHeadDim>;
};

enum Operand { kK, kV };

struct TensorMaps {
  CUtensorMap maps[2][2];  // [placed][operand]
};

// One tile of queries on its way through a block. There are two, so the next is ready in time.
struct Job {
  Work work;
  int key_tiles;  // -1 ends the block
  Barrier planned;
  Barrier gathered;
  Barrier done;
};

template <class T>
struct Storage {
  typename T::QueryTileData q[2];
  typename T::KeyTileData rings[2][T::kStages];  // [operand]
  Window windows[T::kStages];                    // of the tiles of K
  bool partial[T::kStages];
  Barrier full[2][T::kStages];
  Barrier empty[2][T::kStages];
  Job jobs[2];

  __device__ void init_barriers() {
    for (Job& job : jobs) {
      job.planned.init(1);
      job.gathered.init(gpu::kWarpSize);
      job.done.init(T::kConsumerWarps + 2);
    }
    for (int ring = 0; ring < 2 * T::kStages; ++ring) {
      full[ring % 2][ring / 2].init(1);
      empty[ring % 2][ring / 2].init(T::kConsumerWarps);
    }
    ptx::fence_for_async_reads();
  }
};

__device__ __forceinline__ void await_copies_for_wgmma() {
  ptx::commit_copies();
  ptx::wait_for_copies<0>();
  ptx::fence_for_async_reads();
}

template <class T>
__device__ __forceinline__ void plan_jobs(const EngineParams& params, int work_count,
                                          Storage<T>& shared) {
  bool first = true;
  for (ptx::RingPosition<2> slot;; slot.advance(), first = false) {
    Job& job = shared.jobs[slot.stage];
    job.done.wait(slot.parity ^ 1);
    int index = blockIdx.x;
    if (lane_index() == 0) {
      if (!first) index = gridDim.x + atomicAdd(params.next_work, 1);
      if (index < work_count)
        params.mask.plan(params.shape, {T::kQueries, T::kKeys}, index, job.work);
    }
    const bool finished = __shfl_sync(gpu::kAllLanes, index, 0) >= work_count;
    __syncwarp();
    const int key_tiles = finished ? -1 : KeyTiles(job.work, T::kKeys).count();
    if (lane_index() == 0) job.key_tiles = key_tiles;
    job.planned.arrive_as_warp();
    if (finished) return;

    const Work& work = job.work;
    load_tile<gpu::kWarpSize, 1>(shared.q[slot.stage],
                                 {params.q, work.batch, work.head, T::kHeadDim, params.negate_q},
                                 lane_index(), [&](int row) { return params.token_of(work, row); });
    await_copies_for_wgmma();
    job.gathered.arrive();
  }
}

template <class T>
__device__ __forceinline__ void feed_ring(const EngineParams& params, const TensorMaps& tensors,
                                          int operand, Storage<T>& shared) {
  using Data = typename T::KeyTileData;
  ptx::RingPosition<T::kStages> ring;
  for (ptx::RingPosition<2> slot;; slot.advance()) {
    Job& job = shared.jobs[slot.stage];
    job.planned.wait(slot.parity);
    if (job.key_tiles < 0) return;
    const Work& work = job.work;
    KeyTiles tiles(work, T::kKeys);
    for (KeyTile tile; tiles.next(tile); ring.advance()) {
      shared.empty[operand][ring.stage].wait(ring.parity ^ 1);
      const Interval real = tile.window.keys;
      if (operand == kV && params.mask.kind == Mask::Kind::kSegments && real.begin > 0 &&
          tile.begin + real.begin > 0) {
        // The tile hangs over another sequence, whose NaN must not reach this one.
        load_tile<gpu::kWarpSize, 1>(
            shared.rings[kV][ring.stage], {params.v, 0, work.kv_head, T::kHeadDim}, lane_index(),
            [&](int row) { return row < real.begin ? -1 : tile.begin + row; });
        await_copies_for_wgmma();
        shared.full[kV][ring.stage].arrive_as_warp();
      } else if (lane_index() == 0) {
        if (operand == kK) {
          shared.windows[ring.stage] = tile.window;
          shared.partial[ring.stage] = !tile.window.covers({T::kQueries, T::kKeys});
        }
        Barrier& full = shared.full[operand][ring.stage];
        full.arrive_expecting(sizeof(Data));
        const uint32_t to = ptx::shared_address(&shared.rings[operand][ring.stage]);
#pragma unroll
        for (int panel = 0; panel < T::kHeadDim / Data::kPanelColumns; ++panel) {
          ptx::load_box(to + panel * Data::kPanelBytes, tensors.maps[work.placed][operand], full,
                        panel * Data::kPanelColumns, tile.begin, work.kv_head, work.batch);
        }
      }
      __syncwarp();
    }
    job.done.arrive_as_warp();
  }
}

template <DType kType, class T>
class Consumer {
 public:
  __device__ Consumer(const EngineParams& params, Storage<T>& shared, int group)
      : params_(params), shared_(shared), group_(group) {}

  __device__ __forceinline__ void run() {
    if (group_ == T::kConsumers - 1) pass_turn();
    for (ptx::RingPosition<2> slot;; slot.advance()) {
      Job& job = shared_.jobs[slot.stage];
      job.planned.wait(slot.parity);
      const int key_tiles = __shfl_sync(gpu::kAllLanes, job.key_tiles, 0);
      if (key_tiles < 0) return;
      job.gathered.wait(slot.parity);

      OnlineSoftmax softmax;
      float sums[T::kHeadDim / 2] = {};
      if (key_tiles > 0) attend(shared_.q[slot.stage], key_tiles, softmax, sums);
      store_rows<kType>(params_, job.work, softmax, sums, shared_.q[slot.stage], first_row());
      job.done.arrive_as_warp();
    }
  }

 private:
  using QueryTileData = typename T::QueryTileData;
  using KeyTileData = typename T::KeyTileData;
  using Logits = float[T::kKeys / 2];
  using Weights = uint32_t[T::kKeys / 4];
  using Sums = float[T::kHeadDim / 2];
  static constexpr int kSteps = T::kHeadDim / 16;

  // Each turn issues the product with this tile's K and the last tile's V. The softmax of the first
  // then overlaps the second, and the other warpgroups' turns.
  __device__ __forceinline__ void attend(const QueryTileData& q, int key_tiles,
                                         OnlineSoftmax& softmax, Sums& sums) {
    if constexpr (T::kQInRegisters) {
      const uint32_t at =
          ptx::shared_address(&q) + q.offset(first_row() + lane_index() % 16, lane_index() / 16);
#pragma unroll
      for (int step = 0; step < kSteps; ++step)
        ptx::load_matrices(q_parts_ + 4 * step, q.along(at, step));
    }
    Logits logits;
    Weights weights;
    shared_.full[kK][k_.stage].wait(k_.parity);
    multiply_keys(q, logits);
    weigh<0>(logits, softmax);
    pack_weights<kType>(logits, weights);
    if (key_tiles > 1) shared_.full[kK][k_.stage].wait(k_.parity);

#pragma unroll 1
    for (int tile = 1; tile < key_tiles; ++tile) {
      await_turn();
      multiply_keys(q, logits);
      multiply_values(weights, sums);
      pass_turn();
      const bool moved = weigh<1>(logits, softmax);
      // Waiting here also keeps ptxas from moving the wait for V's product above the exponentials.
      if (tile + 1 < key_tiles) shared_.full[kK][k_.stage].wait(k_.parity);
      finish_values(weights, sums);
      if (moved) softmax.rescale(sums);
      pack_weights<kType>(logits, weights);
    }
    multiply_values(weights, sums);
    finish_values(weights, sums);
  }

  __device__ __forceinline__ void multiply_keys(const QueryTileData& q, Logits& logits) {
    const ptx::MatrixDescriptor queries(ptx::shared_address(&q) + 64 * group_ * q.kRowBytes);
    const ptx::MatrixDescriptor keys(ptx::shared_address(&shared_.rings[kK][k_.stage]));
    const auto issue = [&](int step, auto accumulate) {
      const uint64_t b = keys.at(KeyTileData::along(0, step));
      if constexpr (T::kQInRegisters) {
        ptx::wgmma<kType, accumulate.value, false>(logits, q_parts_ + 4 * step, b);
      } else {
        ptx::wgmma<kType, accumulate.value>(logits, queries.at(QueryTileData::along(0, step)), b);
      }
    };
    ptx::wgmma_fence();
    issue(0, std::false_type{});
#pragma unroll
    for (int step = 1; step < kSteps; ++step) issue(step, std::true_type{});
    ptx::wgmma_commit();
  }

  // Waits for the logits, with kPending later products still in flight.
  template <int kPending>
  __device__ __forceinline__ bool weigh(Logits& logits, OnlineSoftmax& softmax) {
    const bool partial = shared_.partial[k_.stage];
    ptx::wgmma_wait<kPending>();
    ptx::pin(logits);
    if (partial) hide_outside(logits, Window(shared_.windows[k_.stage]), first_row());
    shared_.empty[kK][k_.stage].arrive_as_warp();
    k_.advance();
    const bool moved = softmax.weigh(logits, params_.log2_scale);
    ptx::pin(logits);
    return moved;
  }

  __device__ __forceinline__ void multiply_values(Weights& weights, Sums& sums) {
    shared_.full[kV][v_.stage].wait(v_.parity);
    const ptx::MatrixDescriptor values(ptx::shared_address(&shared_.rings[kV][v_.stage]),
                                       KeyTileData::kPanelBytes);
    ptx::pin(weights);
    ptx::pin(sums);
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < T::kKeys / 16; ++step) {
      ptx::wgmma<kType, true, true>(sums, weights + 4 * step,
                                    values.at(16 * step * KeyTileData::kRowBytes));
    }
    ptx::wgmma_commit();
  }

  __device__ __forceinline__ void finish_values(Weights& weights, Sums& sums) {
    ptx::wgmma_wait<0>();
    ptx::pin(weights);
    ptx::pin(sums);
    shared_.empty[kV][v_.stage].arrive_as_warp();
    v_.advance();
  }

  // Named barrier 1 + g joins warpgroup g with the one whose turn comes before.
  __device__ __forceinline__ void await_turn() const {
    if constexpr (T::kTakeTurns) ptx::named_barrier_sync(1 + group_, 2 * kWarpgroupThreads);
  }
  __device__ __forceinline__ void pass_turn() const {
    const int next = group_ + 1 == T::kConsumers ? 0 : group_ + 1;
    if constexpr (T::kTakeTurns) ptx::named_barrier_arrive(1 + next, 2 * kWarpgroupThreads);
  }

  __device__ __forceinline__ static int first_row() {
    return (threadIdx.x - kWarpgroupThreads) / gpu::kWarpSize * 16;
  }

  const EngineParams& params_;
  Storage<T>& shared_;
  const int group_;
  ptx::RingPosition<T::kStages> k_;
  ptx::RingPosition<T::kStages> v_;
  uint32_t q_parts_[4 * kSteps];
};

template <DType kType, class T>
__global__ void __launch_bounds__(T::kThreads, T::kBlocksPerMultiprocessor)
    attend(const __grid_constant__ EngineParams params, const __grid_constant__ TensorMaps tensors,
           const int work_count) {
  // The shuffle hides where the address comes from, or ptxas would derive it anew in every turn.
  const uint32_t address = ptx::shared_address(&gpu::shared_storage<Storage<T>>());
  auto& shared =
      *static_cast<Storage<T>*>(__cvta_shared_to_generic(__shfl_sync(gpu::kAllLanes, address, 0)));
  if (threadIdx.x == 0) shared.init_barriers();
  __syncthreads();
  // The shuffle tells the compiler that a warp agrees on it.
  const int warp = __shfl_sync(gpu::kAllLanes, threadIdx.x / gpu::kWarpSize, 0);
  if (warp < 4) {
    ptx::release_registers<T::kProducerRegisters>();
    if (warp == 0) {
      plan_jobs(params, work_count, shared);
    } else if (warp < 3) {
      feed_ring(params, tensors, warp - 1, shared);
    }
  } else {
    ptx::claim_registers<T::kConsumerRegisters>();
    Consumer<kType, T>(params, shared, warp / 4 - 1).run();
  }
}

template <class T>
bool try_tiling(const Context& context, const EngineParams& params) {
  TensorMaps tensors{};
  const Heads* operands[2][2] = {{&params.k, &params.v}, {&params.placed_k, &params.placed_v}};
  for (int placed = 0; placed <= (params.mask.kind == Mask::Kind::kBand); ++placed) {
    for (const int operand : {kK, kV}) {
      CUtensorMap& map = tensors.maps[placed][operand];
      if (!make_key_map(*operands[placed][operand], params.shape, T::kKeys, map)) return false;
    }
  }
  const int work_count = params.mask.work_count(params.shape, {T::kQueries, T::kKeys});
  const int resident =
      gpu::device_info(context.device).multiprocessors * T::kBlocksPerMultiprocessor;
  gpu::check_cuda(cudaMemsetAsync(params.next_work, 0, sizeof(int), gpu::stream_of(context)));
  with_half_type(params.dtype, [&](auto type) {
    gpu::launch(context, attend<type.value, T>,
                {gpu::grid_size(lesser(work_count, resident)), T::kThreads, sizeof(Storage<T>)},
                params, tensors, work_count);
  });
  return true;
}

}  // namespace

bool try_hopper(const Context& context, const EngineParams& params) {
  const int fixed = params.mask.fixed_tile();
  const bool short_tiles = fixed == 64 || (fixed == 0 && params.shape.queries <= 64);
  if (params.shape.head_dim == 128) {
    return short_tiles    ? try_tiling<Tiling<128, 1, 64, 2, true>>(context, params)
           : fixed == 128 ? try_tiling<Tiling<128, 2, 128, 2, true>>(context, params)
                          : try_tiling<Tiling<128, 3, 64, 3, false>>(context, params);
  }
  if (params.shape.head_dim == 64) {
    return short_tiles    ? try_tiling<Tiling<64, 1, 64, 4, true>>(context, params)
           : fixed == 128 ? try_tiling<Tiling<64, 2, 128, 4, true>>(context, params)
                          : try_tiling<Tiling<64, 3, 128, 4, false>>(context, params);
  }
  return false;
}

}  // namespace skiptile::attention
