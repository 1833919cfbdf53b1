// Sparse attention for any model, at an error that the caller picks. Tensors are as in
// attention.h. See docs/adaptive.md.
#pragma once

#include <array>
#include <optional>

#include "skiptile/context.h"
#include "skiptile/error.h"
#include "skiptile/precision.h"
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
  bool causal = false;  // the last query stands at the last of a sequence's keys
  Precision precision = Precision::kDefault;  // its rounding counts towards a tolerance
};

size_t workspace_bytes(const Tensor& q, const Tensor& k, const Tensor& v,
                       const Options& options = {});

void attention(const Context& context, const Tensor& q, const Tensor& k, const Tensor& v,
               const Tensor& out, Workspace workspace, const Options& options = {});

// The page size is a multiple of 64.
struct PagedCache {
  Tensor k;       // [pages, page_size, kv_heads, head_dim]
  Tensor v;       // [pages, page_size, kv_heads, value_dim]
  Tensor sketch;  // uint8 of sketch_shape(k), with dense rows that are aligned to 16 bytes
};

// What the sketch holds is private, and may change in any release.
std::array<int64_t, 4> sketch_shape(const Tensor& k_pages);

// Rewrites the sketch of each 64 keys that touch [starts[b], lengths[b]). page_table is
// [batch, width].
void update_sketch(const Context& context, const PagedCache& cache, const Tensor& page_table,
                   const Tensor& starts, const Tensor& lengths);

struct DecodeOptions {
  int64_t keys = 2048;              // that each kv head attends to
  std::optional<Tensor> mask = {};  // bool [batch or 1, 1, 1, n]; false, or past n, hides a key
  std::optional<float> scale = {};
  std::optional<Tensor> lse = {};      // fp32 [batch, heads, new tokens]
  std::optional<Tensor> k_scale = {};  // for e4m3 pages, as in attention::PagedOptions
  std::optional<Tensor> v_scale = {};
};

size_t decode_workspace_bytes(const Tensor& q, const PagedCache& cache, const Tensor& page_table,
                              const Tensor& lengths, const DecodeOptions& options = {});

// attention::paged() on the keys that the sketch scores highest, for up to 64 new tokens.
void decode(const Context& context, const Tensor& q, const PagedCache& cache,
            const Tensor& page_table, const Tensor& lengths, const Tensor& out, Workspace workspace,
            const DecodeOptions& options = {});

}  // namespace skiptile::adaptive
