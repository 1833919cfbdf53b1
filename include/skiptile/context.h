#pragma once

#include <cstddef>
#include <cstdint>

#include "skiptile/tensor.h"

namespace skiptile {

// Where GPU kernels record the first bad value that they skip. It lives in device memory, starts
// zeroed, and is read with check().
struct FaultBuffer {
  std::array<uint64_t, 8> opaque;
};

// Where an operation runs. Every tensor of the call must be on `device`.
struct Context {
  Device device;
  void* stream = nullptr;         // a cudaStream_t
  FaultBuffer* faults = nullptr;  // without one, a GPU skips bad values and tells nobody
};

// Scratch memory on the context's device, aligned to 16 bytes. Its contents mean nothing between
// calls, but calls that run at the same time need one each.
struct Workspace {
  void* data = nullptr;
  size_t bytes = 0;
};

// Waits for the context's stream. If its buffer holds a fault, clears it and throws it as an Error.
void check(const Context& context);

}  // namespace skiptile
