// The CPU's steps from one query to its list, whatever the rule for scores is.
#pragma once

#include "cpu/interrupt.h"
#include "cpu/threads.h"
#include "topk/head_products.h"
#include "topk/select/select.h"

namespace skiptile::topk {
inline namespace SKIPTILE_ISA {

static_assert(SelectPlan::kCpuHeads == kHeadsAtOnce, "the plan sizes the logits");

// A worker's part of the workspace.
struct QueryScratch {
  float* scores;  // [pitch]
  float* logits;  // [kHeadsAtOnce, pitch]
  float* spare;   // for either a row of scores or the ranks of blocks
};

// Calls take(head of the group, its logits) for each head, with the first `count` compressed keys
// of a sequence that begins at row `first`. -inf pads the logits to whole pieces.
template <class Take>
void for_each_head(const SelectParams& params, const QueryTile& tile, int kv_head, int64_t first,
                   int count, float* logits, const Take& take) {
  const int64_t pitch = params.plan.pitch;
  Piece piece;
  for (int head = 0; head < params.group && count > 0; head += kHeadsAtOnce) {
    const int heads = lesser(kHeadsAtOnce, params.group - head);
    Channels queries[kHeadsAtOnce];
    read_queries(params, tile, kv_head * params.group + head, heads, queries);
    for (int key = 0; key < count; key += kPieceKeys) {
      piece.load(params, params.compressed, lesser(kPieceKeys, count - key), [&](int row) {
        return params.compressed_place(tile.sequence, first, key + row, kv_head);
      });
      piece.multiply_keys(queries, logits + key, pitch);
    }
    for (int member = 0; member < heads; ++member) take(head + member, logits + member * pitch);
  }
}

// Calls take(candidate) for the `wanted` best, in rising order. `ranks` holds their bits.
template <class Take>
void take_best(const float* ranks, int candidates, int wanted, const Take& take) {
  const auto rank_of = [&](int candidate) { return cpu::load<uint32_t>(ranks + candidate); };
  const auto count_reaching = [&](uint32_t rank) {
    int count = 0;
    for (int candidate = 0; candidate < candidates; ++candidate) {
      count += rank_of(candidate) >= rank ? 1 : 0;
    }
    return count;
  };
  const uint32_t threshold = find_threshold(0, kHighestRank, wanted, count_reaching);
  int ties = wanted - count_reaching(threshold + 1);
  for (int candidate = 0; candidate < candidates; ++candidate) {
    if (rank_of(candidate) > threshold || (rank_of(candidate) == threshold && ties-- > 0)) {
      take(candidate);
    }
  }
}

// Calls body(tile, kv head, scratch) on several threads, for each token that has to choose.
template <class Body>
void for_each_query(const SelectParams& params, const Body& body) {
  constexpr int64_t kLogitsBetweenInterrupts = 1 << 24;  // of each worker
  const SelectPlan& plan = params.plan;
  const int64_t pitch = plan.pitch;
  const int64_t items = int64_t{plan.slots} * params.shape.kv_heads;
  const int64_t item_logits = pitch * params.group + 64;
  const int64_t round_items = ceil_div(kLogitsBetweenInterrupts, item_logits) * plan.chunk_items;
  for (int64_t first = 0; first < items; first += round_items) {
    cpu::allow_interrupt();
    const int64_t last = lesser(first + round_items, items);
    const int64_t cost = ceil_div(last - first, plan.chunk_items) * item_logits;
    // Each worker owns a part of the workspace, and takes every so many rows.
    cpu::parallel_for(plan.chunk_items, cost, [&](int64_t begin, int64_t end) {
      for (int64_t worker = begin; worker < end; ++worker) {
        float* own = params.scratch + worker * plan.item_floats;
        const QueryScratch scratch{own, own + pitch, own + (1 + kHeadsAtOnce) * pitch};
        for (int64_t item = first + worker; item < last; item += plan.chunk_items) {
          const QueryTile tile = params.tile(static_cast<int>(item % plan.slots), 1);
          if (tile.rows == 0 || !params.is_sparse(tile.first_position)) continue;
          if (!params.is_short(tile)) body(tile, static_cast<int>(item / plan.slots), scratch);
        }
      }
    });
  }
}

}  // namespace SKIPTILE_ISA
}  // namespace skiptile::topk
