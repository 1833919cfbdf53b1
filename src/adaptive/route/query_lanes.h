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

  QueryLanes(const Entry& entry, int kv_head) : entry_(entry), kv_head_(kv_head) {}

  // Fills a lane with the mean of the finite ones among some regrouped queries, and counts those.
  int set(int lane, int head, Interval rows) {
    const int channels = entry_.shape.head_dim;
    float sums[kMaxHeadDim] = {};
    int finite = 0;
    for (int row = rows.begin; row < rows.end; ++row) {
      float query[kMaxHeadDim];
      read_row(entry_, entry_.q, entry_.token_of(head, row), head, channels, query);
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
      const int64_t count = lesser(kAcross, rows.size() - first);
      for (int64_t at = 0; at < count; ++at) {
        read_row(entry_, keys, rows.begin + first + static_cast<int>(at), kv_head_, channels,
                 scalars + at * channels);
      }
      memset(scalars + count * channels, 0, (kAcross - count) * channels * sizeof(float));
      cpu::multiply_lanes<kAcross>(
          scalars, channels, 1, queries_, channels,
          [&](int at, int part, Floats sum) { products[first + at].set(part, sum); });
    }
  }

  // The same for a block, with -inf where the query of a lane's row does not see the key. `rows`
  // never fall.
  void multiply_seen(int block, const int* rows, Column* products) const {
    const Sight& sight = entry_.sight;
    const Interval keys = entry_.blocks()[block];
    multiply(keys, products);
    for (int lane = 0; lane < kVectors * cpu::kLanes; ++lane) {
      const uint64_t seen = sight.seen_by(rows[lane], block);
      if (seen == ~0ULL) return;
      for (int key = 0; key < kBlockKeys; ++key) {
        if ((seen >> key & 1) == 0) products[key].lanes[lane] = -kInfinity;
      }
    }
  }

  // A product's weight, beside that of `origin`, which is no less.
  SKIPTILE_HD Floats weight(Floats product, Floats origin) const {
    return cpu::exp2((product - origin) * entry_.log2_scale);
  }

  static constexpr int kAcross = 8 / kVectors;

 private:
  const Entry& entry_;
  int kv_head_;
  Column queries_[kMaxHeadDim];
};

}  // namespace SKIPTILE_ISA
}  // namespace skiptile::adaptive
