#include "video/token_order.h"

namespace skiptile::video {

int64_t count_tokens(const Checker& check, const Layout& layout) {
  check.in_range("layout.frames", layout.frames, 0);
  check.in_range("layout.frame_tokens", layout.frame_tokens, 0);
  check.in_range("layout.text_tokens", layout.text_tokens, 0);
  return layout.frames * layout.frame_tokens + layout.text_tokens;
}

void check_layout(const Checker& check, const Layout& layout, const char* name, int64_t tokens) {
  const int64_t total = count_tokens(check, layout);
  check.require(total == tokens, name, " has ", tokens, " tokens, but the layout has ", total, " (",
                layout.frames, " frames of ", layout.frame_tokens, ", and ", layout.text_tokens,
                " of text)");
  check.in_range("the number of tokens", tokens, 0, 1 << 30);
}

}  // namespace skiptile::video
