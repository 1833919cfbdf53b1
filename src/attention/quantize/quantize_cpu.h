#pragma once

#include "attention/quantize/quantize.h"
#include "cpu/simd.h"

namespace skiptile::attention {
inline namespace SKIPTILE_ISA {

void measure_channels(const EngineParams& params);

// Writes the rounded k, less its mean, and the rounded v, and makes `params` read them.
void round_keys(EngineParams& params);

}  // namespace SKIPTILE_ISA
}  // namespace skiptile::attention
