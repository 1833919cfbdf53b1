// The CPU's running softmax for queries that run across the lanes of vectors. It needs no shuffles.
#pragma once

#include "attention/softmax/log_sum.h"
#include "cpu/exp2.h"

namespace skiptile::attention {
inline namespace SKIPTILE_ISA {

using cpu::Floats;
using Ints = cpu::Vector<int32_t>;

struct AllSeen {
  SKIPTILE_HD Ints operator()(int /*key*/, int /*part*/) const { return ~Ints{}; }
};

struct Unedited {
  SKIPTILE_HD Floats operator()(int /*key*/, int /*part*/, Floats products) const {
    return products;
  }
};

template <int kVectors>
class LaneSoftmax {
 public:
  using Column = cpu::Column<float, kVectors>;

  struct Step {
    Floats origin;
    Floats shrink;  // of the earlier sums
    float log2_scale;

    // A logit's weight is two to this power.
    SKIPTILE_HD Floats exponent(Floats logit) const { return (logit - origin) * log2_scale; }
  };

  void start(float log2_scale) {
    log2_scale_ = log2_scale;
    for (float& largest : largest_.lanes) largest = -kInfinity;
    total_ = {};
  }

  // Turns vector `part` of the products into logits. The caller then adds their weights. It may
  // take them in pairs, so an odd count gets one more, which is hidden.
  template <class Sees, class Edit>
  SKIPTILE_HD Step advance(Column* products, int count, int part, const Sees& sees,
                           const Edit& edit) {
    const auto hidden = cpu::broadcast<Floats>(-kInfinity);
    const auto larger = [](Floats next, Floats largest) { return next > largest ? next : largest; };
    const auto logit_of = [&](int key) __attribute__((always_inline)) {
      const Floats logit = sees(key, part) ? edit(key, part, products[key][part]) : hidden;
      products[key].set(part, logit);
      return logit;
    };
    const Floats before = largest_[part];
    Floats largest = before;
    for (int key = 0; key + 1 < count; key += 2) {
      largest = larger(larger(logit_of(key), logit_of(key + 1)), largest);
    }
    if (count % 2 != 0) {
      largest = larger(logit_of(count - 1), largest);
      products[count].set(part, hidden);
    }
    Step step{largest == hidden ? Floats{} : largest, {}, log2_scale_};
    step.shrink = cpu::exp2(step.exponent(before));
    largest_.set(part, largest);
    total_.set(part, total_[part] * step.shrink);
    return step;
  }

  SKIPTILE_HD void add(int part, Floats weights) { total_.set(part, total_[part] + weights); }

  LogSum of_row(int row) const {
    return {greater(largest_.lanes[row], -FLT_MAX), total_.lanes[row]};
  }

 private:
  float log2_scale_;
  Column largest_;
  Column total_;
};

}  // namespace SKIPTILE_ISA
}  // namespace skiptile::attention
