// Queries across the lanes of vectors, for the steps that look at logits themselves.
#pragma once

#include "adaptive/steps_cpu.h"
#include "cpu/exp2.h"
#include "cpu/lane_products.h"

namespace skiptile::adaptive {
inline namespace SKIPTILE_ISA {

using cpu::Floats;

template <int kVectors>
class QueryLanes {
 public:
  using Column = cpu::Column<float, kVectors>;

  QueryLanes(const Entry& entry, int head) : entry_(entry), head_(head) {}

  // Fills a lane with the mean of the finite ones among some regrouped queries, and counts those.
  int set(int lane, Interval rows) {
    const int channels = entry_.shape.head_dim;
    float sums[kMaxHeadDim] = {};
    int finite = 0;
    for (int row = rows.begin; row < rows.end; ++row) {
      float query[kMaxHeadDim];
      read_row(entry_, entry_.q, entry_.queries_of(head_)[row].index, head_, channels, query);
      if (!is_finite(query, channels)) continue;
      ++finite;
      for (int at = 0; at < channels; ++at) sums[at] += query[at];
    }
    const float factor = (entry_.negate_q ? -1.0F : 1.0F) / static_cast<float>(greater(finite, 1));
    for (int at = 0; at < channels; ++at) queries_[at].lanes[lane] = sums[at] * factor;
    return finite;
  }

  // The products with some rows of the placed keys. `products` has room for a multiple of kAcross.
  void multiply(Interval rows, Column* products) const {
    const int channels = entry_.shape.head_dim;
    const Heads keys = entry_.placed_keys();
    for (int first = 0; first < rows.size(); first += kAcross) {
      alignas(64) float scalars[kAcross * kMaxHeadDim];
      const int count = lesser(kAcross, rows.size() - first) * channels;
      cpu::read_floats(keys.data, entry_.dtype,
                       keys.offset(0, rows.begin + first, entry_.shape.kv_head(head_)), 1, count,
                       scalars);
      memset(scalars + count, 0, (kAcross * channels - count) * sizeof(float));
      cpu::multiply_lanes<kAcross>(
          scalars, channels, 1, queries_, channels,
          [&](int at, int part, Floats sum) { products[first + at].set(part, sum); });
    }
  }

  // A product's weight, beside that of `origin`, which is no less.
  SKIPTILE_HD Floats weight(Floats product, Floats origin) const {
    return cpu::exp2((product - origin) * entry_.log2_scale);
  }

  static constexpr int kAcross = 8 / kVectors;

 private:
  const Entry& entry_;
  int head_;
  Column queries_[kMaxHeadDim];
};

}  // namespace SKIPTILE_ISA
}  // namespace skiptile::adaptive
