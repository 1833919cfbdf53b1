// The two passes over a packed batch's compressed keys, with wgmma and TMA. A block has two
// warpgroups and no producer. Two blocks share a multiprocessor, so while one warpgroup
// exponentiates, another has a product ready.
#include "attention/forward/key_map.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/ptx/tma.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "topk/select/score_passes.cuh"

namespace skiptile::topk {
namespace {

constexpr int kThreads = 2 * ptx::kWarpgroupThreads;
constexpr int kPairs = SelectPlan::kColumns;  // of an item
constexpr int kStages = 3;

// Tiles of one split's keys. The first warp refills the stage before the one that it has just used.
template <int kKeys, int kColumns>
class KeyRing {
 public:
  using Tile = gpu::SwizzledTile<kKeys, kColumns>;

  struct Barriers {
    ptx::Barrier full[kStages];
    ptx::Barrier empty[kStages];
  };

  // The block must synchronise before it uses the ring.
  __device__ KeyRing(Tile* stages, Barriers& barriers, const CUtensorMap& map, int first_row,
                     int kv_head, int keys)
      : stages_(stages),
        barriers_(barriers),
        map_(map),
        first_row_(first_row),
        kv_head_(kv_head),
        tiles_(ceil_div(keys, kKeys)) {
    if (threadIdx.x != 0) return;
    for (int stage = 0; stage < kStages; ++stage) {
      barriers.full[stage].init(1);
      barriers.empty[stage].init(kThreads / gpu::kWarpSize);
    }
    ptx::fence_for_async_reads();
    for (int tile = 0; tile < lesser(kStages - 1, tiles_); ++tile) load(tile, tile);
  }

  // multiply(descriptor) issues the products with a tile, and use(tile) takes their results.
  template <class Multiply, class Use>
  __device__ __forceinline__ void walk(Multiply multiply, Use use) {
    ptx::RingPosition<kStages> reading;
#pragma unroll 1
    for (int tile = 0; tile < tiles_; ++tile, reading.advance()) {
      barriers_.full[reading.stage].wait(reading.parity);
      ptx::wgmma_fence();
      multiply(ptx::MatrixDescriptor(ptx::shared_address(stages_ + reading.stage)));
      ptx::wgmma_commit();
      ptx::wgmma_wait<0>();
      barriers_.empty[reading.stage].arrive_as_warp();
      if (threadIdx.x < gpu::kWarpSize && tile + kStages - 1 < tiles_) {
        const bool wraps = reading.stage == 0;
        const int before = wraps ? kStages - 1 : reading.stage - 1;
        barriers_.empty[before].wait(reading.parity ^ wraps);
        if (ptx::elect_one()) load(tile + kStages - 1, before);
        __syncwarp();
      }
      use(tile);
    }
  }

 private:
  __device__ __forceinline__ void load(int tile, int stage) {
    ptx::Barrier& full = barriers_.full[stage];
    full.arrive_expecting(sizeof(Tile));
#pragma unroll
    for (int panel = 0; panel < kColumns / Tile::kPanelColumns; ++panel) {
      ptx::load_box(ptx::shared_address(stages_ + stage) + panel * Tile::kPanelBytes, map_, full,
                    panel * Tile::kPanelColumns, first_row_ + tile * kKeys, kv_head_, 0);
    }
  }

