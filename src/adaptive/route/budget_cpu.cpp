// Finds the rank at which a budget of pairs is spent, from histograms of its halves.
#include <algorithm>

#include "adaptive/steps_cpu.h"

namespace skiptile::adaptive {
inline namespace SKIPTILE_ISA {
namespace {

constexpr int kBinBits = 16;
static_assert(kHistogramBins == 1 << kBinBits);

int64_t pairs_in(const Sight& sight, Interval rows, int block) {
  if (sight.reach(rows.begin, block) >= kBlockKeys) {
    return int64_t{rows.size()} * count_wide_bits(sight.in_block(block));
  }
  int64_t pairs = 0;
  for (int row = rows.end - 1; row >= rows.begin && sight.reach(row, block) > 0; --row) {
    pairs += count_wide_bits(sight.seen_by(row, block));
  }
  return pairs;
}

// Adds the (query, key) pairs of each rank to bin_of(rank), unless that is negative.
template <class BinOf>
void count_pairs(const Entry& entry, const BinOf& bin_of) {
  std::fill_n(entry.histogram, kHistogramBins, 0);
  const Pieces tiles = entry.tiles();
  const Pieces blocks = entry.blocks();
  for (int head = 0; head < entry.shape.heads; ++head) {
    for (int tile = 0; tile < tiles.count(); ++tile) {
      const Rank* ranks = entry.ranks_of(head, tile);
      for (int block = 0; block < blocks.count(); ++block) {
        const int bin = bin_of(ranks[block]);
        if (bin >= 0) entry.histogram[bin] += pairs_in(entry.sight, tiles[tile], block);
      }
    }
  }
}

void count_upper_halves(const Entry& entry) {
  count_pairs(entry, [](Rank rank) { return static_cast<int>(rank >> kBinBits); });
}

// Takes the bins of a histogram from the top down.
struct Spending {
  const Entry& entry;
  int lowest;  // that has been taken
  int64_t pairs;

  // No score shares a bin with the blocks that are always taken.
  static Spending of_upper_halves(const Entry& entry) {
    constexpr int kTop = kAlwaysTaken >> kBinBits;
    return {entry, kTop, entry.histogram[kTop]};
  }

  double density_of(int64_t count) const {
    return static_cast<double>(count) / entry.visible_pairs;
  }
  void take_up_to(double density, int floor) {
    while (lowest > floor && density_of(pairs + entry.histogram[lowest - 1]) <= density) {
      pairs += entry.histogram[--lowest];
    }
  }
};

}  // namespace

Level level_for(const Entry& entry, double density) {
  count_upper_halves(entry);
  Spending upper = Spending::of_upper_halves(entry);
  upper.take_up_to(density, 1);
  const Rank bin = upper.lowest - 1;
  count_pairs(entry, [&](Rank rank) {
    return rank >> kBinBits == bin ? static_cast<int>(rank % kHistogramBins) : -1;
  });
  Spending lower{entry, kHistogramBins, upper.pairs};
  lower.take_up_to(density, 1);
  return {(bin << kBinBits) + lower.lowest, lower.density_of(lower.pairs)};
}

void find_levels(const Entry& entry, std::span<Level, kLevels> levels) {
  count_upper_halves(entry);
  Spending spending = Spending::of_upper_halves(entry);
  for (Level& level : levels) {
    spending.take_up_to(level.density, 1);
    level = {static_cast<Rank>(spending.lowest) << kBinBits, spending.density_of(spending.pairs)};
  }
}

}  // namespace SKIPTILE_ISA
}  // namespace skiptile::adaptive
