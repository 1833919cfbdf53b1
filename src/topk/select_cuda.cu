// Scores compressed keys in two passes: the first finds each head's log-sum-exp, and the second
// sums the heads' probabilities. Keys take the rows of the product and (token, head) pairs its
// columns, ordered so that a thread holds whole groups of heads and sums them without shuffles.
#include "attention/warp_attention.cuh"
#include "topk/select.h"

namespace skiptile::topk {
namespace {

using engine::fast_exp2;
using engine::lane_index;

constexpr int kWarps = SelectPlan::kWarps;
constexpr int kThreads = kWarps * gpu::kWarpSize;
constexpr int kWarpColumns = SelectPlan::kWarpColumns;
constexpr int kTileKeys = SelectPlan::kTileKeys;
constexpr int kStages = 4;
constexpr int kSlots = 16;  // a thread's columns: pairs 16 * (lane % 4) and on, of its warp's

// Value 4j + 2h + e of a product is slot 2j + e, for key lane / 4 + 8h.
using Logits = float[2 * kSlots];
__device__ constexpr int value_of(int slot, int half) { return slot / 2 * 4 + 2 * half + slot % 2; }

__device__ __forceinline__ float add_logs(float a, float b) {
  const float larger = fmaxf(a, b);
  return larger == -kInfinity ? a : larger + __log2f(fast_exp2(a - larger) + fast_exp2(b - larger));
}

constexpr int64_t kNoKey = INT64_MIN;

// Where a block stands.
struct Place {
  QueryTile tile;
  int kv_head;
  int split;
  float* scores;
  float* partial_sums;  // [splits, columns]
};

__device__ __forceinline__ int first_pair(const SelectPlan& plan) {
  return (threadIdx.x / gpu::kWarpSize & plan.query_warps - 1) * kWarpColumns +
         lane_index() % 4 * kSlots;
}

template <int kColumns>
struct Storage {
  gpu::SwizzledTile<kTileKeys, kColumns> ring[kStages];  // the queries pass through it first
  float log2_sums[kWarps * kWarpColumns];
  int64_t key_offsets[SelectPlan::kMaxSplitKeys];
  Place place;  // the first pass has no registers to spare for it
};

// The first pass. Each thread keeps an origin of its own for each slot, and moves it lazily.
struct SumPass {
  static constexpr bool kNeedsSums = false;
  static constexpr float kHeadroom = 40;

  float origins[kSlots];
  float totals[kSlots] = {};
  int seen_by_all;

  __device__ SumPass(const SelectParams& params, const Place& place, const float*)
      : seen_by_all(params.rules.windows_in(place.tile.first_position + 1)) {
#pragma unroll
    for (float& origin : origins) origin = -1e38F;
  }

  __device__ __forceinline__ void take(const SelectParams& params, const Place& place,
                                       int first_key, Logits& logits) {
    if (first_key + 16 > seen_by_all) hide_future(params, place, first_key, logits);
    const float scale = params.log2_scale;
    const auto larger = [&](int slot) {
      return fmaxf(logits[value_of(slot, 0)], logits[value_of(slot, 1)]);
    };
    float highest = 0;
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot)
      highest = fmaxf(highest, fmaf(larger(slot), scale, -origins[slot]));
    if (highest > kHeadroom) {
#pragma unroll
      for (int slot = 0; slot < kSlots; ++slot) {
        if (!(fmaf(larger(slot), scale, -origins[slot]) > kHeadroom)) continue;
        totals[slot] *= fast_exp2(origins[slot] - larger(slot) * scale);
        origins[slot] = larger(slot) * scale;
      }
    }
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      totals[slot] += fast_exp2(fmaf(logits[value_of(slot, 0)], scale, -origins[slot])) +
                      fast_exp2(fmaf(logits[value_of(slot, 1)], scale, -origins[slot]));
    }
  }

  __device__ __forceinline__ void finish(const SelectParams& params, const Place& place,
                                         float* log2_sums) {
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
        log2_sums[threadIdx.x / gpu::kWarpSize * kWarpColumns + kSlots * lane_index() + slot] =
            origin + __log2f(total);
      }
    }
    __syncthreads();
    const int columns = params.plan.columns();
    for (int column = threadIdx.x; column < columns; column += kThreads) {
      float sum = log2_sums[column];
      for (int other = column + columns; other < kWarps * kWarpColumns; other += columns) {
        sum = add_logs(sum, log2_sums[other]);
      }
      place.partial_sums[place.split * columns + column] = sum;
    }
  }

  __device__ __forceinline__ static void hide_future(const SelectParams& params, const Place& place,
                                                     int first_key, Logits& logits) {
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      const int token = (first_pair(params.plan) + slot) >> params.plan.group_shift;
      const int visible = params.rules.windows_in(place.tile.first_position + token + 1);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if (first_key + engine::row_of_half(half) >= visible)
          logits[value_of(slot, half)] = -kInfinity;
      }
    }
  }
};

