// Top-k block attention for long contexts (InfLLM-v2, NSA). See docs/topk.md.
#pragma once

#include <cstdint>
#include <optional>

#include "skiptile/context.h"
#include "skiptile/error.h"
#include "skiptile/tensor.h"

namespace skiptile::topk {

enum class Pooling { kMax, kSum };

// The defaults are MiniCPM4's.
struct Config {
  int64_t kernel = 32;        // keys that one compressed key averages
  int64_t stride = 16;        // keys from one compressed key to the next
  int64_t block = 64;         // keys in a block
  int64_t topk = 96;          // blocks that a query attends to, the forced ones included
  int64_t init_blocks = 1;    // forced blocks at the sequence's start
  int64_t local_blocks = 33;  // forced blocks that end with the query's own
  Pooling pooling = Pooling::kMax;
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

}  // namespace skiptile::topk
