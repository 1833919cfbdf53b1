// A team of threads pools one query's scores, and lists the best blocks with the forced ones.
#pragma once

#include "topk/select/ranking.cuh"

namespace skiptile::topk {

// The usual window of five scores, in two loads.
__device__ __forceinline__ uint32_t usual_rank(bool sum, int block, const float* scores) {
  const float before = scores[4 * block - 1];
  const float4 own = reinterpret_cast<const float4*>(scores)[block];
  const float pooled = sum ? before + 2 * own.x + 2 * own.y + 2 * own.z + own.w
                           : max_keeping_nan(max_keeping_nan(max_keeping_nan(before, own.x), own.y),
                                             max_keeping_nan(own.z, own.w));
  return __float_as_uint(pooled) & 0x7fffffffU;
}

// Calls take(candidate, rank) for this thread's share.
template <class Team, class Take>
__device__ __forceinline__ void rank_candidates(const BlockRules& rules, const Choice& choice,
                                                const float* scores, Take take) {
  constexpr int kBatch = Team::kBatch;
  const bool usual = rules.overlap == 2 && rules.step == 4;
  const int end = usual ? clamped(choice.visible / 4 - choice.first, 0, choice.candidates) : 0;
  const int begin = lesser(choice.first == 0 ? 1 : 0, end);
#pragma unroll 1
  for (int first = begin + Team::thread(); first < end; first += kBatch * Team::size()) {
    const auto candidate = [&](int at) { return lesser<int>(first + at * Team::size(), end - 1); };
    uint32_t ranks[kBatch];
#pragma unroll
    for (int at = 0; at < kBatch; ++at)
      ranks[at] = usual_rank(rules.sum, choice.first + candidate(at), scores);
#pragma unroll
    for (int at = 0; at < kBatch; ++at) {
      if (first + at * Team::size() < end) take(candidate(at), ranks[at]);
    }
  }
#pragma unroll 1
  for (int other = Team::thread(); other < choice.candidates - (end - begin);
       other += Team::size()) {
    const int candidate = other < begin ? other : other + (end - begin);
    take(candidate, choice.rank(rules, candidate, scores));
  }
}

template <class Team>
__device__ __forceinline__ void list_fixed_blocks(const BlockRules& rules, const Choice& choice,
                                                  ListWriter list) {
#pragma unroll 1
  for (int at = Team::thread(); at < rules.topk; at += Team::size()) {
    if (choice.is_fixed(at)) list.set(at, choice.fixed_block(at));
  }
}

template <class Team>
__device__ __forceinline__ void list_best_blocks(const BlockRules& rules, const Choice& choice,
                                                 const float* scores, uint32_t* ranks,
                                                 ListWriter list) {
  if (!choice.needs_scores()) return;
  Ranking<Team> ranking(ranks, choice.candidates);
  rank_candidates<Team>(rules, choice, scores,
                        [&](int candidate, uint32_t rank) { ranking.set(candidate, rank); });
  ranking.take_best(choice.wanted, [&](int at, int candidate) {
    list.set(choice.first + at, choice.first + candidate);
  });
}

}  // namespace skiptile::topk
