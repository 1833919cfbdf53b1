// Measures the error of sampled queries at many densities, and picks the least that is enough. The
// chosen sets are nested, so one pass over k and v serves them all.
#include <algorithm>

#include "adaptive/route/query_lanes.h"

namespace skiptile::adaptive {
inline namespace SKIPTILE_ISA {
namespace {

constexpr double kGreatestDensity = 0.9;
constexpr float kHeadroom = 20;  // of a weight, as a power of two

using Probes = QueryLanes<1>;
using Column = Probes::Column;

class ProbeLanes {
 public:
  ProbeLanes(const Entry& entry, std::span<const Level> levels, int head, int first)
      : entry_(entry),
        levels_(levels),
        channels_(entry.shape.value_dim),
        head_(head),
        results_(entry.probes_of(head) + first),
        probes_(entry, entry.shape.kv_head(head)) {
    for (int lane = 0; lane < cpu::kLanes; ++lane) {
      const int row = rows_[lane] = probe_row(entry.shape.queries, head, first + lane);
      finite_[lane] = probes_.set(lane, head, {row, row + 1}) != 0;
      ranks_[lane] = entry.ranks_of(head, row / entry.tiles().size);
    }
  }

  int block_count() const { return entry_.sight.blocks_for(rows_[cpu::kLanes - 1]); }

  void add(int block) {
    const Interval keys = entry_.blocks()[block];
    const int first_run = entry_.summary_row(block * kBlockRuns);
    const bool has_summaries = !entry_.causal && keys.size() == kBlockKeys;
    const Interval runs{first_run, first_run + (has_summaries ? kBlockRuns : 0)};
    Column weights[kBlockKeys];
    Column run_weights[Probes::kAcross];
    probes_.multiply_seen(block, rows_, weights);
    probes_.multiply(runs, run_weights);
    follow_largest(weights, keys.size(), run_weights, runs.size());
    Column exact[kMaxHeadDim + 1];
    Column summarised[kMaxHeadDim + 1];
    attend(keys, entry_.sight.in_block(block), 1, weights, exact);
    attend(runs, ~0ULL, kRunKeys, run_weights, summarised);
    for (int at = 0; at <= channels_; ++at) exact_[at].set(0, exact_[at][0] + exact[at][0]);
    for (int lane = 0; lane < cpu::kLanes; ++lane) {
      const Rank rank = ranks_[lane][block];
      const auto skipped = std::ranges::count_if(
          levels_, [rank](const Level& level) { return rank < level.threshold; });
      if (skipped == 0) continue;
      float* change = changes_[lane][skipped - 1];
      for (int at = 0; at <= channels_; ++at) {
        change[at] += summarised[at].lanes[lane] - exact[at].lanes[lane];
      }
    }
  }

  void store() const {
    for (int lane = 0; lane < cpu::kLanes; ++lane) {
      double sums[kMaxHeadDim + 1];
      double exact[kMaxHeadDim];
      double squared_norm = 0;
      for (int at = 0; at <= channels_; ++at) sums[at] = exact_[at].lanes[lane];
      for (int at = 0; at < channels_; ++at) {
        exact[at] = sums[at] / sums[channels_];
        squared_norm += exact[at] * exact[at];
      }
      Probe& result = results_[lane] = {};
      if (!finite_[lane] || !std::isfinite(squared_norm)) continue;
      result.squared_norm = squared_norm;
      for (int level = kLevels - 1; level >= 0; --level) {
        for (int at = 0; at <= channels_; ++at) sums[at] += changes_[lane][level][at];
        const bool lost = sums[channels_] < kLeastKeptWeight * exact_[channels_].lanes[lane];
        for (int at = 0; at < channels_; ++at) {
          const double error = (lost ? 0 : sums[at] / sums[channels_]) - exact[at];
          result.squared_errors[level] += error * error;
        }
      }
    }
  }

 private:
  // Moves the origin of a lane whose weights would grow too large.
  void follow_largest(const Column* products, int count, const Column* more, int more_count) {
    Floats largest = origin_;
    for (int at = 0; at < count + more_count; ++at) {
      const Floats product = at < count ? products[at][0] : more[at - count][0];
      largest = product > largest ? product : largest;
    }
    const auto moves = (largest - origin_) * entry_.log2_scale > kHeadroom;
    if (!cpu::any(moves)) return;
    const Floats origin = moves ? largest : origin_;
    const Floats shrink = probes_.weight(origin_, origin);
    origin_ = origin;
    for (int at = 0; at <= channels_; ++at) exact_[at].set(0, exact_[at][0] * shrink);
    for (int lane = 0; lane < cpu::kLanes; ++lane) {
      for (int level = 0; moves[lane] != 0 && level < kLevels; ++level) {
        for (int at = 0; at <= channels_; ++at) changes_[lane][level][at] *= shrink[lane];
      }
    }
  }

  // Gives the weighted sums of some placed values, and then the sum of the weights.
  void attend(Interval rows, uint64_t real_rows, float keys_each, Column* products,
              Column* sums) const {
    Floats total{};
    for (int row = 0; row < rows.size(); ++row) {
      products[row].set(0, probes_.weight(products[row][0], origin_) * keys_each);
      total += products[row][0];
    }
    sums[channels_].set(0, total);
    const Heads values = entry_.placed_values();
    alignas(64) float scalars[kBlockKeys * kMaxHeadDim];
    for (int row = 0; row < rows.size(); ++row) {
      float* to = scalars + int64_t{row} * channels_;
      read_row(entry_, values, rows.begin + row, entry_.shape.kv_head(head_), channels_, to);
      if ((real_rows >> row & 1) == 0) std::fill_n(to, channels_, 0.0F);
    }
    for (int first = 0; first < channels_; first += Probes::kAcross) {
      cpu::multiply_lanes<Probes::kAcross>(
          scalars + first, 1, channels_, products, rows.size(),
          [&](int at, int part, Floats sum) { sums[first + at].set(part, sum); });
    }
  }

  const Entry& entry_;
  std::span<const Level> levels_;
  int channels_;
  int head_;
  Probe* results_;
  Probes probes_;
  const Rank* ranks_[cpu::kLanes];
  int rows_[cpu::kLanes];
  bool finite_[cpu::kLanes];
  Floats origin_ = cpu::broadcast<Floats>(-FLT_MAX);
  Column exact_[kMaxHeadDim + 1] = {};
  // Summary minus exact, over the blocks that are skipped at this level and taken at the next.
  float changes_[cpu::kLanes][kLevels][kMaxHeadDim + 1] = {};
};

}  // namespace

double density_for_tolerance(const Entry& entry) {
  Level levels[kLevels];
  for (int level = 0; level < kLevels; ++level) {
    levels[level].density = level_density(level, kGreatestDensity);
  }
  find_levels(entry, levels);
  for_pairs(entry.shape.heads, kProbes / cpu::kLanes,
            int64_t{entry.real_count} * entry.shape.head_dim * 16, [&](int head, int piece) {
              ProbeLanes lanes(entry, levels, head, piece * cpu::kLanes);
              for (int block = 0; block < lanes.block_count(); ++block) lanes.add(block);
              lanes.store();
            });
  ErrorSums sums[kLevels] = {};
  for (int head = 0; head < entry.shape.heads; ++head) {
    for (const Probe& probe : std::span(entry.probes_of(head), kProbes)) {
      for (int level = 0; level < kLevels; ++level) {
        sums[level] += ErrorSums::of(probe.squared_norm, probe.squared_errors[level]);
      }
    }
  }
  return least_density(levels, sums, entry.tolerance, entry.dtype, entry.rounding);
}

}  // namespace SKIPTILE_ISA
}  // namespace skiptile::adaptive
