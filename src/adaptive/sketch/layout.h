// The sketch: each key in 2 bits a channel, with a low and a step for each channel of 64 keys. Of
// e4m3 pages it sketches what they hold, without their scale.
#pragma once

#include <cmath>

#include "attention/inputs.h"
#include "core/paging.h"
#include "skiptile/adaptive.h"

namespace skiptile::adaptive {

inline constexpr int kSketchKeys = 64;
inline constexpr int kPanelChannels = 64;
inline constexpr int kWordChannels = 16;

// Made for mma: a lane reads 8 keys' words at once, and a mask alone turns two codes into subnormal
// bf16. Those stand at four heights, which the stored steps undo.
struct alignas(16) SketchPanel {
  uint32_t codes[2][32][4];
  uint16_t steps[kPanelChannels];  // bf16, like the lows
  uint16_t lows[kPanelChannels];

  SKIPTILE_HD uint32_t& word(int key, int channel) {
    return codes[key % 8 / 4][key / 8 * 4 + channel / kWordChannels][key % 4];
  }
  SKIPTILE_HD static int shift_of(int channel) {
    return channel % 2 * 16 + channel % kWordChannels / 2 * 2;
  }
  SKIPTILE_HD static float height_of(int channel) {
    return static_cast<float>(1 << shift_of(channel) % 8);
  }
  SKIPTILE_HD float step(int channel) const {
    return bfloat16_to_float(steps[channel]) * height_of(channel);
  }
};

// Of one channel of a run. It leaves out what is not finite.
struct Range {
  float least = FLT_MAX;
  float most = -FLT_MAX;

  SKIPTILE_HD void add(float value) {
    if (fabsf(value) <= FLT_MAX) add({value, value});
  }
  SKIPTILE_HD void add(Range other) {
    *this = {lesser(least, other.least), greater(most, other.most)};
  }
};

struct Quantiser {
  float low;
  float inverse_step;

  // Stores the channel's low and step.
  SKIPTILE_HD static Quantiser store(Range range, int channel, SketchPanel& panel) {
    if (range.least > range.most) range = {0, 0};
    const float height = SketchPanel::height_of(channel);
    const uint16_t low = panel.lows[channel] = float_to_bfloat16(range.least);
    const float step = greater(range.most - bfloat16_to_float(low), 0.0F) / 3;
    const uint16_t stored = panel.steps[channel] = float_to_bfloat16(step / height);
    return {bfloat16_to_float(low), 1 / greater(bfloat16_to_float(stored) * height, FLT_MIN)};
  }
  SKIPTILE_HD uint32_t code(float value) const {
    const float steps = (value - low) * inverse_step;
    return (steps > 0.5F ? 1 : 0) + (steps > 1.5F ? 1 : 0) + (steps > 2.5F ? 1 : 0);
  }
};

class SketchView {
 public:
  SketchView() = default;
  // Checks the cache's k and its sketch.
  SketchView(const Checker& check, const PagedCache& cache);

  SKIPTILE_HD int panels() const { return panels_; }
  SKIPTILE_HD SketchPanel* at(Paging::Slot slot, int kv_head) const {
    return reinterpret_cast<SketchPanel*>(
        const_cast<char*>(runs_.address(slot.page, kv_head, slot.token / kSketchKeys)));
  }

 private:
  IndexView runs_;
  int panels_ = 0;
};

}  // namespace skiptile::adaptive
