#pragma once

#include "core/checker.h"
#include "core/portable.h"
#include "skiptile/video.h"

namespace skiptile::video {

// Throws unless the layout is well formed and adds up to `tokens`, the length of argument `name`.
void check_layout(const Checker& check, const Layout& layout, const char* name, int64_t tokens);

// The permutation between a temporal head's original, frame-major order and its placed order.
class TokenOrder {
 public:
  TokenOrder() = default;
  explicit TokenOrder(const Layout& layout)
      : frames_(layout.frames),
        frame_tokens_(layout.frame_tokens),
        video_begin_(layout.text_first ? static_cast<int>(layout.text_tokens) : 0),
        video_tokens_(static_cast<int>(layout.frames * layout.frame_tokens)) {}

  SKIPTILE_HD int placed(int original) const {
    return transposed(original, frame_tokens_, frames_.value());
  }
  SKIPTILE_HD int original(int placed) const {
    return transposed(placed, frames_, frame_tokens_.value());
  }

 private:
  SKIPTILE_HD int transposed(int token, const Divisor& columns, int rows) const {
    const int in_video = token - video_begin_;
    if (in_video < 0 || in_video >= video_tokens_) return token;
    const auto [row, column] = columns.divide(in_video);
    return video_begin_ + column * rows + row;
  }

  Divisor frames_;
  Divisor frame_tokens_;
  int video_begin_ = 0;
  int video_tokens_ = 0;
};

}  // namespace skiptile::video
