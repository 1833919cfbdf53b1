// Sparse attention for any model, at an error that the caller picks. Tensors are as in
// attention.h. See docs/adaptive.md.
#pragma once

#include <optional>

#include "skiptile/context.h"
#include "skiptile/error.h"
#include "skiptile/tensor.h"

namespace skiptile::adaptive {

// Each is fp32 [batch].
struct Report {
  Tensor density;  // the share of the pairs that was computed exactly
  Tensor error;    // relative, on queries that were not used to meet a tolerance
};

// At most one of `tolerance` and `density`. With neither, the tolerance is 0.05.
struct Options {
  std::optional<float> tolerance = {};     // the relative error allowed in each batch entry
  std::optional<float> density = {};       // the share of the pairs to compute exactly
  std::optional<Tensor> key_lengths = {};  // [batch]
  std::optional<Tensor> mask = {};         // bool [batch or 1, 1, 1, keys]; false hides padding
  std::optional<float> scale = {};         // by default 1 / sqrt(head_dim)
  std::optional<Report> report = {};
};

size_t workspace_bytes(const Tensor& q, const Tensor& k, const Tensor& v,
                       const Options& options = {});

void attention(const Context& context, const Tensor& q, const Tensor& k, const Tensor& v,
               const Tensor& out, Workspace workspace, const Options& options = {});

}  // namespace skiptile::adaptive
