#include "skiptile/attention.h"

#include "bindings/ffi.h"

namespace skiptile::attention {
namespace {

using OptionalTensor = std::optional<Tensor>;

void attend_dense(const Context& context, const Tensor& q, const Tensor& k, const Tensor& v,
                  const OptionalTensor& key_lengths, const Tensor& out, const OptionalTensor& lse,
                  bool causal, std::optional<float> scale) {
  const ffi::Scratch scratch(context, workspace_bytes(q, k));
  dense(context, q, k, v, out, scratch.workspace(), {causal, key_lengths, scale, lse});
}

void attend_blocks(const Context& context, const Tensor& q, const Tensor& k, const Tensor& v,
                   const Tensor& block_mask, const Tensor& out, const OptionalTensor& lse,
                   bool causal, std::optional<float> scale, int64_t block_size) {
  const ffi::Scratch scratch(context, workspace_bytes(q, k));
  block_sparse(context, q, k, v, block_mask, out, scratch.workspace(),
               {block_size, causal, scale, lse});
}

}  // namespace

SKIPTILE_EXPORT(attention_dense, attend_dense)
SKIPTILE_EXPORT(attention_block_sparse, attend_blocks)

}  // namespace skiptile::attention
