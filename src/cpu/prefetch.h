// Asks for memory ahead of its use.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/portable.h"

namespace skiptile::cpu {
inline namespace SKIPTILE_ISA {

inline constexpr int kCacheLine = 64;

// Two lines at once measure much faster than one at a time.
template <bool kToWrite = false>
SKIPTILE_HD void prefetch(const void* address, int64_t bytes) {
  const auto* first = static_cast<const std::byte*>(address);
  for (int64_t at = 0; at < bytes; at += int64_t{2} * kCacheLine) {
    __builtin_prefetch(first + at, kToWrite);
    __builtin_prefetch(first + at + kCacheLine, kToWrite);
  }
}

}  // namespace SKIPTILE_ISA
}  // namespace skiptile::cpu
