#include <algorithm>
#include <cmath>

#include "attention/inputs.h"
#include "video/density.h"
#include "video/token_order.h"

namespace skiptile::video {
namespace {

constexpr int64_t kWidthStep = 128;

int64_t triangle(int64_t side) { return side > 0 ? side * (side + 1) / 2 : 0; }

// The pairs that the mask hides: two corners beyond the band, less the sink's columns in each.
int64_t hidden_pairs(int64_t video_tokens, int64_t half_width, int64_t sink) {
  const int64_t corner = video_tokens - half_width;
  return triangle(corner - sink) + triangle(corner) - triangle(sink - half_width);
}

}  // namespace

double density_of(const Layout& layout, int64_t half_width, int64_t sink) {
  const int64_t video_tokens = layout.frames * layout.frame_tokens;
  const auto tokens = static_cast<double>(video_tokens + layout.text_tokens);
  const int64_t hidden = hidden_pairs(video_tokens, half_width, std::min(sink, video_tokens));
  return hidden == 0 ? 1 : 1 - static_cast<double>(hidden) / (tokens * tokens);
}

int64_t half_width(const Layout& layout, double density, int64_t sink) {
  const Context host;
  const Checker check("video.half_width", host);
  const int64_t tokens = count_tokens(check, layout);
  check.in_range("the number of tokens", tokens, 0, attention::kMaxTokens);
  check.in_range("sink", sink, 0, INT64_MAX);
  if (!(density > 0 && density <= 1)) {
    check.fail("density is ", real_text(density), ", but must be above 0 and at most 1");
  }
  const int64_t video_tokens = tokens - layout.text_tokens;
  if (density == 1) return std::max<int64_t>(video_tokens, 1);

  const auto excess = [&](int64_t steps) {
    const int64_t hidden =
        hidden_pairs(video_tokens, steps * kWidthStep, std::min(sink, video_tokens));
    return static_cast<double>(tokens * tokens - hidden) -
           density * static_cast<double>(tokens * tokens);
  };
  // The least width that reaches the density, or the one before it.
  int64_t steps = 1;
  for (int64_t enough = ceil_div(video_tokens, kWidthStep); steps < enough;) {
    const int64_t middle = (steps + enough) / 2;
    if (excess(middle) >= 0) {
      enough = middle;
    } else {
      steps = middle + 1;
    }
  }
  if (steps > 1 && -excess(steps - 1) <= excess(steps)) --steps;
  return steps * kWidthStep;
}

}  // namespace skiptile::video
