// What the kernels that score compressed keys share. In the second pass, keys take the rows of the
// product and (token, head) pairs its columns, ordered so that a thread holds whole groups of heads
// and sums them without shuffles.
#pragma once

#include "attention/forward/tile_io.cuh"
#include "topk/select/select.h"

namespace skiptile::topk {

using engine::exponent_of;
using engine::fast_exp2;
using engine::lane_index;
using engine::LogSum;

inline constexpr int kSlots = 16;  // a thread's columns: pairs 16 * (lane % 4) and on, of each 64

// Value 4j + 2h + e of a product is slot 2j + e, for key lane / 4 + 8h.
using Logits = float[2 * kSlots];
__device__ constexpr int value_of(int slot, int half) { return slot / 2 * 4 + 2 * half + slot % 2; }

__device__ __forceinline__ float share_in(float exponent, float log2_sum) {
  return fast_exp2(exponent - log2_sum);
}

// The pair that takes a column of the product.
__device__ constexpr int pair_in_column(int column) {
  return column / 64 * 64 + column % 8 / 2 * kSlots + column % 64 / 8 * 2 + column % 2;
}

// A block's item and split of the keys.
struct Place {
  QueryTile tile;
  int kv_head;
  int split;
  float* partial_sums;  // [splits, columns]
  float* scores;        // [tile_rows, lists, row_floats]

  // The item has that part of the workspace.
  __device__ static Place in_part(const SelectParams& params, int item, int part, int split = 0) {
    const SelectPlan& plan = params.plan;
    const int kv_heads = params.shape.kv_heads;
    float* scratch = params.scratch + part * plan.item_floats;
    return {params.tile(plan.slot_of(item, kv_heads), plan.tile_rows), item % kv_heads, split,
            scratch, scratch + plan.scores_at};
  }

  __device__ static Place of(const SelectParams& params, int first_item, int in_chunk,
                             int split = 0) {
    return in_part(params, first_item + in_chunk, in_chunk, split);
  }

  // `index` counts (item of the chunk, split).
  __device__ static Place of(const SelectParams& params, int first_item, Pass pass, int index) {
    const int splits = params.plan.splits(pass).count;
    return of(params, first_item, index / splits, index % splits);
  }

  __device__ int all_keys(const SelectParams& params, Pass pass) const {
    if (tile.rows == 0) return 0;
    return pass == Pass::kSums ? params.summed_keys(tile, tile.rows - 1)
                               : params.scored_keys(tile, tile.rows - 1);
  }

  // The keys that a pass must take here; perhaps none.
  __device__ engine::Interval keys(const SelectParams& params, Pass pass) const {
    const int size = params.plan.splits(pass).keys;
    return {split * size, lesser((split + 1) * size, all_keys(params, pass))};
  }

  __device__ RowPlace query_row(const SelectParams& params, int pair) const {
    const int token = pair >> params.plan.group_shift;
    const int head = pair - (token << params.plan.group_shift);
    return {params.query_offset(params.q, tile, token, kv_head * params.group + head),
            token < tile.rows && head < params.group};
  }
};

// Where a pass finds a sequence's keys.
struct PassKeys {
  bool is_coarse;
  int64_t first;  // negative if the sequence lacks some

  __device__ PassKeys(const SelectParams& params, const QueryTile& tile, Pass pass)
      : is_coarse(params.is_coarse(pass)),
        first(is_coarse ? params.first_coarse(tile) : params.first_compressed(tile)) {}

  __device__ const Heads& tensor(const SelectParams& params) const {
    return is_coarse ? params.coarse_keys : params.compressed;
  }
  __device__ RowPlace row(const SelectParams& params, const Place& place, int key) const {
    if (is_coarse) return {params.coarse_keys.offset(0, first + key, place.kv_head), true};
    return params.compressed_place(place.tile.sequence, first, key, place.kv_head);
  }
};

// Calls body(std::integral_constant) with the number of slots that one token has. 2 * kSlots stands
// for any number that spans several lanes.
template <class Body>
__device__ __forceinline__ void with_token_slots(const SelectPlan& plan, Body body) {
  if (plan.group_shift > 4) return body(std::integral_constant<int, 2 * kSlots>{});
  if (plan.group_shift == 4) return body(std::integral_constant<int, kSlots>{});
  if (plan.group_shift == 3) return body(std::integral_constant<int, 8>{});
  if (plan.group_shift == 2) return body(std::integral_constant<int, 4>{});
  if (plan.group_shift == 1) return body(std::integral_constant<int, 2>{});
  body(std::integral_constant<int, 1>{});
}

// Adds share(slot, half) over each token's heads.
template <int kTokenSlots, class Share>
__device__ __forceinline__ void store_token_sums(const SelectParams& params, const Place& place,
                                                 int first_pair, int first_key, Share share) {
  constexpr int kHeads = lesser(kTokenSlots, +kSlots);  // in one lane
  const int lane_shift = kTokenSlots > kSlots ? params.plan.group_shift - 4 : 0;
  const int first_token = first_pair / kHeads >> lane_shift;
  const int tokens = place.tile.rows - first_token;
  float* scores = place.scores + first_token * params.plan.pitch + first_key + lane_index() / 4;
#pragma unroll
  for (int token = 0; token < kSlots / kHeads; ++token, scores += params.plan.pitch) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float sum = share(token * kHeads, half);
#pragma unroll
      for (int head = 1; head < kHeads; ++head) sum += share(token * kHeads + head, half);
      if (lane_shift >= 1) sum += __shfl_xor_sync(gpu::kAllLanes, sum, 1);
      if (lane_shift >= 2) sum += __shfl_xor_sync(gpu::kAllLanes, sum, 2);
      if (token < tokens && (lane_index() & ((1 << lane_shift) - 1)) == 0) scores[8 * half] = sum;
    }
  }
}

