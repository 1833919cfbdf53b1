// Dense and block-sparse attention. q and out are [batch, tokens, heads, head_dim]; k and v may
// have other tokens and fewer heads. See docs/attention.md.
#pragma once

#include <cstdint>
#include <optional>

#include "skiptile/context.h"
#include "skiptile/error.h"
#include "skiptile/tensor.h"

namespace skiptile::attention {

struct DenseOptions {
  bool causal = false;                     // aligned to the last real key
  std::optional<Tensor> key_lengths = {};  // [batch]
  std::optional<float> scale = {};         // by default 1 / sqrt(head_dim)
  std::optional<Tensor> lse = {};          // receives the log-sum-exp: fp32 [batch, heads, queries]
};

struct BlockSparseOptions {
  int64_t block_size = 128;  // or 64
  bool causal = false;
  std::optional<float> scale = {};
  std::optional<Tensor> lse = {};
};

// What dense() and block_sparse() need for these tensors.
size_t workspace_bytes(const Tensor& q, const Tensor& k);

void dense(const Context& context, const Tensor& q, const Tensor& k, const Tensor& v,
           const Tensor& out, Workspace workspace, const DenseOptions& options = {});

// block_mask is bool [batch or 1, heads or 1, ceil(queries / block), ceil(keys / block)].
void block_sparse(const Context& context, const Tensor& q, const Tensor& k, const Tensor& v,
                  const Tensor& block_mask, const Tensor& out, Workspace workspace,
                  const BlockSparseOptions& options = {});

}  // namespace skiptile::attention
