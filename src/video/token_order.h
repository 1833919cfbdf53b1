#pragma once

#include "core/checker.h"
#include "core/grid_transpose.h"
#include "skiptile/video.h"

namespace skiptile::video {

// Throws unless the layout is well formed.
int64_t count_tokens(const Checker& check, const Layout& layout);

// Throws unless it also adds up to `tokens`, the length of argument `name`.
void check_layout(const Checker& check, const Layout& layout, const char* name, int64_t tokens);

// The permutation between a temporal head's original, frame-major order and its placed order.
struct TokenOrder : GridTranspose {
  TokenOrder() = default;
  explicit TokenOrder(const Layout& layout)
      : GridTranspose(layout.text_first ? layout.text_tokens : 0, layout.frames,
                      layout.frame_tokens) {}
};

}  // namespace skiptile::video
