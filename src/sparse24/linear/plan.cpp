#include "sparse24/linear/plan.h"

namespace skiptile::sparse24 {
namespace {

constexpr int kNarrowTokens = 96;        // enough stages of these fit half of the shared memory
constexpr int kNarrowShortTokens = 128;  // and of these, for a small part of K
constexpr int kMinSplitChunks = 4;
constexpr int kSweepTiles = 16;

// As many as can all run at once. Clusters of three or more leave some multiprocessors unused.
int splits_for(int64_t tiles, int chunks, int slots) {
  for (const int splits : {Schedule::kMaxSplits, 6, 4, 3, 2}) {
    const int usable = splits == 2 ? slots : slots * 3 / 4;
    if (tiles * splits <= usable && splits * kMinSplitChunks <= chunks) return splits;
  }
  return 1;
}

Plan plan_with(size_t tile, const LinearParams& params, int multiprocessors) {
  const TileShape& shape = tiles_for(params.weight.dtype)[tile].shape;
  Schedule schedule;
  // Tensor cores truncate an fp8 sum. Over four chunks, that costs less than rounding to bf16.
  schedule.chunks_per_sum = params.out.dtype == DType::kBFloat16 ? 4 : 1;
  schedule.team_tokens = ceil_div(params.tokens, shape.tokens);
  const int64_t tiles =
      int64_t{ceil_div(params.weight.bands, shape.bands())} * schedule.team_tokens;
  if (!shape.persistent) {
    // A second block helps the narrowest tile if nearly every multiprocessor gets one.
    const bool two_fit = tile == 0 && tiles <= multiprocessors && tiles > multiprocessors * 5 / 6;
    schedule.splits = greater(splits_for(tiles, params.weight.chunks, multiprocessors),
                              two_fit && params.weight.chunks >= 2 * kMinSplitChunks ? 2 : 1);
  } else if (tiles > 4LL * multiprocessors) {
    schedule.team_blocks = 2;
  }
  schedule.team_rows = ceil_div(params.weight.bands, shape.bands() * schedule.team_blocks);
  schedule.sweep_rows = lesser(schedule.team_rows, kSweepTiles / schedule.team_blocks);
  int64_t clusters = int64_t{schedule.team_rows} * schedule.team_tokens;
  if (shape.persistent)
    clusters = lesser<int64_t>(clusters, multiprocessors / schedule.team_blocks);
  // Given the room, clusters of three crowd onto fewer multiprocessors.
  const int narrow_tokens = schedule.splits >= 4 ? kNarrowShortTokens : kNarrowTokens;
  const bool is_narrow = !shape.persistent && shape.tokens <= narrow_tokens;
  const bool leaves_room = shape.consumers == 1 || (is_narrow && schedule.splits != 3);
  return {tile, schedule, clusters * schedule.cluster_blocks(), leaves_room};
}

int64_t nanoseconds(const Tile& tile, const Schedule& schedule, int chunks, int multiprocessors) {
  const int64_t parts =
      int64_t{schedule.team_rows} * schedule.team_tokens * schedule.cluster_blocks();
  const int64_t waves = ceil_div(parts, multiprocessors);
  return waves * ceil_div(chunks, schedule.splits) * tile.chunk_ns +
         (tile.shape.persistent ? 1 : waves) * tile.fixed_ns;
}

}  // namespace

// The fewest tokens are bound by the weight's bytes. Beyond them, the last wave of tiles decides.
Plan plan_linear(const LinearParams& params, int multiprocessors) {
  const std::span<const Tile> tiles = tiles_for(params.weight.dtype);
  if (params.tokens <= tiles[0].shape.tokens) return plan_with(0, params, multiprocessors);
  const bool storable = params.vector_out && params.out.dtype != DType::kFloat32;
  Plan best;
  int64_t least = INT64_MAX;
  for (size_t index = 1; index < tiles.size(); ++index) {
    const Tile& tile = tiles[index];
    if (tile.shape.persistent && !storable) continue;
    const Plan plan = plan_with(index, params, multiprocessors);
    const int64_t time = nanoseconds(tile, plan.schedule, params.weight.chunks, multiprocessors);
    if (time < least) best = plan;
    least = lesser(least, time);
  }
  return best;
}

}  // namespace skiptile::sparse24
