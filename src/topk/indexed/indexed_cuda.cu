// A block ranks one list's blocks by the indexer's scores, and lists the best.
#include "topk/indexed/indexed.h"
#include "topk/select/ranking.cuh"

namespace skiptile::topk {
namespace {

__device__ __forceinline__ bool has_real_key(const SelectParams& params, const QueryTile& tile,
                                             const IndexedChoice& choice, int block) {
  const int step = params.rules.step;
  for (int key = block * step; key < lesser((block + 1) * step, choice.visible); ++key) {
    if (params.is_real(tile, key)) return true;
  }
  return false;
}

// `scores` is null for a query that takes every block.
__device__ __forceinline__ uint32_t rank_block(const IndexedParams& params, const QueryTile& tile,
                                               const IndexedChoice& choice, int block,
                                               const float* scores) {
  const int shift = params.plan.pooled_shift;
  if (scores != nullptr && shift == 0) {
    return choice.rank(params, tile, block, [&](int key) { return scores[key]; });
  }
  const int step = params.rules.step;
  float pooled = -kInfinity;
  for (int key = block * step;
       scores != nullptr && key < lesser((block + 1) * step, choice.visible); key += 1 << shift) {
    pooled = max_keeping_nan(pooled, scores[key >> shift]);
  }
  const bool is_absent = pooled == -kInfinity && !has_real_key(params, tile, choice, block);
  return is_absent ? IndexedChoice::kAbsent : choice.rank_of(params.rules, block, pooled);
}

template <bool kSharedRanks>
__global__ void __launch_bounds__(kMaxRankingThreads, 1)
    choose_indexed(const __grid_constant__ IndexedParams params, const int first_item) {
  const RankedRow row(params, first_item);
  const QueryTile& tile = row.place.tile;
  if (row.token >= tile.rows) return;
  const IndexedChoice choice(params.rules,
                             row.is_good(params) ? tile.first_position + row.token : -1);
  const float* scores = choice.blocks > params.rules.topk ? row.scores(params.plan) : nullptr;
  Ranking<BlockTeam> ranking(row.ranks<kSharedRanks>(params.plan), choice.blocks);
  int present = 0;
  const auto keep = [&](int block, uint32_t rank) {
    ranking.set(block, rank);
    present += rank != IndexedChoice::kAbsent ? 1 : 0;
  };
  const bool is_plain = scores != nullptr && !params.key_mask.present() &&
                        params.rules.step == 1 << params.plan.pooled_shift;
  if (is_plain) {
    constexpr int kBatch = 8;  // whose loads go out together
#pragma unroll 1
    for (int first = threadIdx.x; first < choice.blocks; first += kBatch * blockDim.x) {
      float pooled[kBatch];
#pragma unroll
      for (int at = 0; at < kBatch; ++at) {
        pooled[at] = scores[lesser<int>(first + at * blockDim.x, choice.blocks - 1)];
      }
#pragma unroll
      for (int at = 0; at < kBatch; ++at) {
        const int block = first + at * blockDim.x;
        if (block < choice.blocks) keep(block, choice.rank_of(params.rules, block, pooled[at]));
      }
    }
  } else {
#pragma unroll 1
    for (int block = threadIdx.x; block < choice.blocks; block += blockDim.x) {
      keep(block, rank_block(params, tile, choice, block, scores));
    }
  }
  const int wanted = lesser(ranking.sum(present), params.rules.topk);
  const ListWriter list = params.out.writer(row.list, tile.first_row + row.token);
  if (wanted > 0) ranking.take_best(wanted, [&](int at, int block) { list.set(at, block); });
  for (int at = wanted + threadIdx.x; at < params.out.count; at += blockDim.x) {
    list.set(at, at == wanted ? choice.unfinished : -1);
  }
}

}  // namespace

void run_cuda(const Context& context, const IndexedParams& params) {
  for_each_chunk(params, [&](SelectParams& chunk, int first) {
    if (!try_hopper_pass(context, chunk, Pass::kShares, first)) {
      launch_row_pass(context, chunk, Pass::kShares, first);
    }
    const RankingLaunch launch(context, chunk.plan);
    gpu::launch(context, launch.has_shared_ranks ? choose_indexed<true> : choose_indexed<false>,
                launch.shape, {chunk}, first);
  });
}

}  // namespace skiptile::topk
