#include "video/profile.h"

#include <algorithm>

namespace skiptile::video {

ProfileSize::ProfileSize(const Tensor& q, const Layout& layout, int64_t wanted_samples) {
  // Enough blocks to fill a GPU several times, but partials far smaller than the keys they sum.
  constexpr int64_t kWantedBlocks = 1024;
  constexpr int64_t kKeysPerSample = 32;
  const int64_t video_tokens = layout.frames * layout.frame_tokens;
  const int64_t heads = q.size(0) * q.size(2);
  samples = static_cast<int>(std::min(wanted_samples, video_tokens));
  if (samples == 0 || heads == 0) return;
  const int64_t most = std::max<int64_t>(video_tokens / (kKeysPerSample * samples), 1);
  const int64_t wanted = std::clamp<int64_t>(kWantedBlocks / heads, 1, std::min<int64_t>(most, 64));
  split_keys = static_cast<int>(round_up(ceil_div(video_tokens, wanted), 64));
  splits = static_cast<int>(ceil_div(video_tokens, split_keys));
  rows = heads * kWays * samples * splits;
  bytes = rows * (q.size(3) + 1) * sizeof(float);
}

}  // namespace skiptile::video
