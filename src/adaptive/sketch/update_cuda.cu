// A block keeps to one panel of one head, and takes every n-th of a sequence's stale runs.
#include "adaptive/sketch/update.h"
#include "attention/forward/float8_rows.cuh"
#include "attention/forward/warp_attention.cuh"

namespace skiptile::adaptive {
namespace {

using attention::Interval;

constexpr int kRowThreads = kPanelChannels / kWordChannels;
constexpr int kThreads = kSketchKeys * kRowThreads;
constexpr int kParts = kThreads / kPanelChannels;  // of a channel's keys
constexpr int kBlocksPerMultiprocessor = 4;

struct Storage {
  gpu::SwizzledTile<kSketchKeys, kPanelChannels> keys;
  Range ranges[kParts][kPanelChannels];
  Quantiser quantisers[kPanelChannels];
};

__device__ __forceinline__ void copy_row(const NewTokens& tokens, int sequence, int kv_head,
                                         int token, int key, int first_channel, int step) {
  const auto& [from, to, channels] = tokens;
  const uint16_t* source =
      static_cast<uint16_t*>(from.data) + from.offset(sequence, token, kv_head);
  uint16_t* target = static_cast<uint16_t*>(to.data) + to.offset(sequence, key, kv_head);
  for (int first = first_channel; first < channels; first += step) {
    const int end = lesser(first + kWordChannels, channels);
    if (from.vector_rows && to.vector_rows) {
      const auto* words = reinterpret_cast<const uint4*>(source + first);
      const uint4 low = words[0];
      const uint4 high = words[(end - first) / 8 - 1];
      *reinterpret_cast<uint4*>(target + first) = low;
      *reinterpret_cast<uint4*>(target + end - 8) = high;
      continue;
    }
    for (int at = first; at < end; ++at) {
      target[at * to.channel_stride] = source[at * from.channel_stride];
    }
  }
}

template <DType kType>
__device__ __forceinline__ void quantise(Storage& shared, int keys, SketchPanel& panel) {
  const int channel = threadIdx.x % kPanelChannels;
  Range range;
#pragma unroll 4
  for (int key = threadIdx.x / kPanelChannels; key < keys; key += kParts) {
    range.add(load_float(&shared.keys.chunk(key, channel / 8), kType, channel % 8));
  }
  shared.ranges[threadIdx.x / kPanelChannels][channel] = range;
  __syncthreads();
  if (threadIdx.x < kPanelChannels) {
    for (int part = 1; part < kParts; ++part) range.add(shared.ranges[part][channel]);
    shared.quantisers[channel] = Quantiser::store(range, channel, panel);
  }
  __syncthreads();
  const int key = threadIdx.x / kRowThreads;
  const int first = threadIdx.x % kRowThreads * kWordChannels;
  float values[kWordChannels];
  gpu::unpack_vector<kType>(shared.keys.chunk(key, first / 8), values);
  gpu::unpack_vector<kType>(shared.keys.chunk(key, first / 8 + 1), values + 8);
  uint32_t word = 0;
#pragma unroll
  for (int at = 0; at < kWordChannels; ++at) {
    word |= shared.quantisers[first + at].code(values[at]) << SketchPanel::shift_of(at);
  }
  panel.word(key, first) = key < keys ? word : 0;
}

template <DType kType>
__global__ void __launch_bounds__(kThreads, 2)
    update_runs(const __grid_constant__ UpdateParams params) {
  auto& shared = gpu::shared_storage<Storage>();
  const int panels = params.sketch.panels();
  const int panel = blockIdx.x % panels;
  const int kv_head = blockIdx.x / panels % params.kv_heads;
  const int sequence = blockIdx.x / panels / params.kv_heads;
  const Interval fresh = params.fresh_keys(sequence);
  if (params.appends() && threadIdx.x + blockIdx.y + panel + kv_head == 0) {
    params.store_length(sequence, fresh.end);
  }
  const Interval runs = runs_touching(fresh);
  const int first_channel = panel * kPanelChannels;
  for (int run = runs.begin + blockIdx.y; run < runs.end; run += gridDim.y) {
    const Paging::Slot slot = params.slot_of(sequence, run);
    if (slot.page < 0) continue;
    const int key = run * kSketchKeys + threadIdx.x / kRowThreads;
    if (params.appends() && fresh.holds(key)) {
      for (const NewTokens& tokens : params.appended) {
        copy_row(tokens, sequence, kv_head, key - fresh.begin, key,
                 first_channel + threadIdx.x % kRowThreads * kWordChannels,
                 panels * kPanelChannels);
      }
    }
    __syncthreads();
    const int keys = lesser(fresh.end - run * kSketchKeys, kSketchKeys);
    const attention::Heads& k = params.k;
    const auto place_of = [&](int row) {
      return attention::RowPlace{
          k.offset(slot.page, slot.token + row, kv_head) + first_channel * k.channel_stride,
          row < keys};
    };
    const int channels = params.head_dim - first_channel;
    if (params.dtype == DType::kFloat8E4M3) {
      attention::load_float8_rows<kThreads>(shared.keys, k, channels, place_of);
      attention::widen_rows<kType, kThreads>(shared.keys, 1);
    } else {
      attention::load_rows<kThreads, 2>(shared.keys, k, channels, false, threadIdx.x, place_of);
    }
    attention::await_tile();
    quantise<kType>(shared, keys, params.sketch.at(slot, kv_head)[panel]);
  }
}

}  // namespace

void run_cuda(const Context& context, const UpdateParams& params) {
  const int64_t units = int64_t{params.paging.batch} * params.kv_heads * params.sketch.panels();
  const int most_runs =
      (params.appends() ? params.new_count + kSketchKeys - 2 : params.paging.capacity) /
          kSketchKeys +
      1;
  const int resident = gpu::device_info(context.device).multiprocessors * kBlocksPerMultiprocessor;
  const dim3 grid(gpu::grid_size(units), clamped<int64_t>(resident / units, 1, most_runs));
  with_half_type(params.dtype, [&](auto type) {
    gpu::launch(context, update_runs<type.value>, {grid, kThreads, sizeof(Storage)}, params);
  });
}

}  // namespace skiptile::adaptive
