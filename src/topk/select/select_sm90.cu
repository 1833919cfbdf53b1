// The passes over a packed batch's keys, with wgmma and TMA. There is no producer. Four warpgroups
// share a multiprocessor, so while one exponentiates, another has a product ready.
#include "attention/forward/key_map.cuh"
#include "cuda/ptx/mma.cuh"
#include "topk/select/key_ring.cuh"
#include "topk/select/score_passes.cuh"

namespace skiptile::topk {
namespace {

constexpr int kPairs = SelectPlan::kColumns;  // of an item
constexpr int kRowKeys = SelectPlan::kWideTileKeys;
constexpr int kRowThreads = 4 * ptx::kWarpgroupThreads;
constexpr int kColumnKeys = SelectPlan::kTileKeys;
constexpr int kColumnThreads = 2 * ptx::kWarpgroupThreads;

using RowLogits = float[kRowKeys / 2];

template <int kThreads, int kColumns, class PairOf>
__device__ __forceinline__ void start_queries(gpu::SwizzledTile<kPairs, kColumns>& tile,
                                              const SelectParams& params, const Place& place,
                                              PairOf pair_of) {
  engine::load_rows<kThreads, 2>(tile, params.q, kColumns, params.negate_q, threadIdx.x,
                                 [&](int row) { return place.query_row(params, pair_of(row)); });
  ptx::commit_copies();
}

__device__ __forceinline__ int pair_in_row(int half) {
  return threadIdx.x / gpu::kWarpSize * 16 + engine::row_of_half(half);
}

// The first pass: attention without V.
struct SumOfExponentials {
  static constexpr Pass kPass = Pass::kSums;
  engine::OnlineSoftmax<DType::kBFloat16> softmax;  // no weight is rounded, so any range will do

  __device__ SumOfExponentials(const SelectParams&, const Place&) {}

  __device__ __forceinline__ void take(const SelectParams& params, int, RowLogits& logits) {
    softmax.weigh(logits, params.log2_scale);
  }

  __device__ __forceinline__ void finish(const SelectParams& params, const Place& place) {
    float no_output[4] = {};
    LogSum rows[2];
    softmax.finish(no_output, params.log2_scale, rows);
    if (engine::first_column() != 0) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      place.partial_sums[place.split * kPairs + pair_in_row(half)] = rows[half].log2();
    }
  }
};

// An indexer's highest logit among each 64 or 128 keys. Of the four lanes that share two rows,
// each ends with one row and one half of the tile.
struct HighestLogits {
  static constexpr Pass kPass = Pass::kShares;
  float* scores = nullptr;

  __device__ HighestLogits(const SelectParams& params, const Place& place) {
    const SelectPlan& plan = params.plan;
    const int token = pair_in_row(lane_index() % 2) >> plan.group_shift;
    const int list = pair_in_row(lane_index() % 2) - (token << plan.group_shift);
    if (token < place.tile.rows && list < plan.lists) {
      scores = place.scores + (token * plan.lists + list) * plan.row_floats();
    }
  }

  __device__ __forceinline__ void take(const SelectParams& params, int key, RowLogits& logits) {
    constexpr int kPart = kRowKeys / 4;  // of the values
    const auto trade = [](bool keeps_second, float first, float second, int distance) {
      const float theirs = __shfl_xor_sync(gpu::kAllLanes, keeps_second ? first : second, distance);
      return max_keeping_nan(keeps_second ? second : first, theirs);
    };
    float parts[2];
#pragma unroll
    for (int part = 0; part < 2; ++part) {
      float rows[2] = {-kInfinity, -kInfinity};
#pragma unroll
      for (int value = 0; value < kPart; ++value) {
        float& row = rows[engine::half_of(value)];
        row = max_keeping_nan(row, logits[part * kPart + value]);
      }
      parts[part] = trade(lane_index() % 2 != 0, rows[0], rows[1], 1);
    }
    const int shift = params.plan.pooled_shift;
    if (1 << shift == kRowKeys) parts[0] = parts[1] = max_keeping_nan(parts[0], parts[1]);
    const int part = lane_index() / 2 % 2;
    const float highest = trade(part != 0, parts[0], parts[1], 2);
    if (scores != nullptr) scores[(key + part * (kRowKeys / 2)) >> shift] = highest;
  }

