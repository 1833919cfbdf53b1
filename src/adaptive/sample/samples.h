// Under a causal mask, every 16th query scores the exact keys. A unit is a tile of one head.
#pragma once

#include "adaptive/geometry.h"

namespace skiptile::adaptive {

inline constexpr int kUnitSamples = 8;

// A unit's samples against one block: the logarithms of their sums of weights.
struct alignas(32) BlockLogs {
  float of_sample[kUnitSamples];
};

// The last of each 16, so that a prompt's last query is one.
SKIPTILE_HD int sample_row(int queries, int tile, int sample) {
  return lesser(tile * kTileQueries + (sample + 1) * (kTileQueries / kUnitSamples), queries) - 1;
}

// Some tiles of every head, whose logarithms are kept at one time.
class Slab {
 public:
  SKIPTILE_HD Slab(const Shape& shape, Interval tiles, BlockLogs* logs)
      : tiles_(tiles),
        group_(shape.group()),
        blocks_(ceil_div(shape.keys, kBlockKeys)),
        logs_(logs) {}

  // The tiles that fit into about `bytes`.
  static Pieces cut(const Shape& shape, int64_t bytes) {
    const int tiles = ceil_div(shape.queries, kTileQueries);
    const int64_t fit =
        bytes / int64_t{sizeof(BlockLogs)} / greater<int64_t>(logs_per_tile(shape), 1);
    return {tiles, static_cast<int>(clamped<int64_t>(fit, 1, tiles))};
  }
  static int64_t logs_per_tile(const Shape& shape) {
    return int64_t{shape.heads} * ceil_div(shape.keys, kBlockKeys);
  }

  // Units count within a kv head, with its heads running fastest.
  SKIPTILE_HD int units() const { return tiles_.size() * group_; }
  SKIPTILE_HD int tile(int unit) const { return tiles_.begin + unit / group_; }
  SKIPTILE_HD int head(int kv_head, int unit) const { return kv_head * group_ + unit % group_; }
  SKIPTILE_HD BlockLogs* logs(int kv_head, int unit) const {
    return logs_ + (int64_t{kv_head} * units() + unit) * blocks_;
  }

 private:
  Interval tiles_;
  int group_;
  int blocks_;
  BlockLogs* logs_;
};

// Whether a block holds a tile's own keys, or comes just before those.
SKIPTILE_HD bool is_near(const Sight& sight, Interval rows, int block) {
  return sight.reach(rows.begin, block) <= 2 * kBlockKeys;
}

// For a block that the tile's last query reaches. That of the first real key is always taken too.
SKIPTILE_HD Rank causal_rank(const Sight& sight, int first_key, Interval rows, int block,
                             float score, int head) {
  if (sight.in_block(block) == 0) return 0;
  if (block == first_key / kBlockKeys || is_near(sight, rows, block)) return kAlwaysTaken;
  return rank_of(score, head * kMostTiles + rows.begin / kTileQueries, block);
}

SKIPTILE_HD float score_of(const BlockLogs& logs, const BlockLogs& totals) {
  float squares = 0;
  SKIPTILE_UNROLL
  for (int sample = 0; sample < kUnitSamples; ++sample) {
    const float share = attention::share_of(logs.of_sample[sample], totals.of_sample[sample]);
    squares += share * share;
  }
  return squares;
}

}  // namespace skiptile::adaptive