  Tile* stages_;
  Barriers& barriers_;
  const CUtensorMap& map_;
  int first_row_;
  int kv_head_;
  int tiles_;
};

template <int kRows, int kColumns, class PairOf>
__device__ __forceinline__ void start_queries(gpu::SwizzledTile<kRows, kColumns>& tile,
                                              const SelectParams& params, const Place& place,
                                              PairOf pair_of) {
  engine::load_rows<kThreads, 2>(tile, params.q, kColumns, params.negate_q, threadIdx.x,
                                 [&](int row) { return place.query_row(params, pair_of(row)); });
  ptx::commit_copies();
}

template <int kColumns>
struct SumStorage {
  using Ring = KeyRing<128, kColumns>;
  typename Ring::Tile stages[kStages];  // the queries pass through the last
  typename Ring::Barriers barriers;
};

// Attention without V: a warpgroup keeps 64 pairs in registers. Two blocks share an item's pairs.
template <DType kType, int kColumns>
__global__ void __launch_bounds__(kThreads, 2)
    sum_exponentials(const __grid_constant__ SelectParams params,
                     const __grid_constant__ CUtensorMap map, const int first_item) {
  using Ring = typename SumStorage<kColumns>::Ring;
  using Tile = typename Ring::Tile;
  constexpr int kKeys = 128;
  auto& shared = gpu::shared_storage<SumStorage<kColumns>>();
  const Place place = Place::of(params, first_item, blockIdx.x / 2);
  const engine::Interval keys = place.keys(params, false);
  if (keys.size() <= 0) return;
  const int64_t first_row = params.first_compressed(place.tile.sequence, place.tile.k_length);
  if (first_row < 0) return;
  Ring ring(shared.stages, shared.barriers, map, first_row + keys.begin, place.kv_head,
            keys.size());

  const int block_pair = blockIdx.x % 2 * (kPairs / 2);
  const int warp_row = threadIdx.x / gpu::kWarpSize * 16;
  start_queries(shared.stages[kStages - 1], params, place,
                [&](int row) { return block_pair + row; });
  ptx::wait_for_copies<0>();
  __syncthreads();
  uint32_t queries[kColumns / 4];
  const uint32_t q_at = ptx::shared_address(&shared.stages[kStages - 1]) +
                        Tile::offset(warp_row + lane_index() % 16, lane_index() / 16);
#pragma unroll
  for (int step = 0; step < kColumns / 16; ++step)
    ptx::load_matrices(queries + 4 * step, Tile::along(q_at, step));
  ptx::fence_for_async_reads();
  __syncthreads();

  int seen[2];  // keys of the split
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int token =
        (block_pair + warp_row + engine::row_of_half(half)) >> params.plan.group_shift;
    seen[half] = lesser(params.rules.windows_in(place.tile.first_position + token + 1), keys.end) -
                 keys.begin;
  }
  engine::OnlineSoftmax<kType> softmax;
  float logits[kKeys / 2];
  ring.walk(
      [&](ptx::MatrixDescriptor tile) {
        ptx::wgmma<kType, false, false>(logits, queries, tile.at(0));
#pragma unroll
        for (int step = 1; step < kColumns / 16; ++step) {
          ptx::wgmma<kType, true, false>(logits, queries + 4 * step, tile.at(Tile::along(0, step)));
        }
      },
      [&](int tile) {
        ptx::pin(logits);
        if (__any_sync(gpu::kAllLanes, seen[0] < (tile + 1) * kKeys)) {
          const int first = tile * kKeys + engine::first_column();
          engine::hide_from(logits, {seen[0] - first, seen[1] - first});
        }
        softmax.weigh(logits, params.log2_scale);
      });

  float no_output[4] = {};
  LogSum rows[2];
  softmax.finish(no_output, params.log2_scale, rows);
  if (engine::first_column() != 0) return;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    place.partial_sums[place.split * kPairs + block_pair + warp_row + engine::row_of_half(half)] =
        rows[half].log2();
  }
}

// With a head_dim of 128, two of these fill a multiprocessor's shared memory exactly.
template <int kColumns>
struct ScoreStorage {
  using Ring = KeyRing<64, kColumns>;
  gpu::SwizzledTile<kPairs, kColumns> queries;
  typename Ring::Tile stages[kStages];  // the log-sum-exps pass through the last
  typename Ring::Barriers barriers;
};

