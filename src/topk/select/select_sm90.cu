// The passes over a packed batch's keys, with wgmma and TMA. There is no producer. Four warpgroups
// share a multiprocessor, so while one exponentiates, another has a product ready.
#include "topk/select/hopper_tiles.cuh"

namespace skiptile::topk {
namespace {

constexpr int kRowKeys = SelectPlan::kWideTileKeys;
constexpr int kRowThreads = 4 * ptx::kWarpgroupThreads;

using RowLogits = float[kRowKeys / 2];

__device__ __forceinline__ int pair_in_row(int half) {
  return threadIdx.x / gpu::kWarpSize * 16 + engine::row_of_half(half);
}

struct SumOfExponentials {
  static constexpr Pass kPass = Pass::kSums;
  RowSoftmax softmax;

  __device__ SumOfExponentials(const SelectParams&, const Place&) {}

  __device__ __forceinline__ void take(const SelectParams& params, int, RowLogits& logits) {
    softmax.weigh(logits, params.log2_scale);
  }

  __device__ __forceinline__ void finish(const SelectParams& params, const Place& place) {
    end_rows(softmax, params.log2_scale, [&](int half, float log2_sum) {
      place.partial_sums[place.split * kPairs + pair_in_row(half)] = log2_sum;
    });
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

// This block's part of a pass. It has no keys if there is nothing to do.
struct Part {
  Place place;
  engine::Interval keys;
  int first_row = 0;  // of those keys, in the map

  __device__ Part(const SelectParams& params, int first_item, Pass pass)
      : place(Place::of(params, first_item, pass, blockIdx.x)), keys(place.keys(params, pass)) {
    if (keys.size() <= 0) return;
    const int64_t first = PassKeys(params, place.tile, pass).first;
    if (first < 0) keys = {};
    first_row = static_cast<int>(first) + keys.begin;
  }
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
  auto& shared = gpu::shared_storage<Storage>();
  const Part part(params, first_item, Sink::kPass);
  const Place& place = part.place;
  const engine::Interval keys = part.keys;
  if (uniform(keys.size()) <= 0) return;
  shared.barriers.init();
  typename Storage::Ring::Position reading;
  typename Storage::Ring ring(shared.stages, shared.barriers, reading, map, part.first_row,
                              place.kv_head, keys.size());

  auto& query_tile = reinterpret_cast<ItemQueries<kColumns>&>(shared.stages[Storage::kStages - 2]);
  start_queries<kRowThreads>(query_tile, params, place, [](int row) { return row; });
  ptx::wait_for_copies<0>();
  __syncthreads();
  uint32_t queries[kColumns / 4];
  gpu::read_operands(query_tile, threadIdx.x / gpu::kWarpSize * 16, queries);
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
  ring.walk([&](ptx::MatrixDescriptor tile,
                int) { gpu::multiply_rows<kType, kColumns>(logits, queries, tile); },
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

template <DType kType, int kColumns, class Terms>
__global__ void __launch_bounds__(kColumnThreads, ColumnStorage<kColumns>::kResident)
    sum_columns(const __grid_constant__ SelectParams params,
                const __grid_constant__ CUtensorMap map, const int first_item) {
  using Ring = typename ColumnStorage<kColumns>::Ring;
  auto& shared = gpu::shared_storage<ColumnStorage<kColumns>>();
  const Part part(params, first_item, Pass::kShares);
  const Place& place = part.place;
  if (uniform(part.keys.size()) <= 0) return;
  shared.barriers.init();
  typename Ring::Position reading;
  Ring ring(shared.stages, shared.barriers, reading, map, part.first_row, place.kv_head,
            part.keys.size());
  start_queries<kColumnThreads>(shared.queries, params, place,
                                [](int row) { return pair_in_column(row); });
  if constexpr (std::is_same_v<Terms, Shares>) {
    merge_sums(params, place, reinterpret_cast<float*>(&ring.spare_stage()));
  }
  store_scores<kType, Terms>(params, place, shared, ring, part.keys.begin);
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
  Kernel kernel;
  with_half_type(params.dtype, [&](auto type) {
    if (params.shape.head_dim == 64) kernel = kernel_for<type.value, 64>(params, pass);
    if (params.shape.head_dim == 128) kernel = kernel_for<type.value, 128>(params, pass);
    if (params.shape.head_dim == 256) kernel = kernel_for<type.value, 256>(params, pass);
  });
  SelectPlan& plan = params.plan;
  CUtensorMap map;
  if (kernel.function == nullptr || !map_pass_keys(context, params, pass, kernel.tile_keys, map)) {
    return false;
  }
  KeySplits& splits = pass == Pass::kSums ? plan.sums : plan.shares;
  splits = KeySplits::even(ceil_div(plan.pitch, params.is_coarse(pass) ? params.coarse : 1),
                           splits.count, plan.chunk_items,
                           kernel.resident * gpu::device_info(context.device).multiprocessors);
  gpu::launch(context, kernel.function,
              {gpu::grid_size(int64_t{plan.chunk_items} * splits.count), kernel.threads,
               kernel.shared_bytes},
              params, map, first_item);
  return true;
}

}  // namespace skiptile::topk
