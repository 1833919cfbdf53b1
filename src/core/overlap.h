// Whether strided views share elements. Interleaved but disjoint views, such as the slices of a
// packed QKV buffer, do not. Layouts too tangled to decide quickly count as overlapping.
#pragma once

#include "skiptile/tensor.h"

namespace skiptile {

bool overlap(const Tensor& a, const Tensor& b);

// Whether two indices of one view name the same element.
bool overlaps_itself(const Tensor& tensor);

}  // namespace skiptile