// A warpgroup multiplies 64 keys by 128 pairs.
template <DType kType, int kColumns>
__global__ void __launch_bounds__(kThreads, 2)
    sum_shares(const __grid_constant__ SelectParams params, const __grid_constant__ CUtensorMap map,
               const int first_item) {
  using Ring = typename ScoreStorage<kColumns>::Ring;
  using Tile = typename Ring::Tile;
  using QueryTileData = gpu::SwizzledTile<kPairs, kColumns>;
  constexpr int kKeys = 64;
  auto& shared = gpu::shared_storage<ScoreStorage<kColumns>>();
  const Place place = Place::of(params, first_item, blockIdx.x);
  const engine::Interval keys = place.keys(params, true);
  if (keys.size() <= 0) return;
  const int64_t first_row = params.first_compressed(place.tile.sequence, place.tile.k_length);
  if (first_row < 0) return;
  Ring ring(shared.stages, shared.barriers, map, first_row + keys.begin, place.kv_head,
            keys.size());

  start_queries(shared.queries, params, place, [](int row) { return pair_in_column(row); });
  auto* log2_sums = reinterpret_cast<float*>(&shared.stages[kStages - 1]);
  merge_sums(params, place, log2_sums);
  __syncthreads();
  const int group = __shfl_sync(gpu::kAllLanes, threadIdx.x / ptx::kWarpgroupThreads, 0);
  const int first_pair = group * (kPairs / 2) + lane_index() % 4 * kSlots;
  const Shares shares[] = {{log2_sums, first_pair}, {log2_sums, first_pair + 64}};
  ptx::wait_for_copies<0>();
  ptx::fence_for_async_reads();
  __syncthreads();

  const ptx::MatrixDescriptor queries(ptx::shared_address(&shared.queries) +
                                      group * (kPairs / 2) * Tile::kRowBytes);
  const int first_key = keys.begin + threadIdx.x / gpu::kWarpSize % 4 * 16;
  // A loop for each size of group, because one for all would spill what each keeps in registers.
  with_token_slots(params.plan, [&](auto heads) {
    float logits[4 * kSlots];
    ring.walk(
        [&](ptx::MatrixDescriptor tile) {
          ptx::wgmma<kType, false>(logits, tile.at(0), queries.at(0));
#pragma unroll
          for (int step = 1; step < kColumns / 16; ++step) {
            ptx::wgmma<kType, true>(logits, tile.at(Tile::along(0, step)),
                                    queries.at(QueryTileData::along(0, step)));
          }
        },
        [&](int tile) {
          ptx::pin(logits);
          const int key = first_key + tile * kKeys;
          shares[0].store<heads.value>(params, place, key, logits);
          shares[1].store<heads.value>(params, place, key, logits + 2 * kSlots);
        });
  });
}

template <int kColumns>
bool try_columns(const Context& context, const SelectParams& params, int first_item, int items) {
  engine::Shape shape = params.shape;
  shape.keys = static_cast<int>(params.compressed_rows);
  CUtensorMap wide;
  CUtensorMap narrow;
  if (!engine::make_key_map(params.compressed, shape, 128, wide) ||
      !engine::make_key_map(params.compressed, shape, 64, narrow)) {
    return false;
  }
  const int64_t blocks = int64_t{items} * params.plan.splits;
  with_half_type(params.dtype, [&](auto type) {
    gpu::launch(context, sum_exponentials<type.value, kColumns>,
                {gpu::grid_size(2 * blocks), kThreads, sizeof(SumStorage<kColumns>)}, params, wide,
                first_item);
    gpu::launch(context, sum_shares<type.value, kColumns>,
                {gpu::grid_size(blocks), kThreads, sizeof(ScoreStorage<kColumns>)}, params, narrow,
                first_item);
  });
  return true;
}

}  // namespace

bool try_hopper_passes(const Context& context, const SelectParams& params, int first_item,
                       int items) {
  if (!gpu::use_hopper(context.device) || params.paged || params.compressed_rows > kMaxInt32) {
    return false;
  }
  if (params.shape.head_dim == 128) return try_columns<128>(context, params, first_item, items);
  return params.shape.head_dim == 64 && try_columns<64>(context, params, first_item, items);
}

}  // namespace skiptile::topk
