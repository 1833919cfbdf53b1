// The CPU's attention in fp32. Queries run across a vector's lanes, so k and v are read as they
// lie, one broadcast element at a time.
#pragma once

#include "attention/forward/lane_softmax.h"
#include "attention/inputs.h"
#include "attention/plan/tiles.h"
#include "attention/quantize/rounding_cpu.h"
#include "cpu/convert.h"
#include "cpu/exp2.h"
#include "cpu/lane_products.h"

namespace skiptile::attention {
inline namespace SKIPTILE_ISA {

inline constexpr int kCpuBlockKeys = 64;

// A row of k or v, which e4m3 pages hold divided by their scale.
inline void read_key_row(const Inputs& inputs, const Heads& tensor, int64_t offset,
                         int64_t channels, float scale, float* row) {
  cpu::read_floats(tensor.data, inputs.key_dtype, offset, tensor.channel_stride, channels, row);
  for (int at = 0; scale != 1 && at < channels; ++at) row[at] *= scale;
}

// Some rows of k and v, as fp32.
template <int kRows>
class KeyRows {
 public:
  static constexpr int kCapacity = kRows;
  static constexpr bool kPrefetches = false;

  // slot_of(row) gives a row's place in the first two dimensions of k and v.
  template <class SlotOf>
  void load(const Inputs& inputs, const Heads& k, const Heads& v, int head, int rows,
            const SlotOf& slot_of) {
    const int64_t head_dim = inputs.shape.head_dim;
    const int64_t value_dim = inputs.shape.value_dim;
    count = rows;
    for (int row = 0; row < count; ++row) {
      const auto [outer, token] = slot_of(row);
      read_key_row(inputs, k, k.offset(outer, token, head), head_dim, inputs.k_scale(head),
                   keys + row * head_dim);
      read_key_row(inputs, v, v.offset(outer, token, head), value_dim, inputs.v_scale(head),
                   values + row * value_dim);
    }
    // Products take keys four at a time.
    memset(keys + count * head_dim, 0, (round_up(count, 4) - count) * head_dim * sizeof(float));
  }

  bool values_are_finite(int value_dim) const { return cpu::is_finite(values, count * value_dim); }

  int count = 0;
  alignas(64) float keys[kRows * kMaxHeadDim];
  alignas(64) float values[kRows * kMaxHeadDim];
};

// With kRounds, it rounds q and the weights as a call in 8 bits does, a tile of 128 keys at a time.
template <bool kRounds>
class QueryRows {
 public:
  using Keys = KeyRows<kRounds ? 2 * kBlockKeys : kCpuBlockKeys>;
  // With four broadcasts, as many sums as the registers hold.
  static constexpr int kVectors = cpu::kIsa == Isa::kAvx512 ? 4 : 3;
  static constexpr int kRows = kVectors * cpu::kLanes;

  // place_of(row) is where a row begins in q. `key_means` are for kRounds.
  template <class PlaceOf>
  void start(const Inputs& inputs, const PlaceOf& place_of, const float* key_means = nullptr) {
    head_dim_ = inputs.shape.head_dim;
    value_dim_ = inputs.shape.value_dim;
    softmax_.start(inputs.log2_scale);
    for (int row = 0; row < kRows; ++row) {
      float channels[kMaxHeadDim];
      const RowPlace place = place_of(row);
      if (place.exists) {
        cpu::read_floats(inputs.q.data, inputs.dtype, place.offset, inputs.q.channel_stride,
                         head_dim_, channels);
      }
      if constexpr (kRounds) {
        const float offset = place.exists ? round_query(channels, head_dim_, key_means) : 0;
        offsets_.lanes[row] = inputs.negate_q ? -offset : offset;
      }
      for (int channel = 0; channel < head_dim_; ++channel) {
        queries_[channel].lanes[row] = !place.exists     ? 0.0F
                                       : inputs.negate_q ? -channels[channel]
                                                         : channels[channel];
      }
    }
    memset(sums_, 0, value_dim_ * sizeof(Column));
  }

  // sees(key, part) is all ones in the lanes of vector `part` whose queries see that key. A weight
  // of zero does not hide a value that is not finite, so that takes `skip_hidden`, which is slow.
  // edit(key, part, products) gives the logits.
  template <class Sees, class Edit = Unedited>
  void attend(const Keys& block, const Sees& sees, bool skip_hidden = false,
              const Edit& edit = {}) {
    Column weights[Keys::kCapacity];
    for (int64_t key = 0; key < block.count; key += 4) {
      cpu::multiply_lanes<4>(block.keys + key * head_dim_, head_dim_, 1, queries_, head_dim_,
                             [&](int at, int part, Floats logits) {
                               weights[key + at].set(part,
                                                     kRounds ? logits + offsets_[part] : logits);
                             });
    }
    Floats shrink[kVectors];
    for (int part = 0; part < kVectors; ++part) {
      const auto step = softmax_.advance(weights, block.count, part, sees, edit);
      auto peak = cpu::broadcast<Floats>(-FLT_MAX);
      for (int key = 0; kRounds && key < block.count; ++key) {
        peak = weights[key][part] > peak ? weights[key][part] : peak;
      }
      const Floats of_peak = cpu::exp2(step.exponent(peak < step.origin ? peak : step.origin));
      Floats total{};
      for (int key = 0; key < block.count; ++key) {
        const Floats logit = weights[key][part];
        const Floats weight = kRounds ? coded_exp2((logit - peak) * step.log2_scale) * of_peak
                                      : cpu::exp2(step.exponent(logit));
        weights[key].set(part, weight);
        total += weight;
      }
      softmax_.add(part, total);
      shrink[part] = step.shrink;
    }
    if (skip_hidden) return add_seen_values(block, weights, shrink, sees);
    for (int channel = 0; channel < value_dim_; channel += 4) {
      cpu::multiply_lanes<4>(block.values + channel, 1, value_dim_, weights, block.count,
                             [&](int at, int part, Floats products) {
                               Column& sum = sums_[channel + at];
                               sum.set(part, sum[part] * shrink[part] + products);
                             });
    }
  }

  // Gives a row's sums, which are not normalised, and the sum of its weights.
  LogSum read(int row, float* channels) const {
    for (int channel = 0; channel < value_dim_; ++channel) {
      channels[channel] = sums_[channel].lanes[row];
    }
    return softmax_.of_row(row);
  }

 private:
  using Column = cpu::Column<float, kVectors>;  // one number for each query

  template <class Sees>
  void add_seen_values(const Keys& block, const Column* weights, const Floats* shrink,
                       const Sees& sees) {
    for (int channel = 0; channel < value_dim_; ++channel) {
      for (int part = 0; part < kVectors; ++part) {
        Floats sum = sums_[channel][part] * shrink[part];
        for (int key = 0; key < block.count; ++key) {
          const float value = block.values[key * value_dim_ + channel];
          sum += sees(key, part) ? value * weights[key][part] : Floats{};
        }
        sums_[channel].set(part, sum);
      }
    }
  }

  int head_dim_;
  int value_dim_;
  LaneSoftmax<kVectors> softmax_;
  Column queries_[kMaxHeadDim];
  Column sums_[kMaxHeadDim];
  Column offsets_;  // each query's product with the mean key
};

using KeyBlock = KeyRows<kCpuBlockKeys>;
using QueryBlock = QueryRows<false>;
using QuantisedBlock = QueryRows<true>;

}  // namespace SKIPTILE_ISA
}  // namespace skiptile::attention
