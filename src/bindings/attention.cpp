#include "skiptile/attention.h"

#include "bindings/ffi.h"

namespace skiptile::attention {
namespace {

using OptionalTensor = std::optional<Tensor>;
using OptionalFloat = std::optional<float>;

size_t extra_bytes(Precision precision, const Tensor& q, const Tensor& k, const Tensor& v,
                   int64_t sequences = 0) {
  return precision == Precision::kInt8 ? int8_workspace_bytes(q, k, v, sequences) : 0;
}

void attend_dense(const Context& context, const Tensor& q, const Tensor& k, const Tensor& v,
                  const OptionalTensor& key_lengths, const Tensor& out, const OptionalTensor& lse,
                  bool causal, OptionalFloat scale, int64_t left, int64_t right,
                  OptionalFloat softcap, const OptionalTensor& sinks, const OptionalTensor& mask,
                  Precision precision) {
  const ffi::Scratch scratch(context, workspace_bytes(q, k) + extra_bytes(precision, q, k, v));
  dense(context, q, k, v, out, scratch.workspace(),
        {causal, key_lengths, scale, lse, {left, right}, softcap, sinks, mask, precision});
}

void attend_blocks(const Context& context, const Tensor& q, const Tensor& k, const Tensor& v,
                   const Tensor& block_mask, const Tensor& out, const OptionalTensor& lse,
                   bool causal, OptionalFloat scale, int64_t block_size, int64_t left,
                   int64_t right, OptionalFloat softcap, const OptionalTensor& sinks,
                   const OptionalTensor& key_lengths, Precision precision) {
  const ffi::Scratch scratch(context, workspace_bytes(q, k) + extra_bytes(precision, q, k, v));
  block_sparse(
      context, q, k, v, block_mask, out, scratch.workspace(),
      {block_size, causal, scale, lse, {left, right}, softcap, sinks, key_lengths, precision});
}

void attend_varlen(const Context& context, const Tensor& q, const Tensor& k, const Tensor& v,
                   const Tensor& cu_seqlens_q, const Tensor& cu_seqlens_k, int64_t max_seqlen_q,
                   int64_t max_seqlen_k, const Tensor& out, const OptionalTensor& lse, bool causal,
                   OptionalFloat scale, int64_t left, int64_t right, OptionalFloat softcap,
                   const OptionalTensor& sinks, Precision precision) {
  const Sequences sequences{cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k};
  const size_t bytes = varlen_workspace_bytes(q, k, sequences);  // which checks the offsets' shape
  const ffi::Scratch scratch(context,
                             bytes + extra_bytes(precision, q, k, v, cu_seqlens_q.size(0) - 1));
  varlen(context, q, k, v, sequences, out, scratch.workspace(),
         {causal, scale, lse, {left, right}, softcap, sinks, precision});
}

void attend_pages(const Context& context, const Tensor& q, const Tensor& k_pages,
                  const Tensor& v_pages, const Tensor& page_table, const Tensor& lengths,
                  const OptionalTensor& cu_seqlens_q, std::optional<int64_t> max_seqlen_q,
                  const Tensor& out, const OptionalTensor& lse, bool causal, OptionalFloat scale,
                  int64_t left, int64_t right, OptionalFloat softcap, const OptionalTensor& sinks,
                  const OptionalTensor& k_scale, const OptionalTensor& v_scale) {
  const PagedOptions options{causal, scale,        lse,          {left, right}, softcap,
                             sinks,  cu_seqlens_q, max_seqlen_q, k_scale,       v_scale};
  const ffi::Scratch scratch(context, paged_workspace_bytes(q, k_pages, page_table, options));
  paged(context, q, k_pages, v_pages, page_table, lengths, out, scratch.workspace(), options);
}

void merge_results(const Context& context, const Tensor& first_out, const Tensor& first_lse,
                   const OptionalTensor& second_out, const OptionalTensor& second_lse,
                   const Tensor& out, const Tensor& lse) {
  std::optional<Result> second;
  if (second_out && second_lse) second = {*second_out, *second_lse};
  merge(context, {first_out, first_lse}, second, {out, lse});
}

}  // namespace

SKIPTILE_EXPORT(attention_dense, attend_dense)
SKIPTILE_EXPORT(attention_block_sparse, attend_blocks)
SKIPTILE_EXPORT(attention_varlen, attend_varlen)
SKIPTILE_EXPORT(attention_paged, attend_pages)
SKIPTILE_EXPORT(attention_merge, merge_results)

}  // namespace skiptile::attention
