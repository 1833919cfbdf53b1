// The walk over a list of blocks, which only the GPU's kernels take.
#include "attention/lists/lists.h"

#include <vector>

#include "support.h"

namespace skiptile::test {
namespace {

using attention::kBlockKeys;
using attention::ListRules;
using attention::ListWalk;
using attention::Sight;

constexpr int kKeys = 4500;
constexpr int kFirstSummary = 4544;
constexpr uint32_t kList[] = {0x80000005, 0, 0x48};  // blocks 0, 2, 31, 67 and the short 70

// How many keys each row of k stands for, as one query sees it.
template <int kTileKeys>
std::vector<int> weights_of_rows(const Sight& sight, int first_query, int query) {
  std::vector<int> weights(kFirstSummary + 4 * kBlockKeys);
  ListWalk<kTileKeys> walk(kList, sight);
  for (int left = walk.tile_count(5, sight); left > 0; --left) {
    const auto tile = walk.next(kFirstSummary);
    ListRules rules{};
    walk.describe(tile, first_query, rules);
    for (int column = 0; column < kTileKeys; ++column) {
      const auto [shown, reach] = rules.boxes[column / kBlockKeys];
      const int at = column % kBlockKeys;
      const bool sees = (shown >> at & 1) != 0 && at < reach + query - first_query;
      const int weight = rules.steps == ListRules::kSummaries
                             ? static_cast<int>(shown >> at / 2 & 1) * 32
                         : rules.steps == ListRules::kPlain ? 1
                                                            : static_cast<int>(sees);
      if (weight != 0) weights.at(tile.rows[column / kBlockKeys] + at) += weight;
    }
  }
  return weights;
}

bool is_listed(int key) { return (kList[key / kBlockKeys / 32] >> key / kBlockKeys % 32 & 1) != 0; }

TEST(Lists, CountEachKeyOnceExactlyOrInASummary) {
  std::vector<int> expected(kFirstSummary + 4 * kBlockKeys);
  for (int key = 0; key < kKeys; ++key) ++expected[is_listed(key) ? key : kFirstSummary + key / 32];
  const Sight sight{kKeys, attention::kUnbounded, nullptr};
  EXPECT_EQ(weights_of_rows<64>(sight, 0, 5), expected);
  EXPECT_EQ(weights_of_rows<128>(sight, 0, 5), expected);
}

TEST(Lists, HideLaterKeysAndPadding) {
  const std::vector<uint64_t> shown(ceil_div(kKeys, kBlockKeys), ~0ULL << 3);
  const Sight sight{kKeys, 4000, shown.data()};
  std::vector<int> expected(kFirstSummary + 4 * kBlockKeys);
  for (int key = 0; key <= 4300; ++key)
    expected[key] = is_listed(key) && key % kBlockKeys >= 3 ? 1 : 0;
  EXPECT_EQ(weights_of_rows<64>(sight, 256, 300), expected);
  EXPECT_EQ(weights_of_rows<128>(sight, 256, 300), expected);
}

}  // namespace
}  // namespace skiptile::test
