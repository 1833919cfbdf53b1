#include "rope/axis_map.h"

#include <algorithm>
#include <array>

namespace skiptile::rope {
namespace {

void fill_round_robin(std::span<const int64_t> sections, std::span<int64_t> axes) {
  std::array<int64_t, 3> left = {sections[0], sections[1], sections[2]};
  for (size_t frequency = 0; frequency < axes.size(); ++frequency) {
    size_t axis = frequency % 3;
    while (left[axis] == 0) axis = (axis + 1) % 3;
    --left[axis];
    axes[frequency] = static_cast<int64_t>(axis);
  }
}

}  // namespace

int fill_axis_map(const Checker& check, AxisLayout layout, std::span<const int64_t> sections,
                  std::span<int64_t, kMaxFrequencies> axes) {
  const bool chunked = layout == AxisLayout::kChunked;
  check.require(chunked ? !sections.empty() && sections.size() <= kMaxAxes : sections.size() == 3,
                "sections has ", std::ssize(sections), " entries, but this layout takes ",
                chunked ? "1 to 4" : "3");
  int64_t count = 0;
  for (const int64_t section : sections) {
    check.in_range("one of the sections", section, 0, kMaxFrequencies);
    count += section;
  }
  check.in_range("the sum of the sections", count, 0, kMaxFrequencies);

  switch (layout) {
    case AxisLayout::kChunked: {
      int64_t* next = axes.data();
      for (size_t axis = 0; axis < sections.size(); ++axis) {
        next = std::fill_n(next, sections[axis], axis);
      }
      break;
    }
    case AxisLayout::kInterleaved:
      for (int64_t j = 0; j < count; ++j) axes[j] = j < 3 * sections[j % 3] ? j % 3 : 0;
      break;
    case AxisLayout::kRoundRobin:
      fill_round_robin(sections, axes.first(count));
      break;
    case AxisLayout::kErnie:
      check.require(sections[0] == sections[1], "sections is ", sections,
                    ", but the ernie layout needs (h, w, t) with h = w");
      for (int64_t j = 0; j < count; ++j) axes[j] = j < 2 * sections[0] ? 1 + j % 2 : 0;
      break;
  }
  return static_cast<int>(count);
}

std::vector<int64_t> axis_map(AxisLayout layout, Integers sections) {
  const Context host;
  std::array<int64_t, kMaxFrequencies> axes;
  const int count = fill_axis_map(Checker("rope.axis_map", host), layout, sections, axes);
  return {axes.begin(), axes.begin() + count};
}

}  // namespace skiptile::rope
