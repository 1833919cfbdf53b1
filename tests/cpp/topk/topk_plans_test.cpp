// The GPU's index arithmetic for top-k block attention, run on the host.
#include <algorithm>
#include <utility>

#include "topk/attend/attend.h"
#include "topk/attend/masked.h"
#include "topk/select/select.h"
#include "topk_batch.h"

namespace skiptile::test {
namespace {

// No check reads the values of a GPU's tensor, so host memory can stand behind it.
Tensor on_gpu(Tensor tensor) {
  tensor.device = Device::cuda();
  return tensor;
}

Tensor gpu_shape(std::initializer_list<int64_t> shape, DType dtype = DType::kBFloat16) {
  alignas(16) static std::byte never_read;
  return Tensor::contiguous(&never_read, dtype, shape, Device::cuda());
}

topk::Problem packed_on_gpu(int64_t rows, int64_t keys, int64_t group, const Config& config,
                            const topk::Sequences& sequences = {}) {
  const Context context{Device::cuda()};
  const Tensor k = gpu_shape({keys, kKvHeads, 128});
  return topk::packed_problem({"test", context}, gpu_shape({rows, kKvHeads * group, 128}), k, k,
                              config, {sequences});
}

// A row's sequence, position, first key and number of keys, once for each tile that holds it.
std::vector<std::vector<Index>> places_in_tiles(const topk::Problem& problem, int tile_rows) {
  std::vector<std::vector<Index>> places(problem.rows);
  for (int slot = 0; slot < problem.slots(tile_rows); ++slot) {
    const topk::QueryTile tile = problem.tile(slot, tile_rows);
    EXPECT_TRUE(tile.rows >= 0 && tile.rows <= tile_rows);
    for (int token = 0; token < tile.rows; ++token) {
      places.at(tile.first_row + token)
          .push_back({tile.sequence, tile.first_position + token, tile.k_begin, tile.k_length});
    }
  }
  return places;
}

TEST(QueryTiles, HoldEachRowOfAPackedBatchOnce) {
  for (int round = 0; round < 300; ++round) {
    Lengths lengths(random_integer(0, 6));
    for (Length& length : lengths) {
      length.queries = random_integer(0, 2) == 0 ? 0 : random_integer(1, 40);
      length.keys = length.queries + random_integer(0, 9);
    }
    int64_t row = random_integer(0, 1) * random_integer(0, 20);
    const Array cu_q = offsets_of(lengths, &Length::queries, DType::kInt32, row);
    const Array cu_k = offsets_of(lengths, &Length::keys, DType::kInt32);
    const topk::Problem problem = packed_on_gpu(last_of(cu_q) + random_integer(0, 2), last_of(cu_k),
                                                1, kSmall, {on_gpu(cu_q), on_gpu(cu_k), 40, 49});
    std::vector<std::vector<Index>> exact(problem.rows);
    for (int64_t sequence = 0, first_key = 0; sequence < std::ssize(lengths); ++sequence) {
      const auto [queries, keys] = lengths[sequence];
      for (int64_t position = keys - queries; position < keys; ++position) {
        exact[row++].push_back({sequence, position, first_key, keys});
      }
      first_key += keys;
    }
    const auto tile_rows = static_cast<int>(random_integer(1, round % 2 == 0 ? 8 : 64));
    ASSERT_EQ(places_in_tiles(problem, tile_rows), exact) << tile_rows << " rows in a tile";
  }
}

// Sequences may then overlap, but each row must still be cleared or written.
TEST(QueryTiles, StayInsideTheTensorsWithBadOffsets) {
  constexpr int kRows = 60;
  for (int round = 0; round < 300; ++round) {
    const Array offsets(DType::kInt64, {random_integer(2, 7)});
    fill_with_integers(offsets, -10, kRows + 10);
    if (round % 4 == 0) set(offsets, {1}, round % 8 == 0 ? 0x1p62 : -0x1p63);
    const topk::Problem problem = packed_on_gpu(
        kRows, kRows, 1, kSmall, {.cu_seqlens_q = on_gpu(offsets), .max_seqlen_q = 50});
    const auto places = places_in_tiles(problem, static_cast<int>(random_integer(1, 16)));
    for (int row = 0; row < kRows; ++row) {
      ASSERT_TRUE(!places[row].empty() || !problem.sequences.around(row).holds(row));
      for (const Index& place : places[row]) {
        ASSERT_TRUE(place[1] >= 0 && place[1] < place[3] && place[3] <= problem.longest_k);
        ASSERT_TRUE(place[2] >= 0 && place[2] + place[3] <= kRows);
      }
    }
  }
}

TEST(QueryTiles, HoldEachRowOfAPagedBatchOnce) {
  constexpr int64_t kTokens = 7;
  const Context context{Device::cuda()};
  const Tensor k = gpu_shape({9, 16, 1, 64});
  const Array lengths = Array::vector(DType::kInt32, {48, 0, kTokens, 33, 0});
  const Checker check("test", context);
  const Paging paging = topk::check_paging(
      check, {"k", k}, {"v", k}, {gpu_shape({5, 3}, DType::kInt32), on_gpu(lengths)}, kTokens);
  const topk::Problem problem = topk::paged_problem(check, gpu_shape({5, kTokens, 1, 64}), {"k", k},
                                                    k, paging, kSmall, std::nullopt);
  std::vector<std::vector<Index>> exact;
  for (int64_t sequence = 0; sequence < lengths.size(0); ++sequence) {
    const auto keys = static_cast<int64_t>(get(lengths, {sequence}));
    for (int64_t position = keys - kTokens; position < keys; ++position) {
      exact.push_back({{sequence, position, 0, keys}});
    }
  }
  for (int rows = 1; rows <= kTokens + 1; ++rows) EXPECT_EQ(places_in_tiles(problem, rows), exact);
}

TEST(GpuPlans, KeepTheWorkspaceSmallAt128kTokens) {
  constexpr int64_t kTokens = 128 << 10;
  constexpr size_t kLimit = size_t{512} << 20;
  constexpr Config kNsa{.topk = 16, .local_blocks = 2, .pooling = Pooling::kSum};
  for (const auto& [config, kv_heads] : {std::pair(Config{}, 2), std::pair(kNsa, 4)}) {
    const int heads = 16 * kv_heads;
    for (const int64_t queries : Index{1, 100, 4096, kTokens}) {
      EXPECT_LT(topk::attention_workspace_bytes(gpu_shape({queries, heads, 128}),
                                                gpu_shape({kTokens, kv_heads, 128}), config),
                kLimit);
    }
    const Tensor k = gpu_shape({kTokens, 64, kv_heads, 128});
    for (const int64_t batch : {1, 16, 1024}) {
      EXPECT_LT(topk::decode_workspace_bytes(gpu_shape({batch, 4, heads, 128}),
                                             {k, k, gpu_shape({kTokens, 4, kv_heads, 128})},
                                             gpu_shape({batch, kTokens / 64}, DType::kInt32),
                                             gpu_shape({batch}, DType::kInt32), config),
                kLimit);
    }
  }
}

TEST(GpuPlans, KeepTheWorkspaceUnderAGibibyteAtAMillionTokens) {
  constexpr int64_t kTokens = 1 << 20;
  constexpr size_t kLimit = size_t{1} << 30;
  const auto tokens_of = [](int64_t heads, int64_t size) {
    return gpu_shape({kTokens, heads, size});
  };
  for (const Config& config : {Config{}, Config::minicpm4()}) {
    EXPECT_LT(topk::attention_workspace_bytes(tokens_of(32, 128), tokens_of(2, 128), config),
              kLimit);
  }
  const Config nsa{.topk = 16, .local_blocks = 2, .pooling = Pooling::kSum};
  const Tensor k = tokens_of(4, 128);
  const Tensor compressed = gpu_shape({topk::compressed_rows(kTokens, nsa), 4, 128});
  EXPECT_LT(topk::nsa_workspace_bytes(
                {tokens_of(64, 128), k, k, compressed, compressed, tokens_of(64, 3)}, nsa),
            kLimit);
  EXPECT_LT(topk::select_indexed_workspace_bytes(k, tokens_of(1, 128), Config::minimax_m3()),
            kLimit);
  EXPECT_LT(topk::select_indexed_workspace_bytes(tokens_of(16, 256),
                                                 gpu_shape({kTokens / 4, 1, 256}), Config::qwen4()),
            kLimit);
  EXPECT_LT(topk::attend_workspace_bytes(tokens_of(16, 256), tokens_of(2, 256), Config::qwen4()),
            kLimit);
}

// For queries up to `position`.
void expect_rows_to_fit(const topk::Problem& problem, const topk::SelectPlan& plan, int position) {
  using Plan = topk::SelectPlan;
  const topk::Choice last(problem.rules, position);
  if (!last.needs_scores()) return;
  EXPECT_GE(plan.pitch, round_up(last.visible, Plan::kTileKeys));
  for (const topk::KeySplits splits : {plan.sums, plan.shares}) {
    EXPECT_GE(splits.count * splits.keys, last.visible);
    EXPECT_EQ(splits.keys % Plan::kTileKeys, 0);
    EXPECT_LE(splits.keys, Plan::kMaxSplitKeys);
  }
  EXPECT_GE(plan.blocks, round_up(last.candidates, 4));
  const int ranks = plan.blocks > Plan::kSharedCandidates ? plan.blocks : 0;
  EXPECT_GE(plan.scores_at, plan.sums.count * plan.columns());
  EXPECT_GE(plan.item_floats,
            plan.scores_at + plan.tile_rows * (plan.pitch + ranks) + plan.kept_pairs * plan.pitch);
  EXPECT_EQ(plan.item_floats % 4, 0) << "scores are read four at a time";
}

void expect_plan_to_fit(const topk::Problem& problem, const topk::SelectPlan& plan) {
  EXPECT_GE(1 << plan.group_shift, problem.group);
  EXPECT_LE(plan.tile_rows << plan.group_shift, plan.columns());
  EXPECT_LE(plan.kept_pairs, topk::SelectPlan::kMaxKeptPairs);
  EXPECT_EQ(plan.kept_pairs % 16, 0);
  expect_rows_to_fit(problem, plan, problem.longest_k - 1);
  int first = 0;
  while (first < plan.slots * kKvHeads) {
    const topk::SelectPlan chunk = plan.for_chunk(problem, first);
    ASSERT_GE(chunk.chunk_items, 1);
    ASSERT_LE(chunk.chunk_items * chunk.item_floats, plan.chunk_items * plan.item_floats);
    const topk::QueryTile longest = problem.tile(plan.slot_of(first, kKvHeads), plan.tile_rows);
    expect_rows_to_fit(problem, chunk, longest.last_position());
    first += chunk.chunk_items;
  }
  EXPECT_EQ(first, plan.slots * kKvHeads);
}

void expect_plan_to_fit(const topk::Problem& problem, const topk::AttendPlan& plan) {
  EXPECT_GE(plan.padded_group, problem.group);
  EXPECT_LE(plan.tile_rows * plan.padded_group, 16 * topk::AttendPlan::kConsumerWarps);
  EXPECT_TRUE(plan.tile_rows >= 1 && plan.tile_rows <= 32) << "a token is a bit of a word";
  EXPECT_LE(std::min(plan.tile_rows, problem.longest_q) * plan.padded_group, 16 * (plan.warps - 1));
  EXPECT_GE(plan.resident, 1);
  EXPECT_LE(plan.resident * plan.warps, topk::AttendPlan::kConsumerWarps + 1);
  EXPECT_GE(plan.splits, 1);
  const int64_t partial_rows =
      plan.splits > 1 ? int64_t{problem.rows} * problem.shape.heads * plan.splits : 0;
  EXPECT_GE(plan.bytes, partial_rows * (problem.shape.head_dim + 1) * sizeof(float));
}

TEST(GpuPlans, FitTheKernelsForEveryGroup) {
  for (int group = 1; group <= topk::kMaxGroup; ++group) {
    for (const int64_t keys : {1, 6144, 6145, 100'001, topk::kMaxKeys}) {
      for (const int64_t rows : {int64_t{1}, std::min<int64_t>(5, keys), keys}) {
        SCOPED_TRACE(testing::PrintToString(Index{group, rows, keys}));
        const topk::Problem problem = packed_on_gpu(rows, keys, group, {});
        expect_plan_to_fit(problem, topk::SelectPlan(problem, Device::cuda()));
        expect_plan_to_fit(problem, topk::AttendPlan(problem, Device::cuda()));
        const topk::Problem sparser =
            packed_on_gpu(rows, keys, group, {.topk = 16, .local_blocks = 2});
        expect_plan_to_fit(sparser, topk::AttendPlan(sparser, Device::cuda()));
      }
    }
  }
}

TEST(GpuPlans, GiveHopperWholeWarpgroups) {
  for (int group = 1; group <= topk::kMaxGroup; ++group) {
    const auto plan = topk::AttendPlan::for_warpgroups(packed_on_gpu(9000, 9000, group, {}));
    const int pairs = plan.tile_rows * plan.padded_group;
    EXPECT_GE(plan.padded_group, group);
    EXPECT_LE(plan.tile_rows, 32);
    EXPECT_EQ(pairs % 64, 0);
    EXPECT_LE(pairs, topk::AttendPlan::kWarpgroupPairs);
    EXPECT_EQ(16 * (plan.warps - 1), pairs);
  }
}

TEST(MaskedPass, LeavesWholeWavesOfTilesToGather) {
  constexpr int kTileRows = 12;
  constexpr int kBreakEven = 230 * 64;
  for (const auto& [rows, keys] : {std::pair{16384, 16384}, {131072, 131072}, {9001, 20000}}) {
    const int64_t end = topk::masked_pass_end(packed_on_gpu(rows, keys, 16, {}));
    EXPECT_GE(end, kBreakEven);
    EXPECT_LT(end, kBreakEven + 132 / kKvHeads * kTileRows);
    EXPECT_EQ((end - (keys - rows)) % kTileRows, 0);
    EXPECT_EQ(ceil_div(keys - end, kTileRows) * kKvHeads % 132, 0);
  }
}

TEST(KeySplits, CoverTheKeysAndFillAnIdleGpu) {
  constexpr int kResident = 132;
  for (const int keys : {1, 128, 129, 8191, 125'000}) {
    for (const int items : {1, 100, 133, 4096}) {
      const topk::KeySplits splits = topk::KeySplits::even(keys, 8, items, kResident);
      EXPECT_LE(splits.count, 8);
      EXPECT_EQ(splits.count, ceil_div(keys, splits.keys));
      EXPECT_EQ(splits.keys % topk::SelectPlan::kWideTileKeys, 0);
    }
  }
  EXPECT_EQ(topk::KeySplits::even(8192, 8, 1, kResident).count, 8);
  EXPECT_EQ(topk::KeySplits::even(8192, 8, kResident, kResident).count, 1);
}

TEST(FindThreshold, CutsAtOrAmongTies) {
  constexpr int64_t kHighest = 0x7fffffff;
  for (int round = 0; round < 600; ++round) {
    const int64_t spread = Index{0, 3, kHighest}[round % 3];
    const int64_t base = round % 2 == 0 ? 0 : kHighest - spread;
    std::vector<uint32_t> ranks(random_integer(2, 20));
    for (uint32_t& rank : ranks) rank = base + random_integer(0, spread);
    const auto wanted = static_cast<int>(random_integer(1, std::ssize(ranks) - 1));
    const auto reaching = [&](uint32_t rank) {
      return static_cast<int>(
          std::count_if(ranks.begin(), ranks.end(), [&](uint32_t at) { return at >= rank; }));
    };
    const auto [lowest, highest] = std::minmax_element(ranks.begin(), ranks.end());
    for (const uint32_t threshold : {topk::find_threshold(*lowest, *highest, wanted, reaching),
                                     topk::find_threshold(0, kHighest, wanted, reaching)}) {
      ASSERT_GE(reaching(threshold), wanted);
      ASSERT_LE(reaching(threshold + 1), wanted);
    }
  }
}

}  // namespace
}  // namespace skiptile::test