// The second pass, for one thread's slots. It hides nothing, because no one reads a score that the
// query cannot see.
struct Shares {
  float origins[kSlots];
  int first_pair;
  bool is_far;  // some origin of the warp's, so that products must be rounded as exponent_of() says

  __device__ Shares(const float* log2_sums, int first_pair) : first_pair(first_pair) {
    constexpr float kLargestOrigin = 1024;
    bool far = false;
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      origins[slot] = log2_sums[first_pair + slot];
      far |= fabsf(origins[slot]) > kLargestOrigin && isfinite(origins[slot]);
    }
    is_far = __any_sync(gpu::kAllLanes, far);
  }

  template <int kHeads>
  __device__ __forceinline__ void store(const SelectParams& params, const Place& place,
                                        int first_key, float* logits) const {
    if (is_far) {
#pragma unroll
      for (int value = 0; value < 2 * kSlots; ++value)
        engine::multiply_in_place(logits[value], params.log2_scale);
    }
    const float factor = is_far ? 1 : params.log2_scale;
    store_token_sums<kHeads>(params, place, first_pair, first_key, [&](int slot, int half) {
      return fast_exp2(fmaf(logits[value_of(slot, half)], factor, -origins[slot]));
    });
  }
};

// One column's log-sum-exp over the first pass's splits `first`, `first + step`, and so on.
__device__ __forceinline__ float log2_of_splits(const SelectParams& params, const Place& place,
                                                int column, int first, int step) {
  constexpr int kBatch = 8;  // whose loads go out together
  const int splits = ceil_div(place.all_keys(params, Pass::kSums), params.plan.sums.keys);
  LogSum sum = LogSum::empty();
  for (; first < splits; first += kBatch * step) {
    sum.add_all<kBatch>([&](int at) {
      const int split = first + at * step;
      return split < splits ? place.partial_sums[split * params.plan.columns() + column]
                            : -kInfinity;
    });
  }
  return sum.log2();
}

// A head that only pads its group gets +inf, and so no share.
__device__ __forceinline__ float log2_sum_of(const SelectParams& params, const Place& place,
                                             int column) {
  const int token = column >> params.plan.group_shift;
  const int member = column - (token << params.plan.group_shift);
  if (member >= params.group || token >= place.tile.rows) return kInfinity;
  if (params.sums == nullptr) return log2_of_splits(params, place, column, 0, 1);
  const int64_t head = place.kv_head * params.group + member;
  return params.sums[head * params.rows + place.tile.first_row + token] * engine::kLog2E;
}

__device__ __forceinline__ void merge_sums(const SelectParams& params, const Place& place,
                                           float* log2_sums) {
  for (int column = threadIdx.x; column < SelectPlan::kColumns; column += blockDim.x) {
    log2_sums[column] = log2_sum_of(params, place, column);
  }
}

// Each of these takes the chunk of `params.plan` that begins at `first_item`.

// Both passes, for a plan that keeps its logits.
void launch_few_query_passes(const Context& context, const SelectParams& params, int first_item);

// With wgmma and TMA. Returns false, having done nothing, where they cannot serve. It may choose
// other splits for the first pass, which it leaves in the plan.
bool try_hopper_pass(const Context& context, SelectParams& params, Pass pass, int first_item);

// All the steps in one Hopper kernel, for this chunk and each later one, which it joins to this in
// the plan. Returns false, having done nothing, where it cannot serve or would be slower.
bool try_whole_items(const Context& context, SelectParams& params, int first_item);

// For indexers and wide heads, on any GPU.
void launch_row_pass(const Context& context, const SelectParams& params, Pass pass, int first_item);

// The last step.
void launch_choice(const Context& context, const SelectParams& params, int first_item);

// Before any chunk, where the plan has rows for them.
void launch_coarse_keys(const Context& context, const SelectParams& params);

// Calls launch(params with a chunk's plan, its first item) for each chunk.
template <class Launch>
void for_each_chunk(const SelectParams& params, Launch launch) {
  SelectParams chunk = params;
  for (int first = 0; first < params.plan.slots * params.shape.kv_heads;
       first += chunk.plan.chunk_items) {
    chunk.plan = params.plan.for_chunk(params, first);
    if (chunk.plan.chunk_items == 0) return;
    launch(chunk, first);
  }
}

}  // namespace skiptile::topk
