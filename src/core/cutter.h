#pragma once

#include <cstddef>

#include "core/portable.h"

namespace skiptile {

// Cuts arrays from a workspace, or with none only counts their bytes.
class Cutter {
 public:
  explicit Cutter(void* memory) : memory_(static_cast<char*>(memory)) {}

  template <class T>
  void operator()(T*& array, int64_t count) {
    const size_t at = bytes_;
    bytes_ += round_up(count * sizeof(T), kAlignment);
    if (memory_ == nullptr) return;
    const size_t skipped = -reinterpret_cast<uintptr_t>(memory_) % kAlignment;
    array = reinterpret_cast<T*>(memory_ + skipped + at);
  }
  size_t bytes() const { return bytes_ + kAlignment; }

 private:
  static constexpr size_t kAlignment = 256;

  char* memory_;
  size_t bytes_ = 0;
};

}  // namespace skiptile
