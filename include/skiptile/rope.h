// Rotary embeddings over one or several position axes. See docs/rope.md.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "skiptile/context.h"
#include "skiptile/error.h"
#include "skiptile/integers.h"
#include "skiptile/tensor.h"

namespace skiptile::rope {

enum class AxisLayout { kChunked, kInterleaved, kRoundRobin, kErnie };

enum class Pairing {
  kHalf,      // channels (j, j + F), as in GPT-NeoX
  kAdjacent,  // channels (2j, 2j + 1), as in GPT-J
};

// The position axis of each frequency. `sections` counts each axis's frequencies; for kErnie it is
// (h, w, t).
std::vector<int64_t> axis_map(AxisLayout layout, Integers sections);

struct ApplyOptions {
  // q's token shape, after a leading dimension of up to 4 axes if there are axes. Without
  // positions, token i of each batch entry uses row i.
  std::optional<Tensor> positions = {};
  // The axis of each frequency, in host memory or as a tensor on the context's device.
  std::optional<Integers> axes = {};
  std::optional<Tensor> axes_tensor = {};
  Pairing pairing = Pairing::kHalf;
};

// Rotates the first 2F channels of every head in place. q and k are [tokens, heads, head_dim] or
// [batch, tokens, heads, head_dim]; cos and sin are [max_position, F].
void apply(const Context& context, const Tensor& q, const std::optional<Tensor>& k,
           const Tensor& cos, const Tensor& sin, const ApplyOptions& options = {});

// RMSNorm: x / sqrt(mean(x^2) + eps) * (weight + weight_offset). A tensor with no weight is not
// normalised.
struct Norm {
  std::optional<Tensor> q_weight = {};  // [head_dim], or [heads * head_dim] across heads
  std::optional<Tensor> k_weight = {};
  float eps = 1e-6F;
  bool across_heads = false;
  float weight_offset = 0;
};

struct Tables {
  Tensor cos;
  Tensor sin;
};

// Where each token's finished k, and its v, also go.
struct CacheWrite {
  Tensor v;        // like k
  Tensor k_pages;  // [pages, page_size, kv_heads, head_dim]
  Tensor v_pages;
  Tensor slots;  // q's token shape: page * page_size + row, or -1 for none
  // For e4m3 pages, which receive k / k_scale and v / v_scale: fp32, one value or one for each
  // head.
  std::optional<Tensor> k_scale = {};
  std::optional<Tensor> v_scale = {};
};

// Normalises q and k, rotates them as apply() does if there are tables, and fills the cache.
void norm_apply(const Context& context, const Tensor& q, const std::optional<Tensor>& k,
                const Norm& norm, const std::optional<Tables>& tables,
                const ApplyOptions& options = {}, const std::optional<CacheWrite>& cache = {});

// The sum of the lengths, each checked against the cache. Synchronises.
int64_t prefill_rows(const Context& context, const Tensor& cache, const Tensor& lengths);

// Writes cache[0:L] for each length L to out, which is [sum of the lengths, width].
void gather_prefill(const Context& context, const Tensor& cache, const Tensor& lengths,
                    const Tensor& out);

// Writes cache[L - 1] for each length L, or zeros where L is 0, to out [lengths, width].
void gather_decode(const Context& context, const Tensor& cache, const Tensor& lengths,
                   const Tensor& out);

}  // namespace skiptile::rope
