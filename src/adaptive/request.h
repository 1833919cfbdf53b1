// One batch entry, or a chunk of its queries, as a back end receives it.
#pragma once

#include "adaptive/choice.h"
#include "adaptive/geometry.h"
#include "adaptive/route/levels.h"
#include "attention/forward/forward.h"
#include "core/cutter.h"
#include "skiptile/attention.h"

namespace skiptile::adaptive {

// What kernels need of it.
struct Task : attention::Inputs {
  Heads out;
  attention::Lengths lengths;  // of the whole batch
  int batch = 0;
  bool causal = false;
  bool is_first_chunk = true;
  int later_queries = 0;  // in other chunks, whose keys this one does not see
  IndexView mask;         // [keys]
  int least_keys = 0;     // with fewer real ones, it runs exactly
  float tolerance = 0;
  float density = 0;  // if there is no tolerance
  bool quantises = false;
  float* reported_density = nullptr;  // both or neither
  float* reported_error = nullptr;

  SKIPTILE_HD Pieces tiles() const { return tiles_of(shape.queries); }
  // As attention's own causal calls in 8 bits do.
  SKIPTILE_HD bool takes_near_keys_apart() const { return quantises && causal; }
  attention::ElementMask key_mask() const {
    attention::ElementMask by_key{mask, DType::kBool, mask.present()};
    by_key.elements.strides[3] = mask.strides[0];
    return by_key;
  }
  SKIPTILE_HD int length() const { return greater(lengths(batch) - later_queries, 0); }
  // How many queries of a head see a real key.
  SKIPTILE_HD int queries_seeing(int key, int length) const {
    return causal ? lesser(length - key, shape.queries) : shape.queries;
  }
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

  // With a length that the back end has worked out.
  attention::DenseOptions dense_with(const int* length,
                                     Precision precision = Precision::kDefault) const {
    attention::DenseOptions options = dense;
    options.precision = precision;
    if (options.key_lengths)
      options.key_lengths = Tensor::strided(length, DType::kInt32, {1}, {1}, q.device);
    return options;
  }

  // For dense attention in 16 bits or in 8, on all queries or on probes.
  size_t dense_workspace_bytes() const;
};

// These need only the shapes and the budget.
size_t cpu_workspace_bytes(const Request& request);
size_t gpu_workspace_bytes(const Request& request);

void attend_on_cpu(const Context& context, const Request& request, Totals& totals);
void attend_on_gpu(const Context& context, const Request& request);
void report_exact_on_gpu(const Context& context, const Report& report);

}  // namespace skiptile::adaptive
