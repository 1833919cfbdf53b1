// One batch entry, checked, as a back end receives it.
#pragma once

#include "adaptive/choice.h"
#include "adaptive/geometry.h"
#include "skiptile/attention.h"

namespace skiptile::adaptive {

// What kernels need of it.
struct Task : attention::Inputs {
  Heads out;
  attention::Lengths lengths;  // of the whole batch
  int batch = 0;
  IndexView mask;      // [keys]
  int least_keys = 0;  // with fewer real ones, it runs exactly
  float tolerance = 0;
  float density = 0;                  // if there is no tolerance
  float* reported_density = nullptr;  // both or neither
  float* reported_error = nullptr;

  SKIPTILE_HD Pieces tiles() const { return tiles_of(shape.queries); }
};

// Its tensors hold this entry alone.
struct Request {
  Task task;
  Tensor q;
  Tensor k;
  Tensor v;
  Tensor out;
  attention::DenseOptions dense;  // for exact attention
  Workspace workspace;
  std::optional<Choice> choice;
};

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

// The bytes are for one entry's q and k.
size_t cpu_workspace_bytes(const Shape& shape, const Tensor& q, const Tensor& k);
void attend_on_cpu(const Context& context, const Request& request);

size_t gpu_workspace_bytes(const Shape& shape, const Tensor& q, const Tensor& k, bool probes);
void attend_on_gpu(const Context& context, const Request& request);
void report_exact_on_gpu(const Context& context, const Report& report);

}  // namespace skiptile::adaptive
