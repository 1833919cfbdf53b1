#include "cpu/convert.h"
#include "cpu/threads.h"
#include "topk/compress/compress.h"

namespace skiptile::topk {
namespace {

constexpr int kChunkChannels = 128;

// key_at(i) is where key i of the window begins in head 0, and `to` where its mean goes.
template <class KeyAt>
void write_mean(const Windows& windows, int keys, const KeyAt& key_at, int64_t to) {
  const Heads& k = windows.k;
  const Heads& out = windows.compressed;
  for (int head = 0; head < windows.kv_heads; ++head) {
    for (int first = 0; first < windows.head_dim; first += kChunkChannels) {
      const int count = lesser(kChunkChannels, windows.head_dim - first);
      float sums[kChunkChannels] = {};
      float row[kChunkChannels];
      for (int key = 0; key < keys; ++key) {
        cpu::read_floats(k.data, windows.dtype,
                         key_at(key) + head * k.head_stride + first * k.channel_stride,
                         k.channel_stride, count, row);
        for (int channel = 0; channel < count; ++channel) sums[channel] += row[channel];
      }
      for (float& sum : sums) sum /= static_cast<float>(windows.rules.kernel);
      cpu::write_floats(sums, count, out.data, windows.dtype,
                        to + head * out.head_stride + first * out.channel_stride,
                        out.channel_stride);
    }
  }
}

int64_t window_bytes(const Windows& windows) {
  return int64_t{2} * windows.rules.kernel * windows.kv_heads * windows.head_dim;
}

}  // namespace

template <>
void run_cpu<cpu::kIsa>(const WindowOffsets& offsets) {
  offsets[0] = 0;
  for (int index = 0; index < offsets.sequences.count(); ++index) {
    offsets[index + 1] =
        offsets[index] + offsets.rules.windows_in(offsets.sequences[index].k_length);
  }
}

template <>
void run_cpu<cpu::kIsa>(const CompressParams& params) {
  cpu::parallel_for(params.rows, window_bytes(params), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const int64_t first = params.offsets.first_key(static_cast<int>(row));
      write_mean(
          params, first < 0 ? 0 : params.rules.kernel,
          [&](int key) { return params.k.offset(0, first + key, 0); },
          params.compressed.offset(0, row, 0));
    }
  });
}

template <>
void run_cpu<cpu::kIsa>(const UpdateParams& params) {
  const BlockRules& rules = params.rules;
  for (int sequence = 0; sequence < params.paging.batch; ++sequence) {
    const UpdateParams::Range stale = params.stale_windows(sequence);
    cpu::parallel_for(
        stale.end - stale.begin, window_bytes(params), [&](int64_t begin, int64_t end) {
          for (int64_t window = stale.begin + begin; window < stale.begin + end; ++window) {
            const int first = static_cast<int>(window) * rules.stride.value();
            const auto key_at = [&](int key) {
              const Paging::Slot slot = params.paging.slot(sequence, first + key);
              return params.k.offset(slot.page, slot.token, 0);
            };
            const Paging::Slot last = params.paging.slot(sequence, first + rules.kernel - 1);
            write_mean(params, rules.kernel, key_at,
                       params.compressed.offset(last.page, rules.stride.quotient(last.token), 0));
          }
        });
  }
}

}  // namespace skiptile::topk
