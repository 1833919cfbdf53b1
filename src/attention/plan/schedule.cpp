#include "attention/plan/schedule.h"

#include <algorithm>
#include <numeric>

namespace skiptile::attention {
namespace {

constexpr float kMergeCycles = 6000;  // for the launch of the merge
constexpr float kPartialBytesPerCycle = 1200;
constexpr float kLeastGainOfSplits = 1.04F;
constexpr int kLeastSplitKeys = 256;
constexpr int kMaxSplits = 128;
constexpr float kLongestEvenCall = 1e6;  // in cycles; over more, multiprocessors drift apart
constexpr int kFewTiles = 8;
constexpr int kCpuJobs = 16;

TileSize tile_with(int heads, const SequenceMask& mask, const KernelShape& kernel,
                   const ScheduleLimits& limits) {
  const int alignment = mask.block_size != 0                     ? kernel.keys
                        : limits.format == KeyFormat::kQuantised ? kBlockKeys
                        : mask.mark_shift != 0                   ? 1 << mask.mark_shift
                        : limits.page_size != 0 ? std::gcd(limits.page_size, kernel.keys)
                                                : 1;
  return {kernel.rows / heads, kernel.keys, Divisor(heads), alignment};
}

// The heads of a group share their keys, so they share tiles unless each has a mask of its own.
TileSize choose_tile(const Shape& shape, const Mask& mask, const KernelShape& kernel,
                     const ScheduleLimits& limits) {
  const SequenceMask& sequences = mask.sequences;
  if (mask.kind == Mask::Kind::kBand || sequences.block_size != 0) {
    return tile_with(1, sequences, kernel, limits);
  }
  int most = std::min(shape.group(), kernel.rows);
  while (shape.group() % most != 0) --most;
  const TileSize full_rows = tile_with(std::gcd(shape.group(), 64), sequences, kernel, limits);
  const TileSize most_heads = tile_with(most, sequences, kernel, limits);
  return mask.work_count(shape, most_heads) < mask.work_count(shape, full_rows) ? most_heads
                                                                                : full_rows;
}

// How many keys a work walks.
struct KeyCounts {
  int64_t mean;
  int64_t most;
};

KeyCounts count_keys(const Shape& shape, const Mask& mask, const TileSize& tile) {
  if (mask.kind == Mask::Kind::kBand) return {shape.keys, shape.keys};
  const SequenceMask& sequences = mask.sequences;
  const int queries = std::min(sequences.longest_queries, sequences.longest_keys);
  const int64_t in_reach =
      tile.queries + (sequences.part == KeyPart::kNear
                          ? kLeadKeys + kNearKeys
                          : int64_t{sequences.reach.end} - sequences.reach.begin);
  const int64_t most = std::min<int64_t>(sequences.longest_keys, in_reach);
  if (sequences.reach.end == kUnbounded) return {most, most};
  const int64_t triangle = sequences.longest_keys - std::max(queries - tile.queries, 0) / 2;
  return {std::min(most, triangle), most};
}

bool has_equal_works(const Mask& mask, const TileSize& tile) {
  if (mask.reads_memory()) return false;
  const SequenceMask& sequences = mask.sequences;
  const int tiles = ceil_div(sequences.longest_queries, tile.queries);
  if (tiles <= 1) return true;
  // Among few tiles, a short last one could fall to the same blocks every time.
  if (tiles <= kFewTiles && sequences.longest_queries % tile.queries != 0) return false;
  return sequences.reach.begin == -kUnbounded && sequences.reach.end == kUnbounded;
}

}  // namespace

Schedule make_schedule(const Shape& shape, const Mask& mask, const KernelShape& kernel,
                       const ScheduleLimits& limits) {
  Schedule best{choose_tile(shape, mask, kernel, limits)};
  best.whole = best.works = mask.work_count(shape, best.tile);
  const KeyCounts keys = count_keys(shape, mask, best.tile);
  const auto job_cycles = [&](int64_t job_keys, int splits) {
    const int64_t tiles = ceil_div(ceil_div(job_keys, kernel.keys), splits);
    return static_cast<float>(tiles) * kernel.tile_cycles + kernel.job_cycles;
  };
  const auto waves = [&](int jobs) { return static_cast<float>(ceil_div(jobs, kernel.resident)); };
  best.uneven = !has_equal_works(mask, best.tile) ||
                waves(best.works) * job_cycles(keys.most, 1) > kLongestEvenCall;

  // Works of many lengths run longest first, so their last wave has no gap to fill.
  const bool alike = !mask.sequences.ragged && keys.mean * 5 >= keys.most * 4;
  if (!alike && best.works >= kernel.resident) {
    const float share = static_cast<float>(best.works) / static_cast<float>(kernel.resident);
    best.cycles = std::max(share * job_cycles(keys.mean, 1), job_cycles(keys.most, 1));
    return best;
  }
  best.cycles = waves(best.works) * job_cycles(keys.most, 1);
  const int last_wave = best.works % kernel.resident;
  if (mask.kind == Mask::Kind::kBand || last_wave == 0) return best;

  Schedule split = best;
  split.whole -= last_wave;
  split.partial_rows =
      std::min(mask.sequences.longest_queries, best.tile.queries) * best.tile.heads.value();
  const size_t bytes_per_split = split.partial_bytes(shape.value_dim);
  const auto most_splits = static_cast<int>(
      std::min<size_t>({kMaxSplits, static_cast<size_t>(keys.most / kLeastSplitKeys),
                        limits.partial_bytes / std::max<size_t>(bytes_per_split, 1)}));
  float to_beat = best.cycles / kLeastGainOfSplits;
  for (const int split_waves : {1, 2}) {
    split.splits = std::min(split_waves * kernel.resident / last_wave, most_splits);
    if (split.splits < 2) continue;
    split.cycles = waves(split.whole) * job_cycles(keys.most, 1) +
                   waves(split.partials()) * job_cycles(keys.most, split.splits) + kMergeCycles +
                   static_cast<float>(split.partial_bytes(shape.value_dim)) / kPartialBytesPerCycle;
    if (split.cycles >= to_beat) continue;
    best = split;
    to_beat = split.cycles;
  }
  return best;
}

Schedule cpu_schedule(const Shape& shape, const Mask& mask, ScheduleLimits limits) {
  const int block = mask.sequences.block_size;
  const KernelShape kernel{block != 0 ? block : kCpuTileRows, kCpuTileKeys, kCpuJobs, 1e5F};
  if (mask.work_count(shape, choose_tile(shape, mask, kernel, limits)) >= kCpuJobs) {
    limits.partial_bytes = 0;
  }
  return make_schedule(shape, mask, kernel, limits);
}

}  // namespace skiptile::attention
