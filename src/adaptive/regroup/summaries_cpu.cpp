// Copies k and v into the regrouped order, appends each run's mean, and notes how much the means
// leave out.
#include <numeric>

#include "adaptive/steps_cpu.h"

namespace skiptile::adaptive {
inline namespace SKIPTILE_ISA {
namespace {

struct RunMoments {
  float mean[kMaxHeadDim] = {};
  float squares[kMaxHeadDim] = {};  // summed, about the mean
};

using RunRows = float[kRunKeys][kMaxHeadDim];

// Leaves `rows` less their mean.
RunMoments place_run(const Entry& entry, const Heads& from, const Heads& to, int channels,
                     int kv_head, int run, RunRows& rows) {
  const auto write = [&](const float* row, int at) {
    cpu::write_floats(row, channels, to.data, entry.dtype, to.offset(0, at, kv_head), 1);
  };
  const Interval keys = entry.runs()[run];
  const float share = 1 / static_cast<float>(keys.size());
  RunMoments moments;
  for (int key = 0; key < keys.size(); ++key) {
    float* row = rows[key];
    read_row(entry, from, entry.keys_of(kv_head)[keys.begin + key].index, kv_head, channels, row);
    write(row, keys.begin + key);
    for (int at = 0; at < channels; ++at) moments.mean[at] += row[at] * share;
  }
  write(moments.mean, entry.summary_row(run));
  for (int key = 0; key < keys.size(); ++key) {
    for (int at = 0; at < channels; ++at) {
      const float distance = rows[key][at] -= moments.mean[at];
      moments.squares[at] += distance * distance;
    }
  }
  return moments;
}

// How many times its summary's weight a run gets from the mean query of a head. That finds a key
// that every query attends to, which the mean of its run would hide.
double hidden_weight(const Entry& entry, int head, const RunRows& distances, int keys) {
  const float* query = entry.mean(head);
  const float scale = entry.negate_q ? -entry.log2_scale : entry.log2_scale;
  double weight = 0;
  for (int key = 0; key < keys; ++key) {
    float products[8] = {};
    for (int first = 0; first < entry.shape.head_dim; first += 8) {
      for (int at = 0; at < 8; ++at) products[at] += query[first + at] * distances[key][first + at];
    }
    const float product = std::reduce(std::begin(products), std::end(products));
    weight += std::exp2(lesser(product * scale, kLargestHiddenExponent));
  }
  return weight / keys;
}

void place_head(const Entry& entry, int kv_head) {
  const Shape& shape = entry.shape;
  const Interval heads = Pieces{shape.heads, shape.group()}[kv_head];
  // The mean square of each channel of the scaled queries.
  double metric[kMaxHeadDim] = {};
  const double scale = entry.log2_scale * attention::kLn2;
  for (int head = heads.begin; head < heads.end; ++head) {
    for (int at = 0; at < shape.head_dim; ++at) {
      const double mean = entry.mean(head)[at];
      const double square = entry.covariance(head)[at * shape.head_dim + at] + mean * mean;
      metric[at] += square * scale * scale / shape.group();
    }
  }
  double mean_value[kMaxHeadDim] = {};
  for (int key = 0; key < entry.real_count; ++key) {
    float row[kMaxHeadDim];
    read_row(entry, entry.v, entry.real_keys[key], kv_head, shape.value_dim, row);
    for (int at = 0; at < shape.value_dim; ++at) mean_value[at] += row[at];
  }
  for (double& sum : mean_value) sum /= entry.real_count;

  for (int block = 0; block < entry.blocks().count(); ++block) {
    double logit_squares = 0;
    double value_squares = 0;
    double hidden = 1;
    const Interval runs = Pieces{entry.runs().count(), kBlockRuns}[block];
    for (int run = runs.begin; run < runs.end; ++run) {
      RunRows rows;
      const auto keys =
          place_run(entry, entry.k, entry.placed_keys(), shape.head_dim, kv_head, run, rows);
      for (int at = 0; at < shape.head_dim; ++at) logit_squares += metric[at] * keys.squares[at];
      for (int head = heads.begin; head < heads.end; ++head) {
        hidden = greater(hidden, hidden_weight(entry, head, rows, entry.runs()[run].size()));
      }
      const auto values =
          place_run(entry, entry.v, entry.placed_values(), shape.value_dim, kv_head, run, rows);
      for (int at = 0; at < shape.value_dim; ++at) {
        const double offset = values.mean[at] - mean_value[at];
        value_squares += values.squares[at] + entry.runs()[run].size() * offset * offset;
      }
    }
    entry.spreads_of(kv_head)[block] = spread_of(logit_squares, value_squares, hidden);
  }
}

}  // namespace

void place_and_summarise(const Entry& entry) {
  const Shape& shape = entry.shape;
  for_each(shape.kv_heads, int64_t{entry.real_count} * (shape.head_dim + shape.value_dim) * 8,
           [&](int kv_head) { place_head(entry, kv_head); });
}

}  // namespace SKIPTILE_ISA
}  // namespace skiptile::adaptive
