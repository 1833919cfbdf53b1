// attention.merge: two finished results, as partial ones whose weights sum to one.
#pragma once

#include "attention/inputs.h"
#include "core/elements.h"
#include "core/isa.h"

namespace skiptile::attention {

struct ResultView {
  Heads out;  // null in an absent result
  DType dtype = DType::kFloat32;
  Heads lse;

  SKIPTILE_HD float& lse_at(int64_t batch, int64_t token, int64_t head) const {
    return static_cast<float*>(lse.data)[lse.offset(batch, token, head)];
  }
};

struct MergeParams {
  static constexpr int kChannels = 8;  // of one item

  ResultView parts[2];
  ResultView merged;
  int64_t items = 0;
  int64_t tokens = 0;
  int64_t heads = 0;
  int64_t channels = 0;

  // Items count (batch, token, head, run of channels).
  SKIPTILE_HD void merge(int64_t item) const {
    const int64_t runs = ceil_div(channels, kChannels);
    const int64_t first = item % runs * kChannels;
    const int64_t head = item / runs % heads;
    const int64_t token = item / runs / heads % tokens;
    const int64_t batch = item / runs / heads / tokens;
    const int64_t count = channels - first;

    Partial<kChannels> sum;
    for (const ResultView& part : parts) {
      if (part.out.data == nullptr) continue;
      Partial<kChannels> own{LogSum::of_log(part.lse_at(batch, token, head))};
      if (own.weights.total == 0) continue;  // whatever an empty row holds does not count
      const int64_t row = part.out.offset(batch, token, head);
      for (int at = 0; at < kChannels; ++at) {
        if (at >= count) continue;
        own.sums[at] =
            load_float(part.out.data, part.dtype, row + (first + at) * part.out.channel_stride);
      }
      sum.add(own, kLog2E);
    }

    const RowEnd end = end_row(sum.weights, kLog2E);
    const int64_t row = merged.out.offset(batch, token, head);
    for (int at = 0; at < kChannels; ++at) {
      if (at >= count) continue;
      store_float(merged.out.data, merged.dtype, row + (first + at) * merged.out.channel_stride,
                  sum.sums[at] * end.factor);
    }
    if (first == 0) merged.lse_at(batch, token, head) = end.lse;
  }
};

void run_cuda(const Context& context, const MergeParams& params);
template <Isa>
void run_cpu(const MergeParams& params);

}  // namespace skiptile::attention