  __device__ void finish(const SelectParams&, const Place&) {}
};

template <int kColumns>
struct RowStorage {
  static constexpr int kStages = 6;
  using Ring =
      KeyRing<kRowKeys, kColumns, kRowThreads / gpu::kWarpSize, kStages, kPairs / kRowKeys>;
  typename Ring::Tile stages[kStages];  // the queries pass through the last two
  typename Ring::Barriers barriers;
};

// A warpgroup keeps 64 pairs in registers, as the rows of its products. With fewer than four in a
// block, L2 could not deliver the keys.
template <DType kType, int kColumns, class Sink>
__global__ void __launch_bounds__(kRowThreads, 1)
    reduce_rows(const __grid_constant__ SelectParams params,
                const __grid_constant__ CUtensorMap map, const int first_item) {
  using Storage = RowStorage<kColumns>;
  using Tile = typename Storage::Ring::Tile;
  using QueryTileData = gpu::SwizzledTile<kPairs, kColumns>;
  auto& shared = gpu::shared_storage<Storage>();
  const Place place = Place::of(params, first_item, Sink::kPass, blockIdx.x);
  const engine::Interval keys = place.keys(params, Sink::kPass);
  if (keys.size() <= 0) return;
  const int64_t first_row = PassKeys(params, place.tile, Sink::kPass).first;
  if (first_row < 0) return;
  typename Storage::Ring ring(shared.stages, shared.barriers, map, first_row + keys.begin,
                              place.kv_head, keys.size());

  auto& query_tile = reinterpret_cast<QueryTileData&>(shared.stages[Storage::kStages - 2]);
  start_queries<kRowThreads>(query_tile, params, place, [](int row) { return row; });
  ptx::wait_for_copies<0>();
  __syncthreads();
  uint32_t queries[kColumns / 4];
  const int warp_row = threadIdx.x / gpu::kWarpSize * 16;
  const uint32_t q_at = ptx::shared_address(&query_tile) +
                        QueryTileData::offset(warp_row + lane_index() % 16, lane_index() / 16);
#pragma unroll
  for (int step = 0; step < kColumns / 16; ++step)
    ptx::load_matrices(queries + 4 * step, QueryTileData::along(q_at, step));
  ptx::fence_for_async_reads();
  __syncthreads();

  int ends[2];  // of the keys that each row sees
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int token = pair_in_row(half) >> params.plan.group_shift;
    ends[half] =
        lesser(params.coarse_rules.windows_in(place.tile.first_position + token + 1), keys.end);
  }
  Sink sink(params, place);
  RowLogits logits;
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
        const int key = keys.begin + tile * kRowKeys;
        if (__any_sync(gpu::kAllLanes, ends[0] < key + kRowKeys)) {
          const int first = key + engine::first_column();
          engine::hide_from(logits, {ends[0] - first, ends[1] - first});
        }
        sink.take(params, key, logits);
      });
  sink.finish(params, place);
}

// With a head_dim of 128, two of these fill a multiprocessor's shared memory exactly.
template <int kColumns>
struct ColumnStorage {
  static constexpr int kStages = 3;
  static constexpr int kResident = kColumns <= 128 ? 2 : 1;
  using Ring = KeyRing<kColumnKeys, kColumns, kColumnThreads / gpu::kWarpSize, kStages, 1>;
  gpu::SwizzledTile<kPairs, kColumns> queries;
  typename Ring::Tile stages[kStages];  // the log-sum-exps pass through the last
  typename Ring::Barriers barriers;
};

// What takes the place of Shares for an indexer.
struct Relus {
  int first_pair;

  __device__ Relus(const float* /*log2_sums*/, int first_pair) : first_pair(first_pair) {}

  template <int kHeads>
  __device__ __forceinline__ void store(const SelectParams& params, const Place& place,
                                        int first_key, const float* logits) const {
    store_token_sums<kHeads>(params, place, first_pair, first_key, [&](int slot, int half) {
      return max_keeping_nan(logits[value_of(slot, half)], 0);
    });
  }
};

