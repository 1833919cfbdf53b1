// Sparse attention for video models (Sparse VideoGen). See docs/video.md.
#pragma once

#include <cstdint>

#include "skiptile/context.h"
#include "skiptile/error.h"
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

}  // namespace skiptile::video
