// Gives each token a few features, whose distances are its effect on the logits.
#include <algorithm>

#include "adaptive/steps_cpu.h"

namespace skiptile::adaptive {
inline namespace SKIPTILE_ISA {
namespace {

constexpr float kLargestFeature = 1e6F;  // typical ones are below 1

using Axes = double[kMaxHeadDim][kFeatures];

// A head of q, or after those a head of k.
struct Side {
  const Entry& entry;
  int flat_head;

  bool is_keys() const { return flat_head >= entry.shape.heads; }
  int head() const { return is_keys() ? flat_head - entry.shape.heads : flat_head; }
  int count() const { return is_keys() ? entry.real_count : entry.shape.queries; }
  int index(int token) const { return is_keys() ? entry.real_keys[token] : token; }
  Token* tokens() const { return is_keys() ? entry.keys_of(head()) : entry.queries_of(head()); }

  // False if the row is not finite.
  bool read(int token, float* row) const {
    read_row(entry, is_keys() ? entry.k : entry.q, index(token), head(), entry.shape.head_dim, row);
    return is_finite(row, entry.shape.head_dim);
  }
};

void find_moments(const Side& side) {
  const int channels = side.entry.shape.head_dim;
  float* covariance = side.entry.covariance(side.flat_head);
  float* mean = side.entry.mean(side.flat_head);
  std::fill(covariance, mean + channels, 0.0F);
  const int samples = lesser(kMomentSamples, side.count());
  const auto for_samples = [&](const auto& body) {
    float row[kMaxHeadDim];
    for (int sample = 0; sample < samples; ++sample) {
      if (side.read(member_of(stratum_of(side.count(), samples, sample), 0), row)) body(row);
    }
  };
  float finite = 0;
  for_samples([&](const float* row) {
    ++finite;
    for (int at = 0; at < channels; ++at) mean[at] += (row[at] - mean[at]) / finite;
  });
  for_samples([&](float* row) {
    for (int at = 0; at < channels; ++at) row[at] -= mean[at];
    for (int64_t line = 0; line < channels; ++line) {
      const float factor = row[line] / finite;
      for (int at = 0; at < channels; ++at) covariance[line * channels + at] += factor * row[at];
    }
  });
}

// Adds a head's covariance, or its second moment about zero, times `axes` to `sums`.
void add_product(const Entry& entry, int flat_head, bool centred, const Axes& axes, Axes& sums) {
  const int channels = entry.shape.head_dim;
  const float* covariance = entry.covariance(flat_head);
  const float* mean = entry.mean(flat_head);
  for (int line = 0; line < channels; ++line) {
    const double offset = centred ? 0 : mean[line];
    for (int at = 0; at < channels; ++at) {
      const double moment = covariance[line * channels + at] + offset * mean[at];
      for (int axis = 0; axis < kFeatures; ++axis) sums[line][axis] += moment * axes[at][axis];
    }
  }
}

// A key's effect is measured by the queries of its group. A query's is measured by the keys about
// their mean, which a softmax ignores.
void apply_metric(const Side& side, const Axes& directions, Axes& axes) {
  const Shape& shape = side.entry.shape;
  memset(axes, 0, sizeof(Axes));
  if (!side.is_keys()) {
    return add_product(side.entry, shape.heads + shape.kv_head(side.head()), true, directions,
                       axes);
  }
  for (int member = 0; member < shape.group(); ++member) {
    add_product(side.entry, side.head() * shape.group() + member, false, directions, axes);
  }
}

// Gram-Schmidt in the metric, where `axes` is the metric times `directions`.
void orthonormalise(int channels, Axes& directions, Axes& axes) {
  const auto inner = [&](int first, int second) {
    double sum = 0;
    for (int at = 0; at < channels; ++at) sum += directions[at][first] * axes[at][second];
    return sum;
  };
  for (int axis = 0; axis < kFeatures; ++axis) {
    const double before = inner(axis, axis);
    for (int earlier = 0; earlier < axis; ++earlier) {
      const double shared = inner(axis, earlier);
      for (int at = 0; at < channels; ++at) {
        directions[at][axis] -= shared * directions[at][earlier];
        axes[at][axis] -= shared * axes[at][earlier];
      }
    }
    // The tokens may span fewer dimensions than there are axes.
    const double left = inner(axis, axis);
    const double factor = left > 1e-14 * std::abs(before) ? 1 / std::sqrt(left) : 0;
    for (int at = 0; at < channels; ++at) {
      directions[at][axis] *= factor;
      axes[at][axis] *= factor;
    }
  }
}

// The main axes of the tokens in the metric, by subspace iteration. The features' variances add up
// to 1.
void find_axes(const Side& side, float (&result)[kMaxHeadDim][kFeatures]) {
  const int channels = side.entry.shape.head_dim;
  Axes axes;
  Axes directions;
  for (int at = 0; at < channels; ++at) {
    for (int axis = 0; axis < kFeatures; ++axis) axes[at][axis] = scrambled(at, axis) - 0x1p31;
  }
  for (int iteration = 0;; ++iteration) {
    memset(directions, 0, sizeof(Axes));
    add_product(side.entry, side.flat_head, true, axes, directions);
    if (iteration == kAxisIterations) break;
    apply_metric(side, directions, axes);
    orthonormalise(channels, directions, axes);
  }
  double variance = 0;
  for (int at = 0; at < channels; ++at) {
    for (int axis = 0; axis < kFeatures; ++axis) variance += axes[at][axis] * directions[at][axis];
  }
  const double factor = 1 / std::sqrt(variance);
  for (int at = 0; at < channels; ++at) {
    for (int axis = 0; axis < kFeatures; ++axis) {
      result[at][axis] = static_cast<float>(axes[at][axis] * factor);
    }
  }
}

void project(const Side& side) {
  alignas(64) float axes[kMaxHeadDim][kFeatures];
  find_axes(side, axes);
  const int channels = side.entry.shape.head_dim;
  const float* mean = side.entry.mean(side.flat_head);
  for (int token = 0; token < side.count(); ++token) {
    float row[kMaxHeadDim];
    side.read(token, row);
    Token result{.index = side.index(token)};
    for (int part = 0; part < kFeatures; part += cpu::kLanes) {
      cpu::Floats sums[4] = {};
      for (int at = 0; at < channels; ++at) {
        sums[at % 4] += (row[at] - mean[at]) * cpu::load<cpu::Floats>(axes[at] + part);
      }
      const cpu::Floats features = (sums[0] + sums[1]) + (sums[2] + sums[3]);
      const auto sound = (features > -kLargestFeature) & (features < kLargestFeature);
      cpu::store(result.features + part, sound ? features : cpu::Floats{});
    }
    side.tokens()[token] = result;
  }
}

}  // namespace

void find_features(const Entry& entry) {
  const Shape& shape = entry.shape;
  const int sides = shape.heads + shape.kv_heads;
  const int64_t cost = int64_t{greater(shape.queries, entry.real_count)} * shape.head_dim * 4;
  for_each(sides, cost, [&](int flat_head) { find_moments({entry, flat_head}); });
  for_each(sides, cost, [&](int flat_head) { project({entry, flat_head}); });
}

}  // namespace SKIPTILE_ISA
}  // namespace skiptile::adaptive
