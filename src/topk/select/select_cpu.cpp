#include "topk/select/query_scores.h"

namespace skiptile::topk {
namespace {

// A coarse key is the mean of `coarse` compressed keys whose windows lie end to end, so its logit
// is the mean of theirs. `means` has room for them.
float coarse_log2_sum(const SelectParams& params, const float* logits, int visible, float* means) {
  const int coarse = params.coarse;
  const int overlap = params.rules.overlap;
  int count = 0;
  for (int first = 0; first + (coarse - 1) * overlap < visible; first += coarse) {
    float sum = 0;
    for (int part = 0; part < coarse; ++part) sum += logits[first + part * overlap];
    means[count++] = sum / static_cast<float>(coarse);
  }
  while (count % kLanes != 0) means[count++] = -kInfinity;
  const float largest = largest_of(means, count);
  return largest + __builtin_log2f(sum_of(exponentiate(means, count, largest)));
}

// Turns a head's logits into weights, and returns what makes shares of them.
float weigh(const SelectParams& params, float* logits, int visible, float* spare) {
  constexpr float kHighestShare = 120;  // as an exponent: a group's sum of them is finite
  const int padded = round_up(visible, kPieceKeys);
  const float largest = largest_of(logits, padded);
  if (params.coarse == 1) return 1 / sum_of(exponentiate(logits, padded, largest));
  const float above = largest - coarse_log2_sum(params, logits, visible, spare);
  exponentiate(logits, padded, largest);
  return __builtin_exp2f(above > kHighestShare ? kHighestShare : above);
}

void select_row(const SelectParams& params, const QueryTile& tile, int kv_head,
                const QueryScratch& scratch) {
  const ListWriter list = params.out.writer(kv_head, tile.first_row);
  const Choice choice(params.rules, tile.first_position);
  for (int at = 0; at < params.rules.topk; ++at) {
    if (choice.is_fixed(at)) list.set(at, choice.fixed_block(at));
  }
  if (!choice.needs_scores()) return;

  const int visible = choice.visible;
  memset(scratch.scores, 0, visible * sizeof(float));
  for_each_head(params, tile, kv_head, params.first_compressed(tile), visible, scratch.logits,
                [&](int /*head*/, float* logits) {
                  const float share = weigh(params, logits, visible, scratch.spare);
                  for (int key = 0; key < visible; ++key)
                    scratch.scores[key] += logits[key] * share;
                });
  for (int candidate = 0; candidate < choice.candidates; ++candidate) {
    cpu::store(scratch.spare + candidate, choice.rank(params.rules, candidate, scratch.scores));
  }
  int at = choice.first;
  take_best(scratch.spare, choice.candidates, choice.wanted,
            [&](int candidate) { list.set(at++, choice.first + candidate); });
}

}  // namespace

template <>
void run_cpu<cpu::kIsa>(const SelectParams& params) {
  for_each_query(params, [&](const QueryTile& tile, int kv_head, const QueryScratch& scratch) {
    select_row(params, tile, kv_head, scratch);
  });
}

}  // namespace skiptile::topk
