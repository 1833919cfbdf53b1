// Top-k block attention for long contexts (InfLLM-v2, NSA). See docs/topk.md.
#pragma once

#include <cstdint>
#include <optional>

#include "skiptile/context.h"
#include "skiptile/error.h"
#include "skiptile/tensor.h"

namespace skiptile::topk {

enum class Pooling { kMax, kSum };

// How the heads of a model's indexer score a key.
enum class Indexer {
  kNone,
  kLogit,  // each by its logit, for a list of its own
  kRelu,   // together, by the sum of their logits' ReLUs, for one list
};

// The defaults are InfLLM-v2 as its paper has it.
struct Config {
  int64_t kernel = 32;        // keys that one compressed key averages
  int64_t stride = 16;        // keys from one compressed key to the next
  int64_t block = 64;         // keys in a block
  int64_t topk = 96;          // blocks that a query attends to, the forced ones included
  int64_t init_blocks = 1;    // forced blocks at the sequence's start
  int64_t local_blocks = 33;  // forced blocks that end with the query's own
  Pooling pooling = Pooling::kMax;
  int64_t coarse = 1;     // the softmax sums over windows this many times as long and as far apart
  int64_t dense_len = 0;  // a sequence with fewer keys attends to all of them
  Indexer indexer = Indexer::kNone;  // with one, only select_indexed() chooses

