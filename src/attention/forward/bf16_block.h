// QueryBlock's counterpart for CPUs that multiply bf16. Queries run across the lanes here too, so k
// and the transpose of v are the left operands, and q and the weights the right ones.
#pragma once

#include "attention/forward/lane_softmax.h"
#include "attention/inputs.h"
#include "core/paging.h"
#include "cpu/bf16_products.h"
#include "cpu/convert.h"
#include "cpu/prefetch.h"

namespace skiptile::attention {
inline namespace SKIPTILE_ISA {

using cpu::kLanes;
using cpu::kPanelPairs;
using cpu::kPanelRows;
using cpu::Words;

// A vector of a row's pairs of channels, from `pair` on. Zeros follow the row's end.
SKIPTILE_HD Words read_pairs(const Heads& tensor, RowPlace row, int64_t pair, int channels) {
  if (!row.exists) return Words{};
  const int64_t stride = tensor.channel_stride;
  const auto* first = static_cast<const uint16_t*>(tensor.data) + row.offset + 2 * pair * stride;
  const auto count = lesser<int64_t>(channels - 2 * pair, cpu::kLanesOf<uint16_t>);
  if (stride == 1 && count == cpu::kLanesOf<uint16_t>) return cpu::load<Words>(first);
  uint16_t elements[cpu::kLanesOf<uint16_t>] = {};
  if (stride == 1) {
    for (int64_t at = 0; at < count; at += 8) memcpy(elements + at, first + at, 16);
  } else {
    for (int64_t at = 0; at < count; ++at) elements[at] = first[at * stride];
  }
  return cpu::load<Words>(elements);
}

class Bf16Keys {
 public:
  static constexpr int kCapacity = 128;
  static constexpr bool kPrefetches = true;

  template <class SlotOf>
  void load(const Inputs& inputs, const Heads& k, const Heads& v, int head, int rows,
            const SlotOf& slot_of) {
    const int head_dim = inputs.shape.head_dim;
    const int value_dim = inputs.shape.value_dim;
    count = rows;
    keys.reshape(count, head_dim / 2);
    values.reshape(value_dim, ceil_div(count, 2));
    for (int first = 0; first < count; first += kPanelRows) {
      RowPlace value_rows[kPanelRows];
      for (int row = 0; row < kPanelRows; ++row) {
        RowPlace key_row;
        if (first + row < count) {
          const auto [outer, token] = slot_of(first + row);
          key_row = {k.offset(outer, token, head), true};
          value_rows[row] = {v.offset(outer, token, head), true};
        }
        for (int pair = 0; pair < keys.pairs(); pair += kPanelPairs) {
          keys.panel(first, pair).rows[row].set(0, read_pairs(k, key_row, pair, head_dim));
        }
      }
      for (int channel = 0; channel < value_dim; channel += kPanelRows) {
        transpose_values(v, value_rows, channel, values.panel(channel, first / 2));
      }
    }
  }

  // Names the rows of the next load, to be fetched while these are in use. They may be pages apart,
  // which the CPU's own prefetcher does not follow.
  template <class SlotOf>
  void expect(const Inputs& inputs, const Heads& k, const Heads& v, int head, int rows,
              const SlotOf& slot_of) {
    expected.clear();
    for (int row = 0; row < rows; ++row) {
      const Paging::Slot slot = slot_of(row);
      const auto add = [&](const Heads& tensor, int64_t channels) {
        const auto [outer, token] = slot;
        if (tensor.channel_stride != 1) return;
        expected.add(static_cast<const uint16_t*>(tensor.data) + tensor.offset(outer, token, head),
                     2 * channels);
      };
      add(k, inputs.shape.head_dim);
      add(v, inputs.shape.value_dim);
    }
  }

  bool values_are_finite(int value_dim) const {
    using Halves = cpu::Vector<uint16_t>;
    Halves largest{};
    for (int channel = 0; channel < value_dim; channel += kPanelRows) {
      for (int pair = 0; pair < values.pairs(); pair += kPanelPairs) {
        for (const auto& row : values.panel(channel, pair).rows) {
          const Halves size = bits_as<Halves>(row[0]) << 1;
          largest = size > largest ? size : largest;
        }
      }
    }
    return !cpu::any(largest >= 0xff00);
  }

  SKIPTILE_HD float value(int key, int channel) const {
    const auto& row = values.panel(channel, key / 2).rows[channel % kPanelRows];
    return bfloat16_to_float(row.lanes[key / 2 % kPanelPairs] >> key % 2 * 16);
  }

  int count = 0;
  cpu::Panels<kCapacity * kMaxHeadDim> keys;    // a row for each key
  cpu::Panels<kCapacity * kMaxHeadDim> values;  // a row for each channel
  mutable cpu::PrefetchQueue<kCapacity * kMaxHeadDim * 4 / cpu::kCacheLine> expected;

 private:
  void transpose_values(const Heads& v, const RowPlace* rows, int channel, cpu::Panel& panel) {
    Words even[kLanes];
    Words odd[kLanes];
    for (int64_t pair = 0; pair < kLanes; ++pair) {
      const Words first = read_pairs(v, rows[2 * pair], channel / 2, values.rows());
      const Words second = read_pairs(v, rows[2 * pair + 1], channel / 2, values.rows());
      even[pair] = (first & 0xffff) | second << 16;
      odd[pair] = first >> 16 | (second & 0xffff0000U);
    }
    cpu::transpose(even);
    for (int64_t at = 0; at < kLanes; ++at) panel.rows[2 * at].set(0, even[at]);
    cpu::transpose(odd);
    for (int64_t at = 0; at < kLanes; ++at) panel.rows[2 * at + 1].set(0, odd[at]);
  }
};

// The calling thread must hold a Unit.
template <class Unit>
class Bf16Block {
 public:
  using Keys = Bf16Keys;
  static constexpr int kVectors = cpu::kPanelVectors;
  static constexpr int kRows = kPanelRows;

  template <class PlaceOf>
  void start(const Inputs& inputs, const PlaceOf& place_of) {
    value_dim_ = inputs.shape.value_dim;
    softmax_.start(inputs.log2_scale);
    const int head_dim = inputs.shape.head_dim;
    const uint32_t signs = inputs.q_pair_signs();
    for (int part = 0; part < kVectors; ++part) {
      RowPlace places[kLanes];
      for (int row = 0; row < kLanes; ++row) places[row] = place_of(part * kLanes + row);
      for (int pair = 0; pair < head_dim / 2; pair += kLanes) {
        Words square[kLanes];
        for (int row = 0; row < kLanes; ++row) {
          square[row] = read_pairs(inputs.q, places[row], pair, head_dim) ^ signs;
        }
        cpu::transpose(square);
        for (int at = 0; at < kLanes; ++at) queries_[pair + at].set(part, square[at]);
      }
    }
    memset(sums_, 0, round_up(value_dim_, kPanelRows) * sizeof(cpu::SumColumn));
  }

  template <class Sees, class Edit = Unedited>
  void attend(const Keys& block, const Sees& sees, bool skip_hidden = false,
              const Edit& edit = {}) {
    cpu::SumColumn logits[Keys::kCapacity];
    cpu::PairColumn weights[Keys::kCapacity / 2];
    const auto prefetch = [&] { block.expected.fetch_some(); };
    Unit::template multiply<cpu::Sums::kReplace>(block.keys, queries_, logits, prefetch);
    for (int part = 0; part < kVectors; ++part) {
      const auto step = softmax_.advance(logits, block.count, part, sees, edit);
      weigh(block, logits, part, step, weights);
    }
    if (skip_hidden) return add_seen_values(block, weights, sees);
    Unit::template multiply<cpu::Sums::kAdd>(block.values, weights, sums_, prefetch);
  }

  LogSum read(int row, float* channels) const {
    for (int channel = 0; channel < value_dim_; ++channel) {
      channels[channel] = sums_[channel].lanes[row];
    }
    return softmax_.of_row(row);
  }

 private:
  using Softmax = LaneSoftmax<kVectors>;

  // The total is that of the weights before they are rounded, which the log-sum-exp needs.
  void weigh(const Keys& block, const cpu::SumColumn* logits, int part, Softmax::Step step,
             cpu::PairColumn* weights) {
    const int64_t pairs = block.values.pairs();
    Floats total{};
    for (int64_t pair = 0; pair < pairs; ++pair) {
      const Floats even = cpu::rough_exp2(step.exponent(logits[2 * pair][part]));
      const Floats odd = cpu::rough_exp2(step.exponent(logits[2 * pair + 1][part]));
      weights[pair].set(part, cpu::round_to_pairs(even, odd));
      total += even + odd;
      if (pair % 8 == 0) block.expected.fetch_some();
    }
    for (int64_t pair = pairs; pair % kPanelPairs != 0; ++pair) weights[pair].set(part, Words{});
    softmax_.add(part, total);
    if (!cpu::any(step.shrink != 1.0F)) return;
    for (int channel = 0, end = value_dim_; channel < end; ++channel) {
      sums_[channel].set(part, sums_[channel][part] * step.shrink);
    }
  }

  template <class Sees>
  void add_seen_values(const Keys& block, const cpu::PairColumn* weights, const Sees& sees) {
    for (int part = 0; part < kVectors; ++part) {
      for (int key = 0; key < block.count; ++key) {
        const Ints seen = sees(key, part);
        if (!cpu::any(seen)) continue;
        const auto weight = bits_as<Floats>(weights[key / 2][part] >> key % 2 * 16 << 16);
        for (int channel = 0; channel < value_dim_; ++channel) {
          const Floats sum = sums_[channel][part];
          sums_[channel].set(part, seen ? sum + block.value(key, channel) * weight : sum);
        }
      }
    }
  }

  int value_dim_;
  Softmax softmax_;
  cpu::PairColumn queries_[kMaxHeadDim / 2];
  cpu::SumColumn sums_[kMaxHeadDim];
};

}  // namespace SKIPTILE_ISA
}  // namespace skiptile::attention
