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

// Lines to fetch into the second-level cache a few at a time, between other work. Asking for them
// all at once would stall like reading them.
template <int kMostLines>
class PrefetchQueue {
 public:
  SKIPTILE_HD void clear() { next_ = end_ = 0; }

  SKIPTILE_HD void add(const void* address, int64_t bytes) {
    const auto* first = static_cast<const std::byte*>(address);
    const auto lead = static_cast<int64_t>(reinterpret_cast<uintptr_t>(address) % kCacheLine);
    for (int64_t at = -lead; at < bytes && end_ < kMostLines; at += kCacheLine) {
      lines_[end_++] = first + greater<int64_t>(at, 0);
    }
  }

  SKIPTILE_HD void fetch_some() {
    if (next_ + kAtOnce > end_) return;
    for (int at = 0; at < kAtOnce; ++at) __builtin_prefetch(lines_[next_ + at], 0, 2);
    next_ += kAtOnce;
  }

 private:
  static constexpr int kAtOnce = 4;

  int next_ = 0;
  int end_ = 0;
  const std::byte* lines_[kMostLines];
};

}  // namespace SKIPTILE_ISA
}  // namespace skiptile::cpu
