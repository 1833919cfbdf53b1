// A block pools one query's scores, and lists the best blocks with the forced ones.
#include "cuda/early_launch.cuh"
#include "topk/select/ranking.cuh"

namespace skiptile::topk {
namespace {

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
template <class Take>
__device__ __forceinline__ void rank_candidates(const BlockRules& rules, const Choice& choice,
                                                const float* scores, Take take) {
  constexpr int kBatch = 4;  // whose loads go out together
  const bool usual = rules.overlap == 2 && rules.step == 4;
  const int end = usual ? clamped(choice.visible / 4 - choice.first, 0, choice.candidates) : 0;
  const int begin = lesser(choice.first == 0 ? 1 : 0, end);
#pragma unroll 1
  for (int first = begin + threadIdx.x; first < end; first += kBatch * blockDim.x) {
    const auto candidate = [&](int at) { return lesser<int>(first + at * blockDim.x, end - 1); };
    uint32_t ranks[kBatch];
#pragma unroll
    for (int at = 0; at < kBatch; ++at)
      ranks[at] = usual_rank(rules.sum, choice.first + candidate(at), scores);
#pragma unroll
    for (int at = 0; at < kBatch; ++at) {
      if (first + at * blockDim.x < end) take(candidate(at), ranks[at]);
    }
  }
#pragma unroll 1
  for (int other = threadIdx.x; other < choice.candidates - (end - begin); other += blockDim.x) {
    const int candidate = other < begin ? other : other + (end - begin);
    take(candidate, choice.rank(rules, candidate, scores));
  }
}

template <bool kSharedRanks>
__global__ void __launch_bounds__(kMaxRankingThreads, 1)
    choose_blocks(const __grid_constant__ SelectParams params, const int first_item) {
  gpu::let_next_kernel_start();
  const RankedRow row(params, first_item);
  const QueryTile& tile = row.place.tile;
  if (row.token >= tile.rows || !params.is_sparse(tile.first_position + row.token)) {
    return gpu::await_previous_kernel();
  }
  const auto list = [&](int at, int block) {
    params.out.set(row.place.kv_head, tile.first_row + row.token, at, block);
  };
  const Choice choice =
      row.is_good(params) ? params.choice(tile, row.token) : Choice(params.rules, -1);
#pragma unroll 1
  for (int at = threadIdx.x; at < params.rules.topk; at += blockDim.x) {
    if (choice.is_fixed(at)) list(at, choice.fixed_block(at));
  }
  gpu::await_previous_kernel();
  if (!choice.needs_scores()) return;

  Ranking<kSharedRanks> ranking(params.plan, row, choice.candidates);
  rank_candidates(params.rules, choice, row.scores(params.plan),
                  [&](int candidate, uint32_t rank) { ranking.set(candidate, rank); });
  ranking.take_best(choice.wanted, [&](int at, int candidate) {
    list(choice.first + at, choice.first + candidate);
  });
}

}  // namespace

void launch_choice(const Context& context, const SelectParams& params, int first_item) {
  const RankingLaunch launch(context, params.plan);
  gpu::launch_chained(context, params.plan.kept_pairs > 0,
                      launch.has_shared_ranks ? choose_blocks<true> : choose_blocks<false>,
                      launch.shape, params, first_item);
}

}  // namespace skiptile::topk
