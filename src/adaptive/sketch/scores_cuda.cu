// A warp multiplies a run's codes with eight rows of queries, into which it has folded the steps.
#include "adaptive/sketch/picks.h"
#include "attention/softmax/softmax.cuh"
#include "cuda/early_launch.cuh"
#include "cuda/ptx/async_copy.cuh"
#include "cuda/ptx/mma.cuh"

namespace skiptile::adaptive {
namespace {

using attention::lane_index;
using attention::LogSum;
using gpu::kAllLanes;
using gpu::kWarpSize;
using Pairs = gpu::Packet<uint32_t, kWordChannels / 2>;  // of bf16

// A code counts in units of bf16's least subnormal, 2^-133. Lifting q keeps the products normal.
constexpr float kLift = 0x1p64F;
constexpr float kCodeUnit = 0x1p69F;

__device__ __forceinline__ Pairs read_query(const PickParams& params, int unit, int row,
                                            int panel) {
  const int first = panel * kPanelChannels + lane_index() % 4 * kWordChannels;
  const int64_t offset = params.query_offset(unit, row);
  const float lift = kLift * params.query_factor(unit);
  uint16_t bits[kWordChannels] = {};
#pragma unroll
  for (int at = 0; at < kWordChannels; ++at) {
    if (row >= params.rows() || first + at >= params.shape.head_dim) continue;
    bits[at] = static_cast<const uint16_t*>(
        params.q.data)[offset + (first + at) * params.q.channel_stride];
  }
  const auto lifted = [&](uint16_t value) {
    return lift *
           (params.dtype == DType::kBFloat16 ? bfloat16_to_float(value) : float16_to_float(value));
  };
  Pairs pairs;
#pragma unroll
  for (int at = 0; at < kWordChannels; at += 2) {
    pairs[at / 2] = gpu::pack_halves<DType::kBFloat16>(lifted(bits[at]), lifted(bits[at + 1]));
  }
  return pairs;
}

// A lane's part of a panel.
struct PanelPart {
  uint4 codes[2];
  Pairs steps;
  Pairs lows;

  __device__ __forceinline__ static PanelPart of(const SketchPanel& panel) {
    const int first = lane_index() % 4 * kWordChannels;
    return {{ptx::stream_vector(panel.codes[0][lane_index()]),
             ptx::stream_vector(panel.codes[1][lane_index()])},
            *reinterpret_cast<const Pairs*>(panel.steps + first),
            *reinterpret_cast<const Pairs*>(panel.lows + first)};
  }

