// Fills a call's QuantisedKeys: one pass over k and v for their channels, and one to round them.
#pragma once

#include "attention/forward/forward.h"

namespace skiptile::attention {

// The keys of a sequence that a query may see. The others may hold anything, and become zeros.
class RealKeys {
 public:
  SKIPTILE_HD RealKeys(const EngineParams& params, int sequence)
      : params_(params), sequence_(sequence) {
    if (params.mask.kind == Mask::Kind::kBand) {
      const BandMask& band = params.mask.band;
      all_ = seen_ = {0, params.shape.keys};
      padding_ = {band.global.begin + greater(band.global_lengths(sequence), 0), band.global.end};
      return;
    }
    const SequenceMask& mask = params.mask.sequences;
    const Segment segment = mask.segment_of(params.shape, sequence);
    all_ = {segment.keys.begin, greater(segment.keys.begin, segment.keys.end)};
    seen_ = {mask.part_of(mask.window_of(segment)).seen_by(segment.queries.begin).begin, all_.end};
  }

  SKIPTILE_HD int batch() const { return params_.mask.sequences.packed ? 0 : sequence_; }
  SKIPTILE_HD int end() const { return all_.end; }
  SKIPTILE_HD int blocks() const { return ceil_div(all_.size(), kBlockKeys); }
  SKIPTILE_HD int first_key(int block) const { return all_.begin + block * kBlockKeys; }

  SKIPTILE_HD bool holds(int key) const {
    const ElementMask& mask = params_.edits.mask;
    return seen_.holds(key) && !padding_.holds(key) &&
           !(mask.by_key && mask.key_bias(sequence_, key) == -kInfinity);
  }

  // Whether some query head reads a kv head in that order.
  SKIPTILE_HD bool is_read(int kv_head, bool placed) const {
    if (params_.mask.kind != Mask::Kind::kBand) return true;
    const int group = params_.shape.group();
    for (int head = kv_head * group; head < (kv_head + 1) * group; ++head) {
      if ((params_.mask.band.placed(sequence_, head) != 0) == placed) return true;
    }
    return false;
  }

 private:
  const EngineParams& params_;
  int sequence_;
  Interval all_;
  Interval seen_;
  Interval padding_;
};

// For e4m3, a channel's largest magnitude gets the largest code. Blocks of int8 have a scale of
// their own, so there the channels need only be even, and a mean is not swayed by one token.
SKIPTILE_HD float add_value(float so_far, float magnitude, bool float8) {
  return float8 ? max_keeping_nan(so_far, magnitude) : so_far + magnitude;
}
SKIPTILE_HD float value_scale(float sum, int count, bool float8) {
  return max_keeping_nan(sum / (float8 ? kLargestFloat8 : static_cast<float>(greater(count, 1))),
                         FLT_MIN);
}

// On a GPU, after the segments have been found.
void measure_channels(const Context& context, const EngineParams& params);
void quantise_blocks(const Context& context, const EngineParams& params);

}  // namespace skiptile::attention
