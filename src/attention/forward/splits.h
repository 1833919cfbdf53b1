// Merges what the splits of a work have left, always in the same order.
#pragma once

#include "attention/forward/forward.h"

namespace skiptile::attention {

inline constexpr int kMergedChannels = 4;

// Finishes kMergedChannels channels of a row. `work` is planned as its first split. A GPU has the
// loads of kBatch splits in flight.
template <int kBatch>
SKIPTILE_HD void merge_splits(const EngineParams& params, const Work& work, int row, int channel) {
  struct alignas(16) Channels {
    float values[kMergedChannels];
  };
  const int splits = params.schedule.splits;
  Partial<kMergedChannels> merged;
  for (int first = 0; first < splits; first += kBatch) {
    Partial<kMergedChannels> batch[kBatch];
    SKIPTILE_UNROLL
    for (int at = 0; at < kBatch; ++at) {
      if (first + at >= splits) continue;
      const int partial = work.partial + first + at;
      const auto sums =
          *reinterpret_cast<const Channels*>(params.partial_sums(partial, row) + channel);
      batch[at].weights = *params.partial_weights(partial, row);
      for (int each = 0; each < kMergedChannels; ++each) batch[at].sums[each] = sums.values[each];
    }
    SKIPTILE_UNROLL
    for (const auto& split : batch) merged.add(split, params.log2_scale);
  }
  const Row place = params.row_of(work, row);
  const float factor = params.end(work, place, merged.weights, channel == 0);
  const Heads& out = params.out;
  const int64_t offset = out.offset(work.batch, place.token, place.head);
  for (int at = 0; at < kMergedChannels; ++at) {
    store_float(out.data, params.dtype, offset + (channel + at) * out.channel_stride,
                merged.sums[at] * factor);
  }
}

void launch_merge_splits(const Context& context, const EngineParams& params);

}  // namespace skiptile::attention
