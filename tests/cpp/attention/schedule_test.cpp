// The jobs that a GPU would run, walked on the host.
#include <gtest/gtest.h>

#include <set>
#include <vector>

#include "attention/forward/forward.h"
#include "attention/forward/tilings.h"
#include "skiptile/attention.h"

namespace skiptile::attention {
namespace {

constexpr int kMultiprocessors = 132;

EngineParams scheduled(const Shape& shape, Interval reach, const ScheduleLimits& limits = {},
                       int* tiling = nullptr) {
  EngineParams params{};
  params.shape = shape;
  params.mask.sequences = {.count = shape.batch,
                           .longest_queries = shape.queries,
                           .longest_keys = shape.keys,
                           .reach = reach,
                           .kv_heads_together = 3};
  params.mask.sequences.key_lengths.limit = shape.keys;
  const HopperChoice choice =
      choose_hopper_tiling(shape, params.mask, kMultiprocessors, limits).value_or(HopperChoice{});
  params.schedule = choice.schedule;
  if (tiling != nullptr) *tiling = choice.tiling;
  return params;
}

// With the sum of their indices, the count of a row's keys shows one that is missing or repeated.
struct Seen {
  int64_t count = 0;
  int64_t sum = 0;

  void add(int64_t begin, int64_t end) {
    if (end <= begin) return;
    count += end - begin;
    sum += (begin + end - 1) * (end - begin) / 2;
  }
  bool operator==(const Seen&) const = default;
};

void expect_each_pair_once(const EngineParams& params) {
  const Shape& shape = params.shape;
  std::vector<Seen> rows(size_t{1} * shape.all_heads() * shape.queries);
  for (int job = 0; job < params.schedule.jobs(); ++job) {
    Work work{};
    params.plan(job, work);
    KeyTiles tiles(work, params.schedule.tile.keys);
    const int tile_keys = params.schedule.tile.keys;
    const auto visit = [&](const KeyTile& tile) {
      for (int row = 0; row < params.row_count(work); ++row) {
        const Row place = params.row_of(work, row);
        const Interval keys = tile.window.seen_by(place.token - work.queries.begin);
        rows.at((work.batch * shape.heads + place.head) * shape.queries + place.token)
            .add(tile.begin + keys.begin, tile.begin + keys.end);
      }
    };
    // Every other job is walked as Hopper's loaders do.
    for (KeyTile tile{};;) {
      int first_key = 0;
      const uint32_t plain = job % 2 == 0 ? tiles.take_plain(first_key) : 0;
      for (int bit = 0; bit < 32; ++bit) {
        if ((plain >> bit & 1) != 0) visit({first_key + bit * tile_keys, {{0, tile_keys}}, false});
      }
      if (plain != 0) continue;
      if (!tiles.next(tile)) break;
      visit(tile);
    }
  }
  const Interval reach = params.mask.sequences.reach;
  for (size_t row = 0; row < rows.size(); ++row) {
    const int position = shape.keys - shape.queries + static_cast<int>(row % shape.queries);
    Seen expected;
    expected.add(greater(position + reach.begin, 0), lesser(position + reach.end, shape.keys));
    ASSERT_EQ(rows[row], expected) << "row " << row;
  }
}

constexpr Interval kAll{-kUnbounded, kUnbounded};

TEST(Schedule, VisitsEachVisiblePairOnce) {
  std::set<int> splits;
  for (const int head_dim : {64, 72, 96, 128, 192, 256}) {
    for (const auto& [batch, heads, kv_heads, queries, keys] : {std::array{2, 14, 2, 1, 5000},
                                                                {1, 6, 2, 131, 2100},
                                                                {2, 2, 2, 500, 193},
                                                                {47, 3, 3, 2, 4000}}) {
      for (const Interval reach : {kAll, {-kUnbounded, 1}, {-700, 30}}) {
        SCOPED_TRACE(testing::Message() << head_dim << " " << queries << " " << reach.end);
        const EngineParams params =
            scheduled({batch, heads, kv_heads, queries, keys, head_dim, head_dim}, reach);
        splits.insert(params.schedule.splits);
        expect_each_pair_once(params);
      }
    }
  }
  EXPECT_GT(splits.size(), 3U);
}

TEST(Schedule, SplitsOnlyALastWaveThatIsNearlyEmpty) {
  const EngineParams params = scheduled({1, 35, 35, 512, 4096, 256, 256}, kAll);
  EXPECT_EQ(params.schedule.works, 140);
  EXPECT_EQ(params.schedule.whole, kMultiprocessors);
  EXPECT_GT(params.schedule.splits, 1);
  expect_each_pair_once(params);
}

TEST(Schedule, PutsAGroupsHeadsIntoOneTileForDecoding) {
  int tiling = 0;
  const Schedule schedule = scheduled({1, 28, 4, 1, 32768, 128, 128}, kAll, {}, &tiling).schedule;
  EXPECT_EQ(kHopperTilings[tiling].rows(), 64);
  EXPECT_EQ(schedule.tile.heads.value(), 7);
  EXPECT_GT(schedule.jobs(), kMultiprocessors * 9 / 10);
}

TEST(Schedule, KeepsPartialResultsWithinTheirSpace) {
  for (const size_t bytes : {0, 1000, 40'000, 300'000}) {
    const Schedule schedule = scheduled({1, 32, 8, 1, 32768, 64, 256}, kAll, {bytes}).schedule;
    EXPECT_LE(schedule.partial_bytes(256), bytes);
  }
}

TEST(Schedule, HasATilingForEverySizeAndOption) {
  for (int head_dim = 8; head_dim <= kMaxHeadDim; head_dim += 8) {
    for (const int value_dim : {8, head_dim, kMaxHeadDim}) {
      for (const int block : {0, 64, 128}) {
        Mask mask;
        mask.sequences = {.count = 1, .longest_queries = 900, .longest_keys = 900};
        mask.sequences.block_size = block;
        const auto choice = choose_hopper_tiling({1, 2, 2, 900, 900, head_dim, value_dim}, mask,
                                                 kMultiprocessors, {.scales_logits = true});
        ASSERT_TRUE(choice.has_value());
        const HopperTiling& tiling = kHopperTilings[choice.value_or(HopperChoice{}).tiling];
        EXPECT_TRUE(tiling.has(HopperTiling::kScales));
        EXPECT_GE(tiling.value_dim, value_dim);
      }
    }
  }
}

TEST(Schedule, ReadsQuantisedBlocksAtTheirOwnWidthAndAlignment) {
  for (int head_dim = 8; head_dim <= kMaxHeadDim; head_dim += 8) {
    for (const int queries : {1, 900, 90'000}) {
      const Shape shape{1, 2, 2, queries, 900, head_dim, 8};
      Mask mask;
      mask.sequences = {.count = 1, .longest_queries = queries, .longest_keys = 900};
      const HopperChoice choice =
          choose_hopper_tiling(shape, mask, kMultiprocessors, {.format = KeyFormat::kQuantised})
              .value_or(HopperChoice{});
      Cutter cut(nullptr);
      EXPECT_EQ(kQuantisedTilings[choice.tiling].head_dim,
                cut_quantised_keys(cut, Device::cuda(), shape).layout.columns);
      EXPECT_EQ(choice.schedule.tile.key_alignment, kBlockKeys);
    }
  }
}

size_t gpu_workspace(int64_t heads, int64_t tokens) {
  const Tensor x =
      Tensor::contiguous(nullptr, DType::kBFloat16, {1, tokens, heads, 128}, Device::cuda());
  return workspace_bytes(x, x);
}

TEST(Schedule, NeedsLittleWorkspaceBeyondTwoWavesOfSplits) {
  constexpr size_t kTwoWaves = size_t{2} * kMultiprocessors * 192 * (128 + 2) * sizeof(float);
  for (int64_t tokens = 1; tokens < 4'000'000; tokens = tokens * 5 / 4 + 1) {
    EXPECT_LE(gpu_workspace(3, tokens), kTwoWaves + tokens / 16 + 64);
  }
}

}  // namespace
}  // namespace skiptile::attention
