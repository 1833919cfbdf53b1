// What a call in 8 bits adds to an entry's steps.
#pragma once

#include "adaptive/request.h"

namespace skiptile::adaptive {

// Writes to `error`, on the device, how far dense attention in 8 bits is from that in 16, on some
// queries. `options` are for the latter.
void measure_rounding(const Context& context, const Request& request,
                      const attention::DenseOptions& options, Workspace workspace, float* error);
size_t rounding_workspace_bytes(const Request& request);

// Leaves its result in `out`, and its log-sum-exp in `lse`.
void attend_to_near_keys(const Context& context, const Request& request,
                         attention::DenseOptions options, Workspace workspace, float* lse);

// Two dense outputs.
struct ProbeResults {
  const void* exact;
  const void* rounded;
  DType dtype;
  int64_t count;
  float* error;
};

// Padding among the queries may hold anything.
SKIPTILE_HD void add_difference(float exact, float rounded, double& norm, double& error) {
  if (!(fabsf(exact) <= FLT_MAX)) return;
  norm += double{exact} * exact;
  error += (double{rounded} - exact) * (double{rounded} - exact);
}

void compare_on_gpu(const Context& context, const ProbeResults& results);

// Whether a call in 8 bits cannot be trusted with its tolerance. The probes are few, so there is a
// margin. One that is too short to choose stays exact, as it does before any rounding is measured.
SKIPTILE_HD bool needs_16_bits(const Task& task, float rounding, bool chooses) {
  return task.quantises && task.tolerance > 0 && !(chooses && rounding <= 0.9F * task.tolerance);
}

}  // namespace skiptile::adaptive
