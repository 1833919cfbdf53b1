// Scores compressed keys in two passes, with mma.sync: the first finds each head's log-sum-exp, and
// the second sums the heads' probabilities.
#include "attention/forward/warp_attention.cuh"
#include "topk/select/score_passes.cuh"

namespace skiptile::topk {
namespace {

constexpr int kWarps = SelectPlan::kWarps;
constexpr int kThreads = kWarps * gpu::kWarpSize;
constexpr int kWarpColumns = SelectPlan::kWarpColumns;
constexpr int kTileKeys = SelectPlan::kTileKeys;
constexpr int kStages = 4;
constexpr int64_t kNoKey = INT64_MIN;

__device__ __forceinline__ int first_pair() {
  return threadIdx.x / gpu::kWarpSize * kWarpColumns + lane_index() % 4 * kSlots;
}

template <int kColumns>
struct Storage {
  gpu::SwizzledTile<kTileKeys, kColumns> ring[kStages];  // the queries pass through it first
  float log2_sums[SelectPlan::kColumns];
  int64_t key_offsets[SelectPlan::kMaxSplitKeys];
  Place place;  // the first pass has no registers to spare for it
};

// The first pass. Each thread keeps an origin of its own for each slot, and moves it lazily.
struct SumPass {
  static constexpr Pass kPass = Pass::kSums;
  static constexpr float kHeadroom = 40;

  float origins[kSlots];
  float totals[kSlots] = {};
  int seen_by_all;

  __device__ SumPass(const SelectParams& params, const Place& place, const float*)
      : seen_by_all(params.coarse_rules.windows_in(place.tile.first_position + 1)) {
#pragma unroll
    for (float& origin : origins) origin = -FLT_MAX;
  }

  __device__ __forceinline__ void take(const SelectParams& params, const Place& place,
                                       int first_key, Logits& logits) {
    if (first_key + 16 > seen_by_all) hide_future(params, place, first_key, logits);
#pragma unroll
    for (float& logit : logits) logit = exponent_of(logit, params.log2_scale);
    const auto larger = [&](int slot) {
      return fmaxf(logits[value_of(slot, 0)], logits[value_of(slot, 1)]);
    };
    float highest = 0;
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot)
      highest = fmaxf(highest, larger(slot) - origins[slot]);
    if (highest > kHeadroom) {
#pragma unroll
      for (int slot = 0; slot < kSlots; ++slot) {
        if (!(larger(slot) - origins[slot] > kHeadroom)) continue;
        totals[slot] *= fast_exp2(origins[slot] - larger(slot));
        origins[slot] = larger(slot);
      }
    }
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      totals[slot] += fast_exp2(logits[value_of(slot, 0)] - origins[slot]) +
                      fast_exp2(logits[value_of(slot, 1)] - origins[slot]);
    }
  }

  __device__ __forceinline__ void finish(const Place& place) {
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      float origin = origins[slot];
      for (int distance = 4; distance < gpu::kWarpSize; distance *= 2) {
        origin = fmaxf(origin, __shfl_xor_sync(gpu::kAllLanes, origin, distance));
      }
      float total = totals[slot] * fast_exp2(origins[slot] - origin);
      for (int distance = 4; distance < gpu::kWarpSize; distance *= 2) {
        total += __shfl_xor_sync(gpu::kAllLanes, total, distance);
      }
      if (lane_index() < 4) {
        place.partial_sums[place.split * SelectPlan::kColumns + first_pair() + slot] =
            origin + __log2f(total);
      }
    }
  }

  __device__ __forceinline__ static void hide_future(const SelectParams& params, const Place& place,
                                                     int first_key, Logits& logits) {
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      const int token = (first_pair() + slot) >> params.plan.group_shift;
      const int visible = params.coarse_rules.windows_in(place.tile.first_position + token + 1);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if (first_key + engine::row_of_half(half) >= visible)
          logits[value_of(slot, half)] = -kInfinity;
      }
    }
  }
};

struct ScorePass : Shares {
  static constexpr Pass kPass = Pass::kShares;

  __device__ ScorePass(const SelectParams&, const Place&, const float* log2_sums)
      : Shares(log2_sums, topk::first_pair()) {}
  __device__ __forceinline__ void take(const SelectParams& params, const Place& place,
                                       int first_key, Logits& logits) const {
    with_token_slots(params.plan,
                     [&](auto heads) { store<heads.value>(params, place, first_key, logits); });
  }
  __device__ void finish(const Place&) const {}
};

