// How regrouped tokens are cut up, sampled and ranked.
#pragma once

#include <cfloat>

#include "attention/lists/lists.h"

namespace skiptile::adaptive {

using attention::Heads;
using attention::Interval;
using attention::kBlockKeys;
using attention::kBlockRuns;
using attention::kMaxHeadDim;
using attention::kRunKeys;
using attention::Shape;
using attention::Sight;

inline constexpr int kTileQueries = 128;
// Longer inputs get larger tiles, so that the table of ranks grows only with the keys.
inline constexpr int kMostTiles = 1024;
inline constexpr int kTileSamples = 32;  // means of neighbouring queries, which score the blocks
inline constexpr int kFeatures = 16;
inline constexpr int kMomentSamples = 1024;
inline constexpr int kAxisIterations = 4;
// A group's axis turns towards the difference of its halves, cut at the mean and then at the
// median.
inline constexpr int kRoundsAtMean = 4;
inline constexpr int kRoundsAtMedian = 2;
inline constexpr float kLargestHiddenExponent = 24;
// Sampled queries of each head, which meet a tolerance and which make the report.
inline constexpr int kProbes = 256;
inline constexpr int kReportProbes = 2 * kProbes;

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

// For at least kProbes queries.
SKIPTILE_HD int probe_row(int queries, int head, int probe) {
  return member_of(stratum_of(queries, kProbes, probe), head);
}

SKIPTILE_HD int report_probes(int queries) { return lesser(kReportProbes, queries); }

// Never a probe_row(), if there are enough queries.
SKIPTILE_HD int report_row(int queries, int head, int probe) {
  const Interval stratum = stratum_of(queries, report_probes(queries), probe);
  const int row = member_of(stratum, ~head);
  if (queries < kReportProbes || row != probe_row(queries, head, probe / 2)) return row;
  return row + 1 < stratum.end ? row + 1 : stratum.begin;
}

// The part of a block's score that no query changes, from sums over its keys. To first order a
// summary misses how logits vary with values; to second, part of the weight.
SKIPTILE_HD float spread_of(double logit_squares, double value_squares, double hidden_weight) {
  const double variance = logit_squares / kBlockKeys;
  const double spread = hidden_weight * hidden_weight * variance * (1 + variance) * value_squares;
  return static_cast<float>(lesser<double>(spread / kBlockKeys, FLT_MAX));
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
