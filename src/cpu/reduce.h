// Sums and maxima across a vector's lanes.
#pragma once

#include "cpu/simd.h"

namespace skiptile::cpu {
inline namespace SKIPTILE_ISA {

// Adds neighbouring lanes. A tree of these leaves each input's whole sum in a lane of its own.
SKIPTILE_HD Floats fold(Floats a, Floats b) {
  const auto [even, odd] = deinterleave(a, b);
  return even + odd;
}

SKIPTILE_HD float sum_of(Floats lanes) {
  float sum = 0;
  for (int lane = 0; lane < kLanes; ++lane) sum += lanes[lane];
  return sum;
}

// Takes a multiple of kLanes values.
SKIPTILE_HD float largest_of(const float* values, int count) {
  auto lanes = load<Floats>(values);
  for (int at = kLanes; at < count; at += kLanes) {
    const auto next = load<Floats>(values + at);
    lanes = next > lanes ? next : lanes;
  }
  for (int left = kLanes; left > 1; left /= 2) {
    const auto [even, odd] = deinterleave(lanes, lanes);
    lanes = odd > even ? odd : even;
  }
  return lanes[0];
}

}  // namespace SKIPTILE_ISA
}  // namespace skiptile::cpu
