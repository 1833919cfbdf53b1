// Ranks each pair of a tile and a block by the squared error that the block's summaries would make.
#include <algorithm>

#include "adaptive/route/query_lanes.h"
#include "cpu/reduce.h"

namespace skiptile::adaptive {
inline namespace SKIPTILE_ISA {
namespace {

using Samples = QueryLanes<1>;
constexpr int kRunsAtOnce = 64;

// Calls body(first run, count, products) along the summaries.
template <class Body>
void for_summaries(const Entry& entry, const Samples& samples, const Body& body) {
  const Pieces pieces{entry.runs().count(), kRunsAtOnce};
  for (int piece = 0; piece < pieces.count(); ++piece) {
    const auto [begin, end] = pieces[piece];
    Samples::Column products[kRunsAtOnce];
    samples.multiply({entry.summary_row(begin), entry.summary_row(end)}, products);
    body(begin, end - begin, products);
  }
}

// Adds, for each block, the squares of its shares of the samples' softmax. The sums are kept as the
// bits of the ranks.
void add_squared_shares(const Entry& entry, const Samples& samples, Floats queries,
                        std::span<Rank> sums) {
  const auto weight = [&](int run, Floats product, Floats origin) {
    return samples.weight(product, origin) * static_cast<float>(entry.runs()[run].size());
  };
  auto origin = cpu::broadcast<Floats>(-FLT_MAX);
  Floats total{};
  for_summaries(entry, samples, [&](int first, int count, const Samples::Column* products) {
    const Floats before = origin;
    for (int at = 0; at < count; ++at) origin = products[at][0] > origin ? products[at][0] : origin;
    total *= samples.weight(before, origin);
    for (int at = 0; at < count; ++at) total += weight(first + at, products[at][0], origin);
  });
  const Floats factor = queries / (total * total);
  for_summaries(entry, samples, [&](int first, int count, const Samples::Column* products) {
    for (int at = 0; at + kBlockRuns <= count; at += kBlockRuns) {
      Floats block{};
      for (int run = at; run < at + kBlockRuns; ++run) {
        block += weight(first + run, products[run][0], origin);
      }
      Rank& sum = sums[(first + at) / kBlockRuns];
      sum = bits_as<Rank>(bits_as<float>(sum) + cpu::sum_of(block * block * factor));
    }
  });
}

void rank_tile(const Entry& entry, int head, int tile) {
  const Pieces blocks = entry.blocks();
  Rank* ranks = entry.ranks_of(head, tile);
  std::fill_n(ranks, blocks.count(), 0);
  const Interval rows = entry.tiles()[tile];
  const Pieces members{rows.size(), entry.tiles().size / kTileSamples};
  for (int first = 0; first < members.count(); first += cpu::kLanes) {
    Samples samples(entry, entry.shape.kv_head(head));
    Floats queries{};
    for (int lane = 0; lane < cpu::kLanes; ++lane) {
      const auto [begin, end] = members[first + lane];
      queries[lane] =
          static_cast<float>(samples.set(lane, head, {rows.begin + begin, rows.begin + end}));
    }
    add_squared_shares(entry, samples, queries, std::span(ranks, blocks.count()));
  }
  const float* spreads = entry.spreads_of(entry.shape.kv_head(head));
  for (int block = 0; block < blocks.count(); ++block) {
    const float share = bits_as<float>(ranks[block]) / static_cast<float>(rows.size());
    ranks[block] = rank_of(share * spreads[block], head * kMostTiles + tile, block);
  }
  // With a short block taken, every summary that is used stands for as many keys.
  const int whole = blocks.total / kBlockKeys;
  *std::max_element(ranks, ranks + greater(whole, 1)) = kAlwaysTaken;
  if (whole < blocks.count()) ranks[whole] = kAlwaysTaken;
}

}  // namespace

void rank_blocks(const Entry& entry) {
  for_pairs(entry.shape.heads, entry.tiles().count(),
            int64_t{entry.real_count} * entry.shape.head_dim,
            [&](int head, int tile) { rank_tile(entry, head, tile); });
}

}  // namespace SKIPTILE_ISA
}  // namespace skiptile::adaptive
