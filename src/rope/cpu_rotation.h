// A token's angles, and the rotation of one head by them. Only *_cpu.cpp files include this.
#pragma once

#include "cpu/convert.h"
#include "cpu/prefetch.h"
#include "rope/apply.h"

namespace skiptile::rope {
inline namespace SKIPTILE_ISA {

using cpu::Floats;
using cpu::kCacheLine;
using cpu::kLanes;
using cpu::Words;

// One token's cosines and sines, each from the table row of its frequency's axis. Each run of
// 2 * kLanes among the first `split` frequencies has its even ones first.
class Angles {
 public:
  Angles(const ApplyParams& params, int split)
      : params_(params), split_(split), element_bytes_(size_of(params.table_dtype)) {
    for (int j = 0; j < params.frequencies; ++j) {
      const auto axis = static_cast<int>(params.axis_of(j));
      int source = 0;
      while (source < source_count_ && sources_[source].axis != axis) ++source;
      if (source == source_count_) sources_[source_count_++].axis = axis;
      source_of_[slot(j)] = source;
    }
  }

  // Names the token for the next load(). Positions jump about, so its rows are prefetched.
  void announce(int batch, int token) {
    const int row_bytes = params_.frequencies * element_bytes_;
    for (int index = 0; index < source_count_; ++index) {
      Source& source = sources_[index];
      const int64_t scaled_row = params_.row_of(source.axis, batch, token) * element_bytes_;
      source.cos = static_cast<const char*>(params_.cos.data) + scaled_row * params_.cos.row_stride;
      source.sin = static_cast<const char*>(params_.sin.data) + scaled_row * params_.sin.row_stride;
      for (int at = 0; at < row_bytes; at += kCacheLine) {
        __builtin_prefetch(source.cos + at * params_.cos.column_stride);
        __builtin_prefetch(source.sin + at * params_.sin.column_stride);
      }
    }
  }

  void load() {
    with_float_type(params_.table_dtype, [&](auto type) {
      merge<type>(&Source::cos, params_.cos.column_stride, cos);
      merge<type>(&Source::sin, params_.sin.column_stride, sin);
    });
  }

  alignas(kCacheLine) float cos[kMaxFrequencies];
  alignas(kCacheLine) float sin[kMaxFrequencies];

 private:
  // The rows of one axis that is in use.
  struct Source {
    int axis;
    const char* cos;
    const char* sin;
  };

  int slot(int frequency) const {
    const int lane = frequency % (2 * kLanes);
    return frequency < split_ ? frequency - lane + lane / 2 + lane % 2 * kLanes : frequency;
  }

  template <DType kType>
  SKIPTILE_HD void merge(const char* Source::*table, int64_t stride, float* merged) const {
    const auto row = [&](uint32_t source) {
      return reinterpret_cast<const Stored<kType>*>(sources_[source].*table);
    };
    const auto owns = [&](uint32_t source, int j) {
      return cpu::load<Words>(source_of_ + j) == source;
    };
    const int count = params_.frequencies;
    int j = 0;
    for (; stride == 1 && j < split_; j += 2 * kLanes) {
      auto [even, odd] = cpu::load_pairs<kType>(row(0) + j);
      for (int source = 1; source < source_count_; ++source) {
        const auto [other_even, other_odd] = cpu::load_pairs<kType>(row(source) + j);
        even = owns(source, j) ? other_even : even;
        odd = owns(source, j + kLanes) ? other_odd : odd;
      }
      cpu::store(merged + j, without_payload<kType>(even));
      cpu::store(merged + j + kLanes, without_payload<kType>(odd));
    }
    for (; stride == 1 && j + kLanes <= count; j += kLanes) {
      Floats values = cpu::load_floats<kType>(row(0) + j);
      for (int source = 1; source < source_count_; ++source) {
        values = owns(source, j) ? cpu::load_floats<kType>(row(source) + j) : values;
      }
      cpu::store(merged + j, without_payload<kType>(values));
    }
    for (; j < count; ++j) {
      const int at = slot(j);
      merged[at] = without_payload<kType>(load_float(row(source_of_[at]), kType, j * stride));
    }
  }

  // Leaves no NaN with bits below bf16's, from which store_rotated() could carry.
  template <DType kType, class V>
  SKIPTILE_HD static V without_payload(V value) {
    if constexpr (kType == DType::kBFloat16) return value;
    // NOLINTNEXTLINE(misc-redundant-expression): true for NaN alone
    return value != value ? cpu::broadcast<V>(__builtin_nanf("")) : value;
  }

  const ApplyParams& params_;
  int split_;
  int element_bytes_;
  int source_count_ = 0;
  Source sources_[kMaxAxes] = {};
  uint32_t source_of_[kMaxFrequencies];
};

// cpu::store_pairs(), less the care for NaN that bf16 inputs and Angles make needless.
template <DType kType>
SKIPTILE_HD void store_rotated(Stored<kType>* address, Floats even, Floats odd) {
  if constexpr (kType == DType::kBFloat16) {
    const auto rounded = [](Words bits) { return bits + 0x7fff + (bits >> 16 & 1); };
    cpu::store(address,
               rounded(bits_as<Words>(even)) >> 16 | (rounded(bits_as<Words>(odd)) & 0xffff0000U));
  } else {
    cpu::store_pairs<kType>(address, even, odd);
  }
}

SKIPTILE_HD cpu::Two<Floats> rotated(Floats x, Floats y, const Angles& angles, int64_t at) {
  const auto cos = cpu::load<Floats>(angles.cos + at);
  const auto sin = cpu::load<Floats>(angles.sin + at);
  return {x * cos - y * sin, y * cos + x * sin};
}

// Rotates frequencies [j, j + kCount) of a dense head.
template <DType kType, bool kAdjacent, int kCount>
SKIPTILE_HD void rotate_step(Stored<kType>* head, int64_t frequencies, int64_t j,
                             const Angles& angles) {
  [[maybe_unused]] Stored<kType>* upper = head + frequencies;
  if constexpr (kAdjacent) {
    const auto [x, y] = cpu::load_pairs<kType>(head + 2 * j);
    const auto [new_x, new_y] = rotated(x, y, angles, j);
    store_rotated<kType>(head + 2 * j, new_x, new_y);
  } else if constexpr (kCount == 2 * kLanes) {
    const auto [even_x, odd_x] = cpu::load_pairs<kType>(head + j);
    const auto [even_y, odd_y] = cpu::load_pairs<kType>(upper + j);
    const auto even = rotated(even_x, even_y, angles, j);
    const auto odd = rotated(odd_x, odd_y, angles, j + kLanes);
    store_rotated<kType>(head + j, even.first, odd.first);
    store_rotated<kType>(upper + j, even.second, odd.second);
  } else {
    const auto [new_x, new_y] =
        rotated(cpu::load_floats<kType>(head + j), cpu::load_floats<kType>(upper + j), angles, j);
    cpu::store_floats<kType>(head + j, new_x);
    cpu::store_floats<kType>(upper + j, new_y);
  }
}

// Rotates frequencies [begin, frequencies) of a head of any stride. Kept out of the hot loop.
template <DType kType, bool kAdjacent>
[[gnu::noinline]] void rotate_rest(Stored<kType>* head, int64_t stride, int begin, int frequencies,
                                   const Angles& angles) {
  int j = begin;
  for (; stride == 1 && j + kLanes <= frequencies; j += kLanes) {
    rotate_step<kType, kAdjacent, kLanes>(head, frequencies, j, angles);
  }
  for (; j < frequencies; ++j) {
    const int64_t at_x = stride * (kAdjacent ? 2 * j : j);
    const int64_t at_y = at_x + stride * (kAdjacent ? 1 : frequencies);
    const float x = load_float(head, kType, at_x);
    const float y = load_float(head, kType, at_y);
    store_float(head, kType, at_x, x * angles.cos[j] - y * angles.sin[j]);
    store_float(head, kType, at_y, y * angles.cos[j] + x * angles.sin[j]);
  }
}

}  // namespace SKIPTILE_ISA
}  // namespace skiptile::rope
