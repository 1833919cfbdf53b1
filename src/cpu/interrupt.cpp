#include "cpu/interrupt.h"

namespace skiptile::cpu {
namespace {

// Asking takes Python's lock, for which a short call should never wait.
constexpr std::chrono::milliseconds kInterval(100);

thread_local InterruptScope* innermost = nullptr;

}  // namespace

InterruptScope::InterruptScope(bool (*wanted)())
    : wanted_(wanted), outer_(innermost), last_asked_(std::chrono::steady_clock::now()) {
  innermost = this;
}

InterruptScope::~InterruptScope() { innermost = outer_; }

bool should_stop() {
  if (innermost == nullptr) return false;
  const auto now = std::chrono::steady_clock::now();
  if (now - innermost->last_asked_ < kInterval) return false;
  innermost->last_asked_ = now;
  return innermost->wanted_();
}

void allow_interrupt() {
  if (should_stop()) throw Interrupted();
}

}  // namespace skiptile::cpu