// A warpgroup multiplies 64 keys by 128 pairs, and adds up each token's heads.
template <DType kType, int kColumns, class Terms>
__global__ void __launch_bounds__(kColumnThreads, ColumnStorage<kColumns>::kResident)
    sum_columns(const __grid_constant__ SelectParams params,
                const __grid_constant__ CUtensorMap map, const int first_item) {
  using Storage = ColumnStorage<kColumns>;
  using Tile = typename Storage::Ring::Tile;
  using QueryTileData = gpu::SwizzledTile<kPairs, kColumns>;
  auto& shared = gpu::shared_storage<Storage>();
  const Place place = Place::of(params, first_item, Pass::kShares, blockIdx.x);
  const engine::Interval keys = place.keys(params, Pass::kShares);
  if (keys.size() <= 0) return;
  const int64_t first_row = params.first_compressed(place.tile);
  if (first_row < 0) return;
  typename Storage::Ring ring(shared.stages, shared.barriers, map, first_row + keys.begin,
                              place.kv_head, keys.size());

  start_queries<kColumnThreads>(shared.queries, params, place,
                                [](int row) { return pair_in_column(row); });
  auto* log2_sums = reinterpret_cast<float*>(&shared.stages[Storage::kStages - 1]);
  if constexpr (std::is_same_v<Terms, Shares>) merge_sums(params, place, log2_sums);
  __syncthreads();
  const int group = __shfl_sync(gpu::kAllLanes, threadIdx.x / ptx::kWarpgroupThreads, 0);
  const int first_pair = group * (kPairs / 2) + lane_index() % 4 * kSlots;
  const Terms terms[] = {{log2_sums, first_pair}, {log2_sums, first_pair + 64}};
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
          const int key = first_key + tile * kColumnKeys;
          terms[0].template store<heads.value>(params, place, key, logits);
          terms[1].template store<heads.value>(params, place, key, logits + 2 * kSlots);
        });
  });
}

struct Kernel {
  void (*function)(SelectParams, CUtensorMap, int) = nullptr;
  unsigned threads = 0;
  size_t shared_bytes = 0;
  int tile_keys = 0;
  int resident = 1;
};

template <DType kType, int kColumns>
Kernel kernel_for(const SelectParams& params, Pass pass) {
  const auto by_columns = [](auto function) {
    using Storage = ColumnStorage<kColumns>;
    return Kernel{function, kColumnThreads, sizeof(Storage), kColumnKeys, Storage::kResident};
  };
  if (params.indexer == Indexer::kRelu) return by_columns(sum_columns<kType, kColumns, Relus>);
  if constexpr (kColumns <= kMaxTunedHeadDim) {
    const auto by_rows = [](auto function) {
      return Kernel{function, kRowThreads, sizeof(RowStorage<kColumns>), kRowKeys};
    };
    if (pass == Pass::kSums) return by_rows(reduce_rows<kType, kColumns, SumOfExponentials>);
    if (params.indexer == Indexer::kNone) return by_columns(sum_columns<kType, kColumns, Shares>);
    if (params.plan.pooled_shift > 0 && !params.key_mask.present()) {
      return by_rows(reduce_rows<kType, kColumns, HighestLogits>);
    }
  }
  return {};
}

}  // namespace

bool try_hopper_pass(const Context& context, SelectParams& params, Pass pass, int first_item) {
  if (!gpu::use_hopper(context.device) || params.paged || params.compressed_rows > kMaxInt32) {
    return false;
  }
  Kernel kernel;
  with_half_type(params.dtype, [&](auto type) {
    if (params.shape.head_dim == 64) kernel = kernel_for<type.value, 64>(params, pass);
    if (params.shape.head_dim == 128) kernel = kernel_for<type.value, 128>(params, pass);
    if (params.shape.head_dim == 256) kernel = kernel_for<type.value, 256>(params, pass);
  });
  SelectPlan& plan = params.plan;
  const bool is_coarse = pass == Pass::kSums && params.coarse > 1;
  engine::Shape shape = params.shape;
  shape.keys = static_cast<int>(is_coarse ? plan.coarse_rows : params.compressed_rows);
  CUtensorMap map;
  if (kernel.function == nullptr ||
      !engine::make_key_map(is_coarse ? params.coarse_keys : params.compressed, shape,
                            kernel.tile_keys, map)) {
    return false;
  }
  KeySplits& splits = pass == Pass::kSums ? plan.sums : plan.shares;
  splits = KeySplits::even(ceil_div(plan.pitch, is_coarse ? params.coarse : 1), splits.count,
                           plan.chunk_items,
                           kernel.resident * gpu::device_info(context.device).multiprocessors);
  gpu::launch(context, kernel.function,
              {gpu::grid_size(int64_t{plan.chunk_items} * splits.count), kernel.threads,
               kernel.shared_bytes},
              params, map, first_item);
  return true;
}

}  // namespace skiptile::topk
