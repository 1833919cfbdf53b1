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
  float* scores;        // [tile_rows, pitch]

  // `index` counts (item of the chunk, split).
  __device__ static Place of(const SelectParams& params, int first_item, int index) {
    const SelectPlan& plan = params.plan;
    const int in_chunk = index / plan.splits;
    const int item = first_item + in_chunk;
    float* scratch = params.scratch + in_chunk * plan.item_floats;
    return {params.tile(item % plan.slots, plan.tile_rows), item / plan.slots, index % plan.splits,
            scratch, scratch + plan.splits * plan.columns()};
  }

  __device__ Choice last(const SelectParams& params) const {
    return {params.rules, tile.last_position()};
  }

  // The compressed keys that a pass must take here; perhaps none.
  __device__ engine::Interval keys(const SelectParams& params, bool second_pass) const {
    const Choice choice = last(params);
    if (tile.rows == 0 || !choice.needs_scores()) return {};
    const int begin = split * params.plan.split_keys;
    return {begin, lesser(begin + params.plan.split_keys,
                          second_pass ? choice.pooled_keys(params.rules) : choice.visible)};
  }

  __device__ RowPlace query_row(const SelectParams& params, int pair) const {
    const int token = pair >> params.plan.group_shift;
    const int head = pair - (token << params.plan.group_shift);
    return {params.query_offset(params.q, tile, token, kv_head * params.group + head),
            token < tile.rows && head < params.group};
  }
};

// Calls body(std::integral_constant) with the number of a thread's slots that one token has.
template <class Body>
__device__ __forceinline__ void with_token_slots(const SelectPlan& plan, Body body) {
  if (plan.group_shift >= 4) return body(std::integral_constant<int, kSlots>{});
  if (plan.group_shift == 3) return body(std::integral_constant<int, 8>{});
  if (plan.group_shift == 2) return body(std::integral_constant<int, 4>{});
  if (plan.group_shift == 1) return body(std::integral_constant<int, 2>{});
  body(std::integral_constant<int, 1>{});
}

// The second pass, for one thread's slots. It hides nothing, because no one reads a score that the
// query cannot see.
struct Shares {
  float origins[kSlots];
  int first_pair;

  __device__ Shares(const float* log2_sums, int first_pair) : first_pair(first_pair) {
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) origins[slot] = log2_sums[first_pair + slot];
  }

  // A token has kHeads slots in each of 2^lane_shift lanes.
  template <int kHeads>
  __device__ __forceinline__ void store(const SelectParams& params, const Place& place,
                                        int first_key, const float* logits) const {
    const int lane_shift = kHeads == kSlots ? params.plan.group_shift - 4 : 0;
    const int first_token = first_pair / kHeads >> lane_shift;
    const int tokens = place.tile.rows - first_token;
    float* scores = place.scores + first_token * params.plan.pitch + first_key + lane_index() / 4;
    const auto share = [&](int slot, int half) {
      return fast_exp2(exponent_of(logits[value_of(slot, half)], params.log2_scale) -
                       origins[slot]);
    };
#pragma unroll
    for (int token = 0; token < kSlots / kHeads; ++token, scores += params.plan.pitch) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        float sum = share(token * kHeads, half);
#pragma unroll
        for (int head = 1; head < kHeads; ++head) sum += share(token * kHeads + head, half);
        if (lane_shift >= 1) sum += __shfl_xor_sync(gpu::kAllLanes, sum, 1);
        if (lane_shift >= 2) sum += __shfl_xor_sync(gpu::kAllLanes, sum, 2);
        if (token < tokens && lane_index() % (1 << lane_shift) == 0) scores[8 * half] = sum;
      }
    }
  }
};

// One column's log-sum-exp over the first pass's splits `first`, `first + step`, and so on.
__device__ __forceinline__ float log2_of_splits(const SelectParams& params, const Place& place,
                                                int column, int first, int step) {
  constexpr int kBatch = 8;  // whose loads go out together
  const int splits = ceil_div(place.last(params).visible, params.plan.split_keys);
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

// Merges every column's splits. A head that only pads its group gets +inf, and so no share.
__device__ __forceinline__ void merge_sums(const SelectParams& params, const Place& place,
                                           float* log2_sums) {
  for (int column = threadIdx.x; column < SelectPlan::kColumns; column += blockDim.x) {
    const bool is_head = column % (1 << params.plan.group_shift) < params.group;
    log2_sums[column] = is_head ? log2_of_splits(params, place, column, 0, 1) : kInfinity;
  }
}

// Both passes, for a plan that keeps its logits.
void launch_few_query_passes(const Context& context, const SelectParams& params, int first_item,
                             int items);

// Both passes with wgmma and TMA. Returns false, having done nothing, where they cannot serve.
bool try_hopper_passes(const Context& context, const SelectParams& params, int first_item,
                       int items);

}  // namespace skiptile::topk