  // products[2 x key + column] is for the lane's eight keys and two rows of q.
  __device__ __forceinline__ void multiply(const Pairs& query, float (&products)[16],
                                           float (&offsets)[4]) const {
    const uint32_t words[] = {codes[0].x, codes[0].y, codes[0].z, codes[0].w,
                              codes[1].x, codes[1].y, codes[1].z, codes[1].w};
    const auto two_codes = [&](int key, int pair) {
      return words[key] >> pair / 4 * 8 & 0x00030003U << pair % 4 * 2;
    };
    const auto folded = [&](int pair) {
      return bits_as<uint32_t>(reinterpret_cast<const __nv_bfloat162&>(query[pair]) *
                               reinterpret_cast<const __nv_bfloat162&>(steps[pair]));
    };
#pragma unroll
    for (int pair = 0; pair < kWordChannels / 2; pair += 2) {
      const uint32_t b[] = {folded(pair), folded(pair + 1)};
#pragma unroll
      for (int key = 0; key < 8; key += 2) {
        const uint32_t a[] = {two_codes(key, pair), two_codes(key + 1, pair),
                              two_codes(key, pair + 1), two_codes(key + 1, pair + 1)};
        ptx::mma<DType::kBFloat16>(products + 2 * key, a, b);
      }
      const uint32_t a[] = {lows[pair], 0, lows[pair + 1], 0};
      ptx::mma<DType::kBFloat16>(offsets, a, &query[pair]);
    }
  }
};

// A bit for each of the lane's eight keys.
__device__ __forceinline__ uint32_t shown_keys(const PickParams& params, int sequence, int first,
                                               int length) {
  if (!params.mask.present() && first + kSketchKeys <= length) return 0xff;
  const auto shows = [&](int key) { return key < length && params.shows(sequence, key); };
  const bool own[] = {shows(first + lane_index()), shows(first + kWarpSize + lane_index())};
  const uint32_t low = __ballot_sync(kAllLanes, own[0]);
  const uint32_t high = __ballot_sync(kAllLanes, own[1]);
  return (lane_index() < 16 ? low : high) >> lane_index() / 4 % 4 * 8 & 0xff;
}

template <int kPanels>
__global__ void __launch_bounds__(kScoreWarps* kWarpSize, kPanels > 2 ? 2 : 4)
    score_runs(const __grid_constant__ PickParams params) {
  gpu::let_next_kernel_start();
  const int row_tiles = ceil_div(params.rows(), kScoreRows);
  const int first_row = blockIdx.x % row_tiles * kScoreRows;
  const int stream = blockIdx.x / row_tiles % params.parts * kScoreWarps + threadIdx.x / kWarpSize;
  const int streams = params.parts * kScoreWarps;
  const int unit = blockIdx.x / row_tiles / params.parts;
  const int sequence = unit / params.shape.kv_heads;
  const int kv_head = unit % params.shape.kv_heads;
  const int length = params.paging.length(sequence);
  // Null for a run that there is not. Picking reports a bad page.
  const auto run_at = [&](int run) -> const SketchPanel* {
    if (run * kSketchKeys >= params.paging.capacity) return nullptr;
    const Paging::Slot slot = params.paging.slot(sequence, run * kSketchKeys);
    return slot.page < 0 || run * kSketchKeys >= length ? nullptr : params.sketch.at(slot, kv_head);
  };
  const auto prefetched = [](const SketchPanel* panels) {
    constexpr int kSectorPairs = kPanels * sizeof(SketchPanel) / 64;
    for (int at = lane_index(); panels != nullptr && at < kSectorPairs; at += kWarpSize) {
      ptx::prefetch_to_l2(reinterpret_cast<const char*>(panels) + 64 * at);
    }
    return panels;
  };
  const SketchPanel* current = run_at(stream);
  const SketchPanel* next = run_at(stream + streams);
  if (params.picks_all(length)) return;
  prefetched(current);
  prefetched(next);
  Pairs query[kPanels];
#pragma unroll
  for (int panel = 0; panel < kPanels; ++panel) {
    query[panel] = read_query(params, unit, first_row + lane_index() / 4, panel);
  }

  const float scale = params.log2_scale * kCodeUnit;
  const int column = lane_index() / 4 % 2;
  const int row = first_row + attention::first_column() + column;
  LogSum total = LogSum::empty();
#pragma unroll 1
  for (int run = stream; run * kSketchKeys < length && current != nullptr; run += streams) {
    PanelPart parts[kPanels];
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) parts[panel] = PanelPart::of(current[panel]);
    current = next;
    next = run_at(run + 2 * streams);
    const uint32_t shown = shown_keys(params, sequence, run * kSketchKeys, length);
    prefetched(next);
    float products[16] = {};
    float offsets[4] = {};
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel)
      parts[panel].multiply(query[panel], products, offsets);
    if (shown != 0xff) {
#pragma unroll
      for (int at = 0; at < 16; ++at) {
        if ((shown >> at / 2 & 1) == 0) products[at] = -kInfinity;
      }
    }
    // Two lanes share 16 keys, and each takes one of their rows.
    LogSum sum = LogSum::empty();
    float own[16];
#pragma unroll
    for (int key = 0; key < 8; ++key) {
      own[key] = column == 0 ? products[2 * key] : products[2 * key + 1];
      own[8 + key] =
          __shfl_xor_sync(kAllLanes, column == 0 ? products[2 * key + 1] : products[2 * key], 4);
    }
    sum.add_all<16>([&](int at) { return own[at] * scale; });
    const float log =
        sum.log2() + (column == 0 ? offsets[0] : offsets[1]) * (params.log2_scale / kLift);
    total.add(LogSum::of_log(log));
    if (row < params.padded_rows())
      params.logs_of(unit, run * kRunPicks + lane_index() / 8)[row] = log;
  }
  total.add_lanes<8, kWarpSize>();
  if (lane_index() < 8 && row < params.padded_rows()) params.sums_of(unit, row)[stream] = total;
}

}  // namespace

void launch_scores(const Context& context, const PickParams& params) {
  constexpr decltype(&score_runs<1>) kKernels[] = {score_runs<1>, score_runs<2>, score_runs<3>,
                                                   score_runs<4>};
  const int64_t blocks =
      int64_t{params.units()} * params.parts * ceil_div(params.rows(), kScoreRows);
  gpu::launch(context, kKernels[params.sketch.panels() - 1],
              {gpu::grid_size(blocks), kScoreWarps * kWarpSize}, params);
}

}  // namespace skiptile::adaptive