  // The rules that these models were trained with.
  static Config minicpm4();
  static Config minimax_m3();
  static Config qwen4();
};

// How the rows of a call divide into sequences. A sequence's queries are its last tokens.
struct Sequences {
  // Offsets, [sequences + 1]. Without cu_seqlens_q there is one sequence. Without cu_seqlens_k each
  // of several sequences has as many keys as queries.
  std::optional<Tensor> cu_seqlens_q = {};
  std::optional<Tensor> cu_seqlens_k = {};
  // Bounds on the lengths, needed with the matching offsets. For one sequence, max_seqlen_k is its
  // number of keys.
  std::optional<int64_t> max_seqlen_q = {};
  std::optional<int64_t> max_seqlen_k = {};
};

// Pools scores [kv_heads, total_q, compressed keys] into out, which is fp32 [kv_heads, total_q,
// ceil(max_seqlen_k / block)]. Forced blocks get +inf, and blocks after the query's get -inf.
void block_scores(const Context& context, const Tensor& scores, const Config& config,
                  const Tensor& out, const Sequences& sequences = {});

// Below, q and out are [total_q, heads, head_dim], and k and v are [total_k, kv_heads, head_dim].

// The rows of the tensor that compress_keys() fills.
int64_t compressed_rows(int64_t total_k, const Config& config);

struct CompressedKeys {
  Tensor keys;     // [rows, kv_heads, head_dim]
  Tensor offsets;  // [sequences + 1]; compress_keys() needs int32
};

// Averages each full window of k. Rows after the last sequence's are zeroed.
void compress_keys(const Context& context, const Tensor& k, const Config& config,
                   const CompressedKeys& out, const Sequences& sequences = {});

struct Options {
  Sequences sequences = {};
  std::optional<float> scale = {};                // by default 1 / sqrt(head_dim)
  std::optional<CompressedKeys> compressed = {};  // the caller's own, for choosing blocks
  std::optional<Tensor> lse = {};                 // receives the log-sum-exp: fp32 [heads, total_q]
  std::optional<Tensor> key_mask = {};            // for attend(): bool [total_k], false for padding
};

size_t select_workspace_bytes(const Tensor& q, const Tensor& k, const Config& config,
                              const Options& options = {});

// Writes each query's blocks, ascending and padded with -1, to int32 [kv_heads, total_q, topk].
void select(const Context& context, const Tensor& q, const Tensor& k, const Config& config,
            const Tensor& blocks, Workspace workspace, const Options& options = {});

size_t attend_workspace_bytes(const Tensor& q, const Tensor& k, const Config& config,
                              const Options& options = {});

// Causal attention over the blocks listed in [kv_heads or 1, total_q, n], in any order.
void attend(const Context& context, const Tensor& q, const Tensor& k, const Tensor& v,
            const Tensor& blocks, const Config& config, const Tensor& out, Workspace workspace,
            const Options& options = {});

size_t attention_workspace_bytes(const Tensor& q, const Tensor& k, const Config& config,
                                 const Options& options = {});

// select(), then attend().
void attention(const Context& context, const Tensor& q, const Tensor& k, const Tensor& v,
               const Config& config, const Tensor& out, Workspace workspace,
               const Options& options = {});

struct PagedCache {
  Tensor k;           // [pages, page_size, kv_heads, head_dim]
  Tensor v;           // the same
  Tensor compressed;  // [pages, page_size / stride, kv_heads, head_dim]
};

// Rewrites each compressed key whose window ends in [starts[b], lengths[b]). page_table is
// [batch, width].
void update_compressed(const Context& context, const PagedCache& cache, const Tensor& page_table,
                       const Tensor& starts, const Tensor& lengths, const Config& config);

struct DecodeOptions {
  std::optional<float> scale = {};
  std::optional<Tensor> lse = {};  // fp32 [batch, heads, new tokens]
  // Lists as for attend(), [kv_heads or 1, batch * new tokens, n]. cache.compressed is then unused.
  std::optional<Tensor> blocks = {};
  std::optional<Tensor> key_mask = {};  // with blocks: bool [batch, width * page_size]
};

size_t decode_workspace_bytes(const Tensor& q, const PagedCache& cache, const Tensor& page_table,
                              const Tensor& lengths, const Config& config,
                              const DecodeOptions& options = {});

// attention() for q and out [batch, new tokens, heads, head_dim]. The lengths include the new
// tokens, and 0 marks a padding slot.
void decode(const Context& context, const Tensor& q, const PagedCache& cache,
            const Tensor& page_table, const Tensor& lengths, const Config& config,
            const Tensor& out, Workspace workspace, const DecodeOptions& options = {});

// Makes a call one on a paged cache, as decode() is: q has a batch dimension, and keys are pages.
struct Pages {
  Tensor page_table;
  Tensor lengths;
};

struct IndexedOptions {
  Sequences sequences = {};
  std::optional<Pages> pages = {};
  // Where each sequence begins in k, [sequences + 1]. A packed batch needs it unless stride is 1.
  std::optional<Tensor> offsets = {};
  std::optional<Tensor> key_mask = {};  // as in attend() or decode(); stride must be 1
};

size_t select_indexed_workspace_bytes(const Tensor& q, const Tensor& k, const Config& config,
                                      const IndexedOptions& options = {});

// select() by an indexer's own q and k. k is [rows, 1, head_dim], with a row for each whole run of
// `stride` tokens. blocks is int32 [heads for kLogit or else 1, queries, topk], with one more
// entry, for an unfinished run, if stride exceeds 1.
void select_indexed(const Context& context, const Tensor& q, const Tensor& k, const Config& config,
                    const Tensor& blocks, Workspace workspace, const IndexedOptions& options = {});

struct NsaInputs {
  Tensor q;
  Tensor k;
  Tensor v;
  Tensor k_compressed;  // laid out as by compress_keys(), or as PagedCache::compressed
  Tensor v_compressed;
  Tensor gates;  // as q, with 3 channels: for the compressed keys, the blocks and the window
  std::optional<Tensor> k_window = {};  // by default k
  std::optional<Tensor> v_window = {};  // by default v
};

struct NsaOptions {
  Sequences sequences = {};
  std::optional<Pages> pages = {};
  int64_t window = 512;  // keys, the query's own included
  std::optional<float> scale = {};
};

size_t nsa_workspace_bytes(const NsaInputs& inputs, const Config& config,
                           const NsaOptions& options = {});

// Native Sparse Attention: the gated sum of its three branches.
void nsa(const Context& context, const NsaInputs& inputs, const Config& config, const Tensor& out,
         Workspace workspace, const NsaOptions& options = {});

}  // namespace skiptile::topk