// The second pass. It hides nothing, because no one reads a score that the query cannot see.
struct ScorePass {
  static constexpr bool kNeedsSums = true;

  float origins[kSlots];

  __device__ ScorePass(const SelectParams& params, const Place&, const float* log2_sums) {
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot)
      origins[slot] = log2_sums[first_pair(params.plan) + slot];
  }

  __device__ __forceinline__ void take(const SelectParams& params, const Place& place,
                                       int first_key, Logits& logits) const {
    const int shift = params.plan.group_shift;
    const int first_token = first_pair(params.plan) >> shift;
    float* scores = place.scores + first_token * params.plan.pitch + first_key + lane_index() / 4;
    float shares[2][kSlots];
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        shares[half][slot] =
            fast_exp2(fmaf(logits[value_of(slot, half)], params.log2_scale, -origins[slot]));
      }
    }
    const int tokens = place.tile.rows - first_token;
    if (shift >= 4) return store<kSlots>(shares, scores, 0, tokens, shift - 4);
    if (shift == 3) return store<8>(shares, scores, params.plan.pitch, tokens, 0);
    if (shift == 2) return store<4>(shares, scores, params.plan.pitch, tokens, 0);
    if (shift == 1) return store<2>(shares, scores, params.plan.pitch, tokens, 0);
    store<1>(shares, scores, params.plan.pitch, tokens, 0);
  }

  __device__ void finish(const SelectParams&, const Place&, float*) const {}

  // A token has kHeads slots in each of 2^lane_shift lanes.
  template <int kHeads>
  __device__ __forceinline__ static void store(const float (&shares)[2][kSlots], float* scores,
                                               int pitch, int tokens, int lane_shift) {
#pragma unroll
    for (int token = 0; token < kSlots / kHeads; ++token) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        float sum = shares[half][token * kHeads];
#pragma unroll
        for (int head = 1; head < kHeads; ++head) sum += shares[half][token * kHeads + head];
        if (lane_shift >= 1) sum += __shfl_xor_sync(gpu::kAllLanes, sum, 1);
        if (lane_shift >= 2) sum += __shfl_xor_sync(gpu::kAllLanes, sum, 2);
        if (token < tokens && lane_index() % (1 << lane_shift) == 0)
          scores[token * pitch + 8 * half] = sum;
      }
    }
  }
};

// Merges the first pass's splits. A head that only pads its group gets +inf, and so no share.
__device__ __forceinline__ void merge_sums(const SelectParams& params, const Place& place,
                                           int visible, float* log2_sums) {
  const SelectPlan& plan = params.plan;
  const int splits = ceil_div(visible, plan.split_keys);
  for (int column = threadIdx.x; column < plan.columns(); column += kThreads) {
    const float* sums = place.partial_sums + column;
    float largest = -1e38F;
#pragma unroll 16
    for (int split = 0; split < splits; ++split)
      largest = fmaxf(largest, sums[split * plan.columns()]);
    float total = 0;
#pragma unroll 16
    for (int split = 0; split < splits; ++split)
      total += fast_exp2(sums[split * plan.columns()] - largest);
    const bool is_head = column % (1 << plan.group_shift) < params.group;
    log2_sums[column] = is_head ? largest + __log2f(total) : kInfinity;
  }
}

