#pragma once

#include "skiptile/video.h"

namespace skiptile::video {

// The share of all pairs that a mask covers, for arguments that half_width() has taken or given.
double density_of(const Layout& layout, int64_t half_width, int64_t sink);

}  // namespace skiptile::video
