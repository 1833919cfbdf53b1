// Bad values: one description serves the CPU's exception and the GPU's record.
#pragma once

#include <string>

#include "core/portable.h"
#include "skiptile/context.h"

namespace skiptile {

// What a FaultBuffer holds.
struct FaultRecord {
  static constexpr unsigned long long kClaimed = 0x736b6970'74696c65;

  unsigned long long claim;
  const char* operation;  // both texts are host pointers to literals
  const char* format;
  int64_t numbers[4];
};
static_assert(sizeof(FaultRecord) <= sizeof(FaultBuffer), "the record must fit the public buffer");

// Throws the record as an Error. Each {} of its format stands for the next number.
[[noreturn]] void throw_fault(const FaultRecord& record);

// One kind of bad value that a kernel can meet.
class FaultSite {
 public:
  FaultSite() = default;
  FaultSite(const Context& context, const char* operation, const char* format)
      : record_(reinterpret_cast<FaultRecord*>(context.faults)),
        operation_(operation),
        format_(format) {}

  // Throws on the host. On the device it keeps the first report and returns.
  SKIPTILE_HD void report(int64_t a, int64_t b = 0, int64_t c = 0, int64_t d = 0) const {
    const FaultRecord record{FaultRecord::kClaimed, operation_, format_, {a, b, c, d}};
#ifdef __CUDA_ARCH__
    // On the claim's low half, because a 64-bit swap would spill the smallest warps' registers.
    auto* low = reinterpret_cast<unsigned*>(record_);
    if (low != nullptr && atomicCAS(low, 0, static_cast<unsigned>(record.claim)) == 0) {
      *record_ = record;
    }
#else
    throw_fault(record);
#endif
  }

 private:
  FaultRecord* record_ = nullptr;
  const char* operation_ = "";
  const char* format_ = "";
};

}  // namespace skiptile
