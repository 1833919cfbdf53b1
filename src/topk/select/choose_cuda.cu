// A block writes one query's list.
#include "cuda/early_launch.cuh"
#include "topk/select/choose.cuh"

namespace skiptile::topk {
namespace {

template <bool kSharedRanks>
__global__ void __launch_bounds__(kMaxRankingThreads, 1)
    choose_blocks(const __grid_constant__ SelectParams params, const int first_item) {
  gpu::let_next_kernel_start();
  const RankedRow row(params, first_item);
  const QueryTile& tile = row.place.tile;
  if (row.token >= tile.rows || !params.is_sparse(tile.first_position + row.token)) {
    return gpu::await_previous_kernel();
  }
  const Choice choice =
      row.is_good(params) ? params.choice(tile, row.token) : Choice(params.rules, -1);
  const ListWriter list = params.out.writer(row.place.kv_head, tile.first_row + row.token);
  list_fixed_blocks<BlockTeam>(params.rules, choice, list);
  gpu::await_previous_kernel();
  list_best_blocks<BlockTeam>(params.rules, choice, row.scores(params.plan),
                              row.ranks<kSharedRanks>(params.plan), list);
}

}  // namespace

void launch_choice(const Context& context, const SelectParams& params, int first_item) {
  const RankingLaunch launch(context, params.plan);
  gpu::launch_chained(context, params.plan.kept_pairs > 0,
                      launch.has_shared_ranks ? choose_blocks<true> : choose_blocks<false>,
                      launch.shape, params, first_item);
}

}  // namespace skiptile::topk
