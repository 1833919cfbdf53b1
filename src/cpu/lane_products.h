// Products of scalars in memory with columns whose lanes are rows of the result.
#pragma once

#include "cpu/simd.h"

namespace skiptile::cpu {
inline namespace SKIPTILE_ISA {

// For each `at` below kAcross and each vector `part`, calls keep(at, part, sum) with the sum over
// `step` of scalars[at * across + step * along] * columns[step][part].
template <int kAcross, int kVectors, class Keep>
SKIPTILE_HD void multiply_lanes(const float* scalars, int64_t across, int64_t along,
                                const Column<float, kVectors>* columns, int steps,
                                const Keep& keep) {
  Floats sums[kAcross][kVectors] = {};
#pragma GCC unroll 2
  for (int step = 0; step < steps; ++step, scalars += along) {
#pragma GCC unroll 8
    for (int at = 0; at < kAcross; ++at) {
#pragma GCC unroll 4
      for (int part = 0; part < kVectors; ++part) {
        sums[at][part] += scalars[at * across] * columns[step][part];
      }
    }
  }
#pragma GCC unroll 8
  for (int at = 0; at < kAcross; ++at) {
#pragma GCC unroll 4
    for (int part = 0; part < kVectors; ++part) keep(at, part, sums[at][part]);
  }
}

}  // namespace SKIPTILE_ISA
}  // namespace skiptile::cpu
