#pragma once

#include "cpu/simd.h"

namespace skiptile::cpu {
inline namespace SKIPTILE_ISA {

// 2^x for x up to 127, to about 2 ulp. Below -100 it is exactly 0, which keeps slow subnormals out
// of the products that follow. NaN stays NaN.
SKIPTILE_HD Floats exp2(Floats x) {
  constexpr float kRounder = 0x1.8p23F;  // a sum with it keeps no fraction
  const Floats shifted = x + kRounder;
  const Floats fraction = x - (shifted - kRounder);
  // The Taylor series, which is enough on [-0.5, 0.5].
  Floats series = fraction * 1.5252733804e-5F + 1.5403530393e-4F;
  series = series * fraction + 1.3333558146e-3F;
  series = series * fraction + 9.6181291076e-3F;
  series = series * fraction + 5.5504108665e-2F;
  series = series * fraction + 2.4022650696e-1F;
  series = series * fraction + 6.9314718056e-1F;
  series = series * fraction + 1.0F;
  const auto power = bits_as<Floats>((bits_as<Words>(shifted) + 127) << 23);
  return x < -100.0F ? Floats{} : series * power;
}

}  // namespace SKIPTILE_ISA
}  // namespace skiptile::cpu
