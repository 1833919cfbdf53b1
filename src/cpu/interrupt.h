// Lets a binding stop a long CPU call, as for Ctrl-C.
#pragma once

#include <chrono>
#include <exception>

namespace skiptile::cpu {

struct Interrupted : std::exception {};

// While one lives, long loops on its thread ask `wanted` a few times a second whether to stop.
class InterruptScope {
 public:
  explicit InterruptScope(bool (*wanted)());
  ~InterruptScope();
  InterruptScope(const InterruptScope&) = delete;
  InterruptScope& operator=(const InterruptScope&) = delete;

 private:
  friend bool should_stop();

  bool (*wanted_)();
  InterruptScope* outer_;
  std::chrono::steady_clock::time_point last_asked_;
};

// False on a thread with no scope, such as a worker of the pool.
bool should_stop();

// Throws Interrupted if the call should stop. Not for the body of a parallel loop.
void allow_interrupt();

}  // namespace skiptile::cpu
