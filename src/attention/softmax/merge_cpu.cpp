#include "attention/softmax/merge.h"
#include "cpu/convert.h"
#include "cpu/threads.h"

namespace skiptile::attention {
namespace {

void merge_row(const MergeParams& params, const MergeParams::Row& row) {
  for (int64_t first = 0; first < params.channels; first += kMaxHeadDim) {
    const auto count = lesser<int64_t>(kMaxHeadDim, params.channels - first);
    float sums[kMaxHeadDim] = {};
    for (int part = 0; part < 2; ++part) {
      if (row.shares[part] == 0) continue;
      const ResultView& view = params.parts[part];
      const int64_t stride = view.out.channel_stride;
      float values[kMaxHeadDim];
      cpu::read_floats(view.out.data, view.dtype, row.offsets[part] + first * stride, stride, count,
                       values);
      for (int64_t at = 0; at < count; ++at) sums[at] += values[at] * row.shares[part];
    }
    const Heads& out = params.merged.out;
    cpu::write_floats(sums, count, out.data, params.merged.dtype,
                      row.merged_offset + first * out.channel_stride, out.channel_stride);
  }
}

}  // namespace

template <>
void run_cpu<cpu::kIsa>(const MergeParams& params) {
  cpu::parallel_for(params.rows, 8 * params.channels, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) merge_row(params, params.weigh(row, true));
  });
}

}  // namespace skiptile::attention
