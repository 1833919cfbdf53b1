#include "cpu/interrupt.h"
#include "cpu/threads.h"
#include "topk/head_products.h"
#include "topk/select/select.h"

namespace skiptile::topk {
namespace {

constexpr int64_t kLogitsBetweenInterrupts = 1 << 24;  // of each worker

static_assert(SelectPlan::kCpuHeads == kHeadsAtOnce, "the plan sizes the logits");

void score_keys(const SelectParams& params, const QueryTile& tile, int kv_head, int visible,
                float* scores, float* logits) {
  const int64_t pitch = params.plan.pitch;
  const int64_t first = params.first_compressed(tile.sequence, tile.k_length);
  const int padded = round_up(visible, kPieceKeys);
  memset(scores, 0, padded * sizeof(float));
  Piece piece;
  for (int head = 0; head < params.group && visible > 0; head += kHeadsAtOnce) {
    const int heads = lesser(kHeadsAtOnce, params.group - head);
    Channels queries[kHeadsAtOnce];
    read_queries(params, tile, kv_head * params.group + head, heads, queries);
    for (int key = 0; key < visible; key += kPieceKeys) {
      piece.load(params, params.compressed, lesser(kPieceKeys, visible - key), [&](int row) {
        return params.compressed_place(tile.sequence, first, key + row, kv_head);
      });
      piece.multiply_keys(queries, logits + key, pitch);
    }
    for (int member = 0; member < heads; ++member) {
      float* row = logits + member * pitch;
      const float share = 1 / sum_of(exponentiate(row, padded, largest_of(row, padded)));
      for (int key = 0; key < padded; ++key) scores[key] += row[key] * share;
    }
  }
}

void select_row(const SelectParams& params, const QueryTile& tile, int kv_head, float* scratch) {
  const Choice choice(params.rules, tile.first_position);
  for (int at = 0; at < params.rules.topk; ++at) {
    if (choice.is_fixed(at)) params.out.set(kv_head, tile.first_row, at, choice.fixed_block(at));
  }
  if (!choice.needs_scores()) return;

  const int64_t pitch = params.plan.pitch;
  score_keys(params, tile, kv_head, choice.visible, scratch, scratch + pitch);
  float* stored_ranks = scratch + (1 + kHeadsAtOnce) * pitch;
  const auto rank_of = [&](int candidate) { return cpu::load<uint32_t>(stored_ranks + candidate); };
  for (int candidate = 0; candidate < choice.candidates; ++candidate) {
    cpu::store(stored_ranks + candidate, choice.rank(params.rules, candidate, scratch));
  }
  const auto count_reaching = [&](uint32_t rank) {
    int count = 0;
    for (int candidate = 0; candidate < choice.candidates; ++candidate) {
      count += rank_of(candidate) >= rank ? 1 : 0;
    }
    return count;
  };
  const uint32_t threshold = find_threshold(0, 0x7fffffff, choice.wanted, count_reaching);
  int ties = choice.wanted - count_reaching(threshold + 1);
  for (int candidate = 0, at = choice.first; candidate < choice.candidates; ++candidate) {
    if (rank_of(candidate) > threshold || (rank_of(candidate) == threshold && ties-- > 0)) {
      params.out.set(kv_head, tile.first_row, at++, choice.first + candidate);
    }
  }
}

}  // namespace

template <>
void run_cpu<cpu::kIsa>(const SelectParams& params) {
  const SelectPlan& plan = params.plan;
  const int64_t items = int64_t{plan.slots} * params.shape.kv_heads;
  const int64_t item_logits = int64_t{plan.pitch} * params.group + 64;
  const int64_t round_items = ceil_div(kLogitsBetweenInterrupts, item_logits) * plan.chunk_items;
  for (int64_t first = 0; first < items; first += round_items) {
    cpu::allow_interrupt();
    const int64_t last = lesser(first + round_items, items);
    const int64_t cost = ceil_div(last - first, plan.chunk_items) * item_logits;
    // Each worker owns a part of the workspace, and takes every so many rows.
    cpu::parallel_for(plan.chunk_items, cost, [&](int64_t begin, int64_t end) {
      for (int64_t worker = begin; worker < end; ++worker) {
        for (int64_t item = first + worker; item < last; item += plan.chunk_items) {
          const QueryTile tile = params.tile(static_cast<int>(item % plan.slots), 1);
          if (tile.rows == 0 || !params.is_sparse(tile.first_position)) continue;
          select_row(params, tile, static_cast<int>(item / plan.slots),
                     params.scratch + worker * plan.item_floats);
        }
      }
    });
  }
}

}  // namespace skiptile::topk