// The grid counts (item of the chunk, split of the keys).
template <DType kType, int kColumns, class Pass>
__global__ void __launch_bounds__(kThreads, 2)
    score_keys(const __grid_constant__ SelectParams params, const int first_item) {
  using Tile = gpu::SwizzledTile<kTileKeys, kColumns>;
  auto& shared = gpu::shared_storage<Storage<kColumns>>();
  const SelectPlan& plan = params.plan;
  const int warp = threadIdx.x / gpu::kWarpSize;
  const int lane = lane_index();
  const int query_warp = warp % plan.query_warps;
  const int split = blockIdx.x % plan.splits;
  const int in_chunk = blockIdx.x / plan.splits;
  const int item = first_item + in_chunk;
  float* scratch = params.scratch + in_chunk * plan.item_floats;
  const Place place{params.tile(item % plan.slots, plan.tile_rows), item / plan.slots, split,
                    scratch + plan.splits * plan.columns(), scratch};
  const QueryTile& tile = place.tile;
  const Choice last(params.rules, tile.last_position());
  const int begin = split * plan.split_keys;
  const int end = lesser(begin + plan.split_keys,
                         Pass::kNeedsSums ? last.pooled_keys(params.rules) : last.visible);
  if (tile.rows == 0 || !last.needs_scores() || begin >= end) return;
  const int64_t first_compressed = params.first_compressed(tile.sequence, tile.k_length);
  if (first_compressed < 0) return;

  if (threadIdx.x == 0) shared.place = place;

  const int tiles = ceil_div(end - begin, kTileKeys);
  const auto start_tile = [&](int index) {
    if (index < tiles) {
      const int64_t* offsets = shared.key_offsets + index * kTileKeys;
      engine::load_rows<kThreads, 8>(shared.ring[index % kStages], params.compressed,
                                     params.shape.head_dim, false, threadIdx.x, [&](int row) {
                                       const bool exists = offsets[row] != kNoKey;
                                       return RowPlace{exists ? offsets[row] : 0, exists};
                                     });
    }
    ptx::commit_copies();
  };
  const auto start_ring = [&] {
#pragma unroll 1
    for (int index = 0; index < kStages - 1; ++index) start_tile(index);
  };

  // Few queries fit the ring's last stage, so then the keys need not wait for them.
#pragma unroll 1
  for (int part = 0; part < plan.query_warps; ++part) {
    engine::load_rows<kThreads, 1>(
        shared.ring[kStages - 1 - part], params.q, params.shape.head_dim, params.negate_q,
        threadIdx.x, [&](int row) {
          const int pair = part * kWarpColumns + row % 8 / 2 * kSlots + row / 8 * 2 + row % 2;
          const int token = pair >> plan.group_shift;
          const int head = pair - (token << plan.group_shift);
          return RowPlace{
              params.query_offset(params.q, tile, token, place.kv_head * params.group + head),
              token < tile.rows && head < params.group};
        });
  }
  ptx::commit_copies();
  // All the look-ups in the page table go out together, and none is left for the loop.
#pragma unroll 4
  for (int row = threadIdx.x; row < tiles * kTileKeys; row += kThreads) {
    const RowPlace key = params.compressed_place(tile.sequence, first_compressed,
                                                 lesser(begin + row, end - 1), place.kv_head);
    shared.key_offsets[row] = key.exists && begin + row < end ? key.offset : kNoKey;
  }
  __syncthreads();
  if (plan.query_warps == 1) start_ring();
  if (Pass::kNeedsSums) merge_sums(params, place, last.visible, shared.log2_sums);
  if (plan.query_warps == 1) {
    ptx::wait_for_copies<kStages - 1>();
  } else {
    ptx::wait_for_copies<0>();
  }
  __syncthreads();
  uint32_t queries[kColumns / 16][kWarpColumns / 4];
  const uint32_t q_at = ptx::shared_address(&shared.ring[kStages - 1 - query_warp]) +
                        Tile::offset(lane / 16 * 8 + lane % 8, lane / 8 % 2);
#pragma unroll
  for (int step = 0; step < kColumns / 16; ++step) {
#pragma unroll
    for (int group = 0; group < kWarpColumns / 16; ++group) {
      ptx::load_matrices(queries[step] + 4 * group,
                         Tile::along(q_at, step) + 16 * group * Tile::kRowBytes);
    }
  }
  Pass pass(params, place, shared.log2_sums);
  __syncthreads();
  if (plan.query_warps > 1) start_ring();

  const int row_step = 16 * (kWarps / plan.query_warps);
#pragma unroll 1
  for (int index = 0; index < tiles; ++index) {
    ptx::wait_for_copies<kStages - 2>();
    __syncthreads();
    start_tile(index + kStages - 1);
#pragma unroll 1
    for (int row = warp / plan.query_warps * 16; row < kTileKeys; row += row_step) {
      const uint32_t k_at = ptx::shared_address(&shared.ring[index % kStages]) +
                            Tile::offset(row + lane % 16, lane / 16);
      Logits logits = {};
#pragma unroll
      for (int step = 0; step < kColumns / 16; ++step) {
        uint32_t keys[4];
        ptx::load_matrices(keys, Tile::along(k_at, step));
#pragma unroll
        for (int group = 0; group < kWarpColumns / 8; ++group) {
          ptx::mma<kType>(logits + 4 * group, keys, queries[step] + 2 * group);
        }
      }
      pass.take(params, Pass::kNeedsSums ? place : shared.place, begin + index * kTileKeys + row,
                logits);
    }
  }
  pass.finish(params, shared.place, shared.log2_sums);
}

template <int kColumns>
void launch_passes(const Context& context, const SelectParams& params, int first_item, int items) {
  const gpu::LaunchShape shape{gpu::grid_size(int64_t{items} * params.plan.splits), kThreads,
                               sizeof(Storage<kColumns>)};
  with_half_type(params.dtype, [&](auto type) {
    gpu::launch(context, score_keys<type.value, kColumns, SumPass>, shape, params, first_item);
    gpu::launch(context, score_keys<type.value, kColumns, ScorePass>, shape, params, first_item);
  });
}

}  // namespace

void run_cuda(const Context& context, const SelectParams& params) {
  const int all_items = params.plan.slots * params.shape.kv_heads;
  for (int first = 0; first < all_items;) {
    const int items = lesser(params.plan.chunk_items, all_items - first);
    if (params.plan.splits > 0) {
      (params.shape.head_dim <= 64 ? launch_passes<64> : launch_passes<128>)(context, params, first,
                                                                             items);
    }
    launch_choice(context, params, first, items);
    first += items;
  }
}

}  // namespace skiptile::topk
