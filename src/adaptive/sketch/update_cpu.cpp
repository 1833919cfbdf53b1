#include "adaptive/sketch/update.h"
#include "cpu/convert.h"
#include "cpu/threads.h"

namespace skiptile::adaptive {
inline namespace SKIPTILE_ISA {
namespace {

using attention::Interval;

void copy_new_tokens(const UpdateParams& params, int sequence, int kv_head, Interval fresh,
                     int run) {
  const int end = lesser(fresh.end, (run + 1) * kSketchKeys);
  for (int key = greater(fresh.begin, run * kSketchKeys); key < end; ++key) {
    for (const auto& [from, to, channels] : params.appended) {
      float row[attention::kMaxHeadDim];
      cpu::read_floats(from.data, params.dtype, from.offset(sequence, key - fresh.begin, kv_head),
                       from.channel_stride, channels, row);
      cpu::write_floats(row, channels, to.data, params.dtype, to.offset(sequence, key, kv_head),
                        to.channel_stride);
    }
  }
}

void sketch_panel(const UpdateParams& params, Paging::Slot slot, int kv_head, int keys, int panel) {
  const attention::Heads& k = params.k;
  const int first = panel * kPanelChannels;
  float rows[kSketchKeys][kPanelChannels] = {};
  Range ranges[kPanelChannels];
  for (int key = 0; key < keys; ++key) {
    cpu::read_floats(k.data, params.dtype,
                     k.offset(slot.page, slot.token + key, kv_head) + first * k.channel_stride,
                     k.channel_stride, lesser(params.head_dim - first, kPanelChannels), rows[key]);
    for (int at = 0; at < kPanelChannels; ++at) ranges[at].add(rows[key][at]);
  }
  SketchPanel result{};
  for (int at = 0; at < kPanelChannels; ++at) {
    const Quantiser quantiser = Quantiser::store(ranges[at], at, result);
    for (int key = 0; key < keys; ++key) {
      result.word(key, at) |= quantiser.code(rows[key][at]) << SketchPanel::shift_of(at);
    }
  }
  params.sketch.at(slot, kv_head)[panel] = result;
}

}  // namespace
}  // namespace SKIPTILE_ISA

template <>
void run_cpu<cpu::kIsa>(const UpdateParams& params) {
  for (int sequence = 0; sequence < params.paging.batch; ++sequence) {
    const Interval fresh = params.fresh_keys(sequence);
    const Interval runs = runs_touching(fresh);
    const auto update = [&](int64_t begin, int64_t end) {
      for (int64_t item = begin; item < end; ++item) {
        const auto kv_head = static_cast<int>(item % params.kv_heads);
        const int run = runs.begin + static_cast<int>(item / params.kv_heads);
        if (params.appends()) copy_new_tokens(params, sequence, kv_head, fresh, run);
        const int keys = lesser(fresh.end - run * kSketchKeys, kSketchKeys);
        for (int panel = 0; panel < params.sketch.panels(); ++panel) {
          sketch_panel(params, params.slot_of(sequence, run), kv_head, keys, panel);
        }
      }
    };
    cpu::parallel_for(int64_t{runs.size()} * params.kv_heads,
                      int64_t{params.head_dim} * kSketchKeys * 8, update);
    if (params.appends()) params.store_length(sequence, fresh.end);
  }
}

}  // namespace skiptile::adaptive
