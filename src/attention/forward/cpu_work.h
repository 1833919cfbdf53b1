// What the CPU's kernels share: the walk over a work's keys, the logits' edits and a row's end.
#pragma once

#include "attention/forward/forward.h"
#include "cpu/convert.h"
#include "cpu/exp2.h"

namespace skiptile::attention {
inline namespace SKIPTILE_ISA {

// Consecutive keys, all real.
struct KeySpan {
  int first = 0;
  int count = 0;
  Interval offsets;     // as in a Window, from the work's first query and from `first`
  bool masked = false;  // its logits need the mask's elements

  SKIPTILE_HD Interval seen_by(int query) const {
    return Window{{0, count}, offsets}.seen_by(query);
  }
  SKIPTILE_HD bool continues(const KeySpan& earlier) const {
    return first == earlier.first + earlier.count && masked == earlier.masked &&
           offsets.begin + earlier.count == earlier.offsets.begin &&
           offsets.end + earlier.count == earlier.offsets.end;
  }
};

// Walks a work's key tiles, and joins neighbours up to `capacity` keys.
class KeySpans {
 public:
  KeySpans(const EngineParams& params, const Work& work, int capacity)
      : edits_(params.edits), tiles_(work, kCpuTileKeys), capacity_(capacity) {
    read_ahead();
  }

  // At the end the span has no keys.
  KeySpan next() {
    KeySpan span = ahead_;
    while (read_ahead() && span.count + ahead_.count <= capacity_ && ahead_.continues(span)) {
      span.count += ahead_.count;
    }
    return span;
  }

 private:
  bool read_ahead() {
    ahead_ = {};
    for (KeyTile tile{}; tiles_.next(tile);) {
      const auto [real, offsets] = tile.window;
      if (real.size() <= 0) continue;
      ahead_ = {tile.begin + real.begin,
                real.size(),
                {offsets.begin - real.begin, offsets.end - real.begin},
                edits_.masks(tile.mixed)};
      return true;
    }
    return false;
  }

  const LogitEdits& edits_;
  KeyTiles tiles_;
  int capacity_;
  KeySpan ahead_;
};

// The logits before the mask is added.
SKIPTILE_HD cpu::Floats scaled(const LogitEdits& edits, cpu::Floats products) {
  using cpu::Floats;
  if (edits.softcap == 0) return products * edits.scale;
  return edits.capped(
      products, [](Floats x) { return cpu::exp2(x > 100.0F ? cpu::broadcast<Floats>(100.0F) : x); },
      [](Floats x) { return 1.0F / x; });
}

// Adds what `out` holds of a row's near keys.
inline void add_near_keys(const EngineParams& params, int batch, Row place, float* sums,
                          LogSum& weights) {
  const Heads& out = params.out;
  float near[kMaxHeadDim];
  cpu::read_floats(out.data, params.dtype, out.offset(batch, place.token, place.head),
                   out.channel_stride, params.shape.value_dim, near);
  const auto [own, other] = weights.add(params.near_weights(batch, place), params.log2_scale);
  for (int at = 0; at < params.shape.value_dim; ++at) sums[at] = sums[at] * own + near[at] * other;
}

// Stores a row of the result, or of a split's. `sums` is used up.
inline void store_row(const EngineParams& params, const Work& work, int row, float* sums,
                      LogSum weights) {
  const int value_dim = params.shape.value_dim;
  const Row place = params.row_of(work, row);
  if (params.adds_near_keys(work)) add_near_keys(params, work.batch, place, sums, weights);
  if (work.partial >= 0) {
    memcpy(params.partial_sums(work.partial, row), sums, value_dim * sizeof(float));
    *params.partial_weights(work.partial, row) = weights;
    return;
  }
  const float factor = params.end(work, place, weights, true);
  for (int channel = 0; channel < value_dim; ++channel) sums[channel] *= factor;
  cpu::write_floats(sums, value_dim, params.out.data, params.dtype,
                    params.out.offset(work.batch, place.token, place.head),
                    params.out.channel_stride);
}

}  // namespace SKIPTILE_ISA
}  // namespace skiptile::attention