// The grid counts (item of the chunk, split of the keys).
template <DType kType, int kColumns, class Sink>
__global__ void __launch_bounds__(kThreads, 2)
    score_keys(const __grid_constant__ SelectParams params, const int first_item) {
  using Tile = gpu::SwizzledTile<kTileKeys, kColumns>;
  auto& shared = gpu::shared_storage<Storage<kColumns>>();
  const int warp = threadIdx.x / gpu::kWarpSize;
  const int lane = lane_index();
  constexpr bool kNeedsSums = Sink::kPass == Pass::kShares;
  const Place place = Place::of(params, first_item, Sink::kPass, blockIdx.x);
  const engine::Interval keys = place.keys(params, Sink::kPass);
  const int begin = keys.begin;
  const int end = keys.end;
  if (begin >= end) return;
  const PassKeys source(params, place.tile, Sink::kPass);
  if (source.first < 0) return;

  if (threadIdx.x == 0) shared.place = place;

  const int tiles = ceil_div(end - begin, kTileKeys);
  const auto start_tile = [&](int index) {
    if (index < tiles) {
      const int64_t* offsets = shared.key_offsets + index * kTileKeys;
      engine::load_rows<kThreads, 8>(shared.ring[index % kStages], source.tensor(params),
                                     params.shape.head_dim, false, threadIdx.x, [&](int row) {
                                       const bool exists = offsets[row] != kNoKey;
                                       return RowPlace{exists ? offsets[row] : 0, exists};
                                     });
    }
    ptx::commit_copies();
  };

  static_assert(kWarps <= kStages);
#pragma unroll 1
  for (int part = 0; part < kWarps; ++part) {
    engine::load_rows<kThreads, 1>(shared.ring[part], params.q, params.shape.head_dim,
                                   params.negate_q, threadIdx.x, [&](int row) {
                                     return place.query_row(
                                         params, pair_in_column(part * kWarpColumns + row));
                                   });
  }
  ptx::commit_copies();
  // All the look-ups in the page table go out together, and none is left for the loop.
#pragma unroll 4
  for (int row = threadIdx.x; row < tiles * kTileKeys; row += kThreads) {
    const RowPlace key = source.row(params, place, lesser(begin + row, end - 1));
    shared.key_offsets[row] = key.exists && begin + row < end ? key.offset : kNoKey;
  }
  if (kNeedsSums) merge_sums(params, place, shared.log2_sums);
  ptx::wait_for_copies<0>();
  __syncthreads();
  uint32_t queries[kColumns / 16][kWarpColumns / 4];
  const uint32_t q_at = ptx::shared_address(&shared.ring[warp]) +
                        Tile::offset(lane / 16 * 8 + lane % 8, lane / 8 % 2);
#pragma unroll
  for (int step = 0; step < kColumns / 16; ++step) {
#pragma unroll
    for (int group = 0; group < kWarpColumns / 16; ++group) {
      ptx::load_matrices(queries[step] + 4 * group,
                         Tile::along(q_at, step) + 16 * group * Tile::kRowBytes);
    }
  }
  Sink pass(params, place, shared.log2_sums);
  __syncthreads();
#pragma unroll 1
  for (int index = 0; index < kStages - 1; ++index) start_tile(index);

#pragma unroll 1
  for (int index = 0; index < tiles; ++index) {
    ptx::wait_for_copies<kStages - 2>();
    __syncthreads();
    start_tile(index + kStages - 1);
#pragma unroll 1
    for (int row = 0; row < kTileKeys; row += 16) {
      const uint32_t k_at = ptx::shared_address(&shared.ring[index % kStages]) +
                            Tile::offset(row + lane % 16, lane / 16);
      Logits logits = {};
#pragma unroll
      for (int step = 0; step < kColumns / 16; ++step) {
        uint32_t parts[4];
        ptx::load_matrices(parts, Tile::along(k_at, step));
#pragma unroll
        for (int group = 0; group < kWarpColumns / 8; ++group) {
          ptx::mma<kType>(logits + 4 * group, parts, queries[step] + 2 * group);
        }
      }
      pass.take(params, kNeedsSums ? place : shared.place, begin + index * kTileKeys + row, logits);
    }
  }
  pass.finish(shared.place);
}

template <class Sink>
void launch_pass(const Context& context, SelectParams& params, int first_item) {
  if (try_hopper_pass(context, params, Sink::kPass, first_item)) return;
  if (params.shape.head_dim > kMaxTunedHeadDim) {
    return launch_row_pass(context, params, Sink::kPass, first_item);
  }
  const SelectPlan& plan = params.plan;
  const int splits = plan.splits(Sink::kPass).count;
  const bool narrow = params.shape.head_dim <= 64;
  const gpu::LaunchShape shape{gpu::grid_size(int64_t{plan.chunk_items} * splits), kThreads,
                               narrow ? sizeof(Storage<64>) : sizeof(Storage<128>)};
  with_half_type(params.dtype, [&](auto type) {
    gpu::launch(context,
                narrow ? score_keys<type.value, 64, Sink> : score_keys<type.value, 128, Sink>,
                shape, params, first_item);
  });
}

}  // namespace

void run_cuda(const Context& context, const SelectParams& params) {
  if (params.plan.coarse_rows > 0) launch_coarse_keys(context, params);
  for_each_chunk(params, [&](SelectParams& chunk, int first) {
    if (try_whole_items(context, chunk, first)) return;
    if (chunk.plan.kept_pairs > 0) {
      launch_few_query_passes(context, chunk, first);
    } else if (chunk.plan.pitch > 0) {
      if (chunk.sums == nullptr) launch_pass<SumPass>(context, chunk, first);
      launch_pass<ScorePass>(context, chunk, first);
    }
    launch_choice(context, chunk, first);
  });
}

}  // namespace skiptile::topk
