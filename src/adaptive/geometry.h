// How regrouped tokens are cut up, sampled and ranked.
#pragma once

#include <cfloat>

#include "attention/plan/tiles.h"

namespace skiptile::adaptive {

using attention::Interval;

inline constexpr int kRunKeys = 32;    // that share a summary
inline constexpr int kBlockKeys = 64;  // that are chosen together
inline constexpr int kBlockRuns = kBlockKeys / kRunKeys;
inline constexpr int kTileQueries = 128;
// Longer inputs get larger tiles, so that the table of ranks grows only with the keys.
inline constexpr int kMostTiles = 1024;
inline constexpr int kTileSamples = 32;  // means of neighbouring queries, which score the blocks
inline constexpr int kFeatures = 16;
inline constexpr int kProbes = 256;  // of each head

// Consecutive pieces of `total` items. The last may be short.
struct Pieces {
  int total = 0;
  int size = 1;

  SKIPTILE_HD int count() const { return ceil_div(total, size); }
  SKIPTILE_HD Interval operator[](int piece) const {
    return {piece * size, lesser((piece + 1) * size, total)};
  }
};

SKIPTILE_HD Pieces tiles_of(int queries) {
  int size = kTileQueries;
  while (ceil_div(queries, size) > kMostTiles) size *= 2;
  return {queries, size};
}

// How many of a group's tokens go to its first half. No piece of `grain` tokens is cut while the
// group holds several, and the same then holds for its halves. `grain` is a power of two.
SKIPTILE_HD int first_half(int tokens, int grain) {
  while (grain >= tokens) grain /= 2;
  return ceil_div(ceil_div(tokens, grain), 2) * grain;
}

SKIPTILE_HD uint32_t scrambled(uint32_t first, uint32_t second) {
  uint32_t bits = first * 0x9e3779b1U + second;
  for (int round = 0; round < 2; ++round) bits = (bits ^ bits >> 16) * 0x2c9277b5U;
  return bits ^ bits >> 16;
}

// One of `strata` even shares of `total` items, which must be no fewer.
SKIPTILE_HD Interval stratum_of(int total, int strata, int stratum) {
  return {static_cast<int>(int64_t{total} * stratum / strata),
          static_cast<int>(int64_t{total} * (stratum + 1) / strata)};
}

// Any item of a stratum. A fixed stride would meet the same place in each frame of a video.
SKIPTILE_HD int member_of(Interval stratum, int seed) {
  return stratum.begin + static_cast<int>(scrambled(seed, stratum.begin) % stratum.size());
}

// Another one, if there is another.
SKIPTILE_HD int other_member_of(Interval stratum, int seed) {
  if (stratum.size() == 1) return stratum.begin;
  const int step = 1 + member_of({0, stratum.size() - 1}, seed + stratum.end);
  return stratum.begin + (member_of(stratum, seed) - stratum.begin + step) % stratum.size();
}

// A tile attends exactly to the blocks whose rank reaches a threshold.
using Rank = uint32_t;
inline constexpr Rank kAlwaysTaken = 0x7fffffff;

// A score's upper bits. The others break ties, so that equal scores can still meet a budget.
SKIPTILE_HD Rank rank_of(float score, int flat_tile, int block) {
  constexpr Rank kTieBits = 0xffff;
  const float bounded = score > 0 ? lesser(score, FLT_MAX) : 0.0F;
  return (bits_as<Rank>(bounded) & ~kTieBits) | (scrambled(flat_tile, block) & kTieBits);
}

}  // namespace skiptile::adaptive
