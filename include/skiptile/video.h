// Sparse attention for video models (Sparse VideoGen). See docs/video.md.
#pragma once

#include <cstdint>
#include <optional>

#include "skiptile/context.h"
#include "skiptile/error.h"
#include "skiptile/precision.h"
#include "skiptile/tensor.h"

namespace skiptile::video {

// A sequence of frames, with text before or after them.
struct Layout {
  int64_t frames = 0;
  int64_t frame_tokens = 0;
  int64_t text_tokens = 0;
  bool text_first = false;
};

// Copies x [batch, tokens, heads, head_dim] to out. Where head_kinds [batch, heads] is not zero,
// video token (frame f, patch p) moves to p * frames + f.
void place(const Context& context, const Tensor& x, const Layout& layout, const Tensor& head_kinds,
           const Tensor& out);

// The inverse of place().
void restore(const Context& context, const Tensor& x, const Layout& layout,
             const Tensor& head_kinds, const Tensor& out);

// The multiple of 128 whose mask covers the share of all pairs that is nearest to `density`.
int64_t half_width(const Layout& layout, double density, int64_t sink = 0);

struct Options {
  // After placement, video query i sees video key j if |i - j| < half_width or j < sink.
  int64_t half_width = 0;
  int64_t sink = 0;
  std::optional<Tensor> text_lengths = {};    // [batch]; no query sees the text keys after them
  std::optional<float> scale = {};            // by default 1 / sqrt(head_dim)
  int64_t samples = 64;                       // queries that the profile judges each head on
  uint64_t seed = 0;                          // for drawing them
  Precision precision = Precision::kDefault;  // of attention(); the profile keeps its own
};

size_t profile_workspace_bytes(const Tensor& q, const Layout& layout, const Options& options);

// Writes to head_kinds, int32 [batch, heads], whether each head comes closer to dense attention as
// a spatial (0) or a temporal (1) one.
void profile(const Context& context, const Tensor& q, const Tensor& k, const Tensor& v,
             const Layout& layout, const Tensor& head_kinds, Workspace workspace,
             const Options& options);

size_t attention_workspace_bytes(const Tensor& q, const Tensor& k, const Layout& layout,
                                 const Options& options);

// The whole step: profiles if there are no head_kinds, attends, and writes the tokens to out in
// their original order.
void attention(const Context& context, const Tensor& q, const Tensor& k, const Tensor& v,
               const Layout& layout, const std::optional<Tensor>& head_kinds, const Tensor& out,
               Workspace workspace, const Options& options);

}  // namespace skiptile::video
