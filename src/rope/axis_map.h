#pragma once

#include <span>

#include "core/checker.h"
#include "skiptile/rope.h"

namespace skiptile::rope {

inline constexpr int kMaxAxes = 4;
inline constexpr int kMaxFrequencies = 1024;

// Writes the axis of each frequency, and returns how many there are.
int fill_axis_map(const Checker& check, AxisLayout layout, std::span<const int64_t> sections,
                  std::span<int64_t, kMaxFrequencies> axes);

}  // namespace skiptile::rope
