// Ranks each pair of a tile and a block by the mean square of its samples' shares.
#include <algorithm>

#include "adaptive/route/query_lanes.h"

namespace skiptile::adaptive {
inline namespace SKIPTILE_ISA {
namespace {

constexpr int kVectors = 2;
constexpr int kJobSamples = kVectors * cpu::kLanes;
constexpr int kJobUnits = kJobSamples / kUnitSamples;
using Samples = QueryLanes<kVectors>;

void take_logs(const Entry& entry, const Slab& slab, int kv_head, Interval units) {
  Samples samples(entry, kv_head);
  int rows[kJobSamples];
  // In the order of their rows, as multiply_seen() wants them.
  int lanes[kJobSamples];
  const auto unit_of = [&](int sample) {
    return lesser(units.begin + sample / kUnitSamples, units.end - 1);
  };
  const auto row_of = [&](int sample) {
    return sample_row(entry.shape.queries, slab.tile(unit_of(sample)), sample % kUnitSamples);
  };
  for (int sample = 0; sample < kJobSamples; ++sample) lanes[sample] = sample;
  std::ranges::sort(lanes, {}, row_of);
  for (int lane = 0; lane < kJobSamples; ++lane) {
    rows[lane] = row_of(lanes[lane]);
    samples.set(lane, slab.head(kv_head, unit_of(lanes[lane])), {rows[lane], rows[lane] + 1});
  }
  for (int block = 0; block < entry.sight.blocks_for(rows[kJobSamples - 1]); ++block) {
    Samples::Column products[kBlockKeys];
    samples.multiply_seen(block, rows, products);
    for (int part = 0; part < kVectors; ++part) {
      auto origin = cpu::broadcast<Floats>(-FLT_MAX);
      for (const auto& key : products) origin = key[part] > origin ? key[part] : origin;
      Floats total{};
      for (const auto& key : products) total += samples.weight(key[part], origin);
      for (int lane = 0; lane < cpu::kLanes; ++lane) {
        const int sample = lanes[part * cpu::kLanes + lane];
        slab.logs(kv_head, unit_of(sample))[block].of_sample[sample % kUnitSamples] =
            origin[lane] * entry.log2_scale + std::log2(total[lane]);
      }
    }
  }
}

void rank_unit(const Entry& entry, const Slab& slab, int kv_head, int unit) {
  const int head = slab.head(kv_head, unit);
  const int tile = slab.tile(unit);
  const Interval rows = entry.tiles()[tile];
  const std::span logs(slab.logs(kv_head, unit), entry.sight.blocks_for(rows.end - 1));
  BlockLogs totals{};
  for (int sample = 0; sample < kUnitSamples; ++sample) {
    auto sum = attention::LogSum::empty();
    for (const BlockLogs& block : logs) sum.add(attention::LogSum::of_log(block.of_sample[sample]));
    totals.of_sample[sample] = sum.log2();
  }
  Rank* ranks = entry.ranks_of(head, tile);
  for (int block = 0; block < entry.blocks().count(); ++block) {
    ranks[block] = block < std::ssize(logs)
                       ? causal_rank(entry.sight, entry.real_keys[0], rows, block,
                                     score_of(logs[block], totals), head)
                       : 0;
  }
}

}  // namespace

void rank_by_samples(const Entry& entry) {
  const int64_t cost = int64_t{entry.sight.keys} * entry.shape.head_dim;
  for (int at = 0; at < entry.slabs().count(); ++at) {
    const Slab slab(entry.shape, entry.slabs()[at], entry.logs);
    const Pieces jobs{slab.units(), kJobUnits};
    for_pairs(entry.shape.kv_heads, jobs.count(), cost, [&](int kv_head, int job) {
      take_logs(entry, slab, kv_head, jobs[job]);
      for (int unit = jobs[job].begin; unit < jobs[job].end; ++unit)
        rank_unit(entry, slab, kv_head, unit);
    });
  }
}

}  // namespace SKIPTILE_ISA
}  // namespace skiptile::adaptive
