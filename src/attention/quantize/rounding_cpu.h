// The CPU rounds as Hopper's kernel does, and then multiplies in fp32.
#pragma once

#include "attention/quantize/store.h"
#include "cpu/exp2.h"

namespace skiptile::attention {
inline namespace SKIPTILE_ISA {

inline void round_to_int8(float* values, int count, float largest) {
  constexpr float kUnitLastPlace = 0x1.8p23F;
  const float scale = int8_scale(largest);
  const float inverse = 1 / scale;
  for (int at = 0; at < count; ++at) {
    values[at] = (values[at] * inverse + kUnitLastPlace - kUnitLastPlace) * scale;
  }
}

// Returns its product with the mean key, from before the rounding.
inline float round_query(float* query, int count, const float* key_means) {
  float largest = 0;
  float product = 0;
  for (int at = 0; at < count; ++at) {
    largest = greater(largest, std::abs(query[at]));
    product += query[at] * key_means[at];
  }
  round_to_int8(query, count, largest);
  return product;
}

// Two to the power of `exponents`, which are at most 0, as e4m3 codes give it.
SKIPTILE_HD cpu::Floats coded_exp2(cpu::Floats exponents) {
  using cpu::Floats;
  using Codes = cpu::Vector<int32_t>;
  const Floats steps = exponents * float{kOctaveCodes} + (kTopCode + 0.5F);
  const Codes codes = __builtin_convertvector(steps > 0.0F ? steps : Floats{}, Codes);
  const Floats subnormal = __builtin_convertvector(codes, Floats) * 0x1p-9F;
  const Floats weights = codes < 8 ? subnormal : bits_as<Floats>((codes << 20) + (120 << 23));
  // NOLINTNEXTLINE(misc-redundant-expression): true for NaN alone
  return exponents != exponents ? exponents : weights * (1 / kLargestFloat8);
}

}  // namespace SKIPTILE_ISA
}  // namespace skiptile::attention
