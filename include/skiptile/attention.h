// Exact attention. q and out are [batch, tokens, heads, head_dim]. k and v may have other tokens
// and fewer heads, and v and out another head_dim. See docs/attention.md.
#pragma once

#include <cstdint>
#include <optional>

#include "skiptile/context.h"
#include "skiptile/error.h"
#include "skiptile/precision.h"
#include "skiptile/tensor.h"

namespace skiptile::attention {

// A query sees this many keys before and after its own position. -1 leaves a side open.
struct SlidingWindow {
  int64_t left = -1;
  int64_t right = -1;
};

struct DenseOptions {
  bool causal = false;                     // aligned to the last real key
  std::optional<Tensor> key_lengths = {};  // [batch]
  std::optional<float> scale = {};         // by default 1 / sqrt(head_dim)
  std::optional<Tensor> lse = {};          // receives the log-sum-exp: fp32 [batch, heads, queries]
  SlidingWindow window = {};
  std::optional<float> softcap = {};  // c turns a logit into c * tanh(logit / c)
  std::optional<Tensor> sinks = {};   // [heads]: one more logit in each row, whose value is zero
  // Broadcasts to [batch, heads, queries, keys]. bool shows keys; fp32 or q's dtype adds to logits.
  std::optional<Tensor> mask = {};
  Precision precision = Precision::kDefault;
};

struct BlockSparseOptions {
  int64_t block_size = 128;  // or 64
  bool causal = false;
  std::optional<float> scale = {};
  std::optional<Tensor> lse = {};
  SlidingWindow window = {};
  std::optional<float> softcap = {};
  std::optional<Tensor> sinks = {};
  std::optional<Tensor> key_lengths = {};
  Precision precision = Precision::kDefault;
};

// What dense() and block_sparse() need for these tensors.
size_t workspace_bytes(const Tensor& q, const Tensor& k);

// What Precision::kInt8 needs on top of that, or with a packed batch's number of `sequences` on top
// of varlen_workspace_bytes().
size_t int8_workspace_bytes(const Tensor& q, const Tensor& k, const Tensor& v,
                            int64_t sequences = 0);

void dense(const Context& context, const Tensor& q, const Tensor& k, const Tensor& v,
           const Tensor& out, Workspace workspace, const DenseOptions& options = {});

// block_mask is bool [batch or 1, heads or 1, ceil(queries / block), ceil(keys / block)].
void block_sparse(const Context& context, const Tensor& q, const Tensor& k, const Tensor& v,
                  const Tensor& block_mask, const Tensor& out, Workspace workspace,
                  const BlockSparseOptions& options = {});

// Where the sequences of a packed batch begin, [sequences + 1], and bounds on their lengths.
struct Sequences {
  Tensor cu_seqlens_q;
  Tensor cu_seqlens_k;
  int64_t max_seqlen_q = 0;
  int64_t max_seqlen_k = 0;
};

struct VarlenOptions {
  bool causal = false;
  std::optional<float> scale = {};
  std::optional<Tensor> lse = {};  // fp32 [heads, total queries]
  SlidingWindow window = {};
  std::optional<float> softcap = {};
  std::optional<Tensor> sinks = {};
  Precision precision = Precision::kDefault;
};

size_t varlen_workspace_bytes(const Tensor& q, const Tensor& k, const Sequences& sequences);

// q, k, v and out are packed: [total tokens, heads, head_dim].
void varlen(const Context& context, const Tensor& q, const Tensor& k, const Tensor& v,
            const Sequences& sequences, const Tensor& out, Workspace workspace,
            const VarlenOptions& options = {});

struct PagedOptions {
  bool causal = true;
  std::optional<float> scale = {};
  std::optional<Tensor> lse = {};
  SlidingWindow window = {};
  std::optional<float> softcap = {};
  std::optional<Tensor> sinks = {};
  // With these, q, out and lse are packed, as in varlen().
  std::optional<Tensor> cu_seqlens_q = {};
  std::optional<int64_t> max_seqlen_q = {};
  // For e4m3 pages: fp32, one value or one for each kv head. They multiply what the pages hold.
  std::optional<Tensor> k_scale = {};
  std::optional<Tensor> v_scale = {};
};

size_t paged_workspace_bytes(const Tensor& q, const Tensor& k_pages, const Tensor& page_table,
                             const PagedOptions& options = {});

// Pages are [pages, page_size, kv_heads, head_dim], in q's dtype or e4m3. page_table is
// [batch, width]. `lengths` is [batch] and counts the new tokens; 0 marks a padding slot.
void paged(const Context& context, const Tensor& q, const Tensor& k_pages, const Tensor& v_pages,
           const Tensor& page_table, const Tensor& lengths, const Tensor& out, Workspace workspace,
           const PagedOptions& options = {});

// An output and its log-sum-exp, batched or packed.
struct Result {
  Tensor out;
  Tensor lse;
};

// From the results over two disjoint sets of keys, that over their union; without `second`, a copy.
// Each `out` has any float dtype, so a chain of merges can stay in fp32.
void merge(const Context& context, const Result& first, const std::optional<Result>& second,
           const Result& merged);

}  // namespace skiptile::attention
