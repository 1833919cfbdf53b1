// A block takes one split of a head's keys. It loads each tile once, and three groups of warps
// attend to it with the same samples, each group in its own way.
#include "attention/forward/warp_attention.cuh"
#include "video/profile.h"

namespace skiptile::video {
namespace {

using attention::column_step;
using attention::half_of;
using attention::Interval;

constexpr int kJudgeThreads = 1024;

template <int kColumns_>
struct Tiling {
  static constexpr int kColumns = kColumns_;
  static constexpr int kWayWarps = kColumns > 128 ? 2 : 4;
  static constexpr int kSamples = 16 * kWayWarps;
  static constexpr int kThreads = kWays * kWayWarps * gpu::kWarpSize;
  static constexpr int kKeys = kColumns > 64 ? 32 : 64;  // twelve warps leave few registers each

  struct Storage {
    gpu::SwizzledTile<kSamples, kColumns> q;
    gpu::SwizzledTile<kKeys, kColumns> k[2];
    gpu::SwizzledTile<kKeys, kColumns> v[2];
    int key_indices[2][kWays][kKeys];  // what each way's mask compares
    int tokens[kSamples];
  };
};

// Band indices that every query sees, and that none does.
constexpr int kAlwaysSeen = -1;
constexpr int kNeverSeen = attention::kUnbounded;

template <DType kType, class T>
__global__ void __launch_bounds__(T::kThreads, 1)
    attend_samples(const __grid_constant__ ProfileParams params, const int sample_tiles) {
  auto& shared = gpu::shared_storage<typename T::Storage>();
  const int first_sample = blockIdx.x % sample_tiles * T::kSamples;
  const int flat_head = blockIdx.x / sample_tiles % params.shape.all_heads();
  const int split = blockIdx.x / sample_tiles / params.shape.all_heads();
  const int batch = flat_head / params.shape.heads;
  const int head = flat_head % params.shape.heads;
  const int kv_head = params.shape.kv_head(head);
  const int head_dim = params.shape.head_dim;
  const int way = threadIdx.x / gpu::kWarpSize / T::kWayWarps;
  const int first_row = threadIdx.x / gpu::kWarpSize % T::kWayWarps * 16;

  if (threadIdx.x < T::kSamples)
    shared.tokens[threadIdx.x] = params.token_of(first_sample + threadIdx.x);
  __syncthreads();
  attention::load_tile<T::kThreads, 1>(shared.q, {params.q, batch, head, head_dim, params.negate_q},
                                       threadIdx.x, [&](int row) { return shared.tokens[row]; });
  int query_indices[2];
  for (int half = 0; half < 2; ++half) {
    query_indices[half] =
        params.band_index(way, shared.tokens[first_row + attention::row_of_half(half)]);
  }

  const ProfileParams::SplitKeys keys = params.keys_of(batch, split);
  const int text_tiles = ceil_div(keys.text.size(), T::kKeys);
  const int tiles = text_tiles + ceil_div(keys.video.size(), T::kKeys);
  const auto load = [&](int tile) {
    const bool is_text = tile < text_tiles;
    const Interval run = is_text ? keys.text : keys.video;
    const int begin = run.begin + (is_text ? tile : tile - text_tiles) * T::kKeys;
    const auto token_of = [&](int row) { return begin + row < run.end ? begin + row : -1; };
    attention::load_tile<T::kThreads, 4>(shared.k[tile % 2], {params.k, batch, kv_head, head_dim},
                                         threadIdx.x, token_of);
    attention::load_tile<T::kThreads, 4>(shared.v[tile % 2], {params.v, batch, kv_head, head_dim},
                                         threadIdx.x, token_of);
    if (threadIdx.x < kWays * T::kKeys) {
      const int key_way = threadIdx.x / T::kKeys;
      const int token = token_of(threadIdx.x % T::kKeys);
      shared.key_indices[tile % 2][key_way][threadIdx.x % T::kKeys] =
          token < 0                      ? kNeverSeen
          : is_text || key_way == kDense ? kAlwaysSeen
                                         : params.band_index(key_way, token);
    }
  };

  attention::WarpAttention<kType, T::kColumns, 1, T::kKeys> warp;
  if (tiles > 0) load(0);
  attention::await_tile();
  for (int tile = 0; tile < tiles; ++tile) {
    if (tile + 1 < tiles) load(tile + 1);
    const int* key_indices = shared.key_indices[tile % 2][way] + attention::first_column();
    uint32_t seen = 0;
#pragma unroll
    for (int value = 0; value < T::kKeys / 2; ++value) {
      const bool sees =
          params.mask.sees(query_indices[half_of(value)], key_indices[column_step(value)]);
      seen |= uint32_t{sees} << value;
    }
    if (__any_sync(gpu::kAllLanes, seen != 0)) {
      warp.multiply_keys(shared.q, first_row, shared.k[tile % 2]);
#pragma unroll
      for (int value = 0; value < T::kKeys / 2; ++value) {
        if ((seen >> value & 1) == 0) warp.logits[0][value] = -kInfinity;
      }
      warp.multiply_values(shared.v[tile % 2], params.log2_scale);
    }
    attention::await_tile();
  }

  attention::LogSum rows[2];
  warp.softmax[0].finish(warp.sums[0], params.log2_scale, rows);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int sample = first_sample + first_row + attention::row_of_half(half);
    if (sample >= params.size.samples) continue;
    const int64_t row = params.row_of(flat_head, way, sample, split);
    if (attention::first_column() == 0) params.log2_sums[row] = rows[half].log2();
    float* partial = params.partials + row * head_dim + attention::first_column();
#pragma unroll
    for (int value = 2 * half; value < T::kColumns / 2; value += 4) {
      if (column_step(value) >= head_dim) break;
      *reinterpret_cast<float2*>(partial + column_step(value)) = {warp.sums[0][value],
                                                                  warp.sums[0][value + 1]};
    }
  }
}

// A block for each head. The errors are summed in a fixed order.
__global__ void __launch_bounds__(kJudgeThreads, 1)
    judge_heads(const __grid_constant__ ProfileParams params) {
  __shared__ float2 totals[kJudgeThreads];
  const int flat_head = blockIdx.x;
  for (int row = threadIdx.x; row < kWays * params.size.samples; row += kJudgeThreads) {
    params.weigh_splits(flat_head, row % kWays, row / kWays);
  }
  __syncthreads();
  ProfileParams::Errors errors;
  const int head_dim = params.shape.head_dim;
  for (int element = threadIdx.x; element < params.size.samples * head_dim;
       element += kJudgeThreads) {
    params.add_errors(flat_head, element / head_dim, element % head_dim, errors);
  }
  for (int active = kJudgeThreads / 2; active > 0; active /= 2) {
    totals[threadIdx.x] = {errors.spatial, errors.temporal};
    __syncthreads();
    if (threadIdx.x < active) {
      errors.spatial += totals[threadIdx.x + active].x;
      errors.temporal += totals[threadIdx.x + active].y;
    }
    __syncthreads();
  }
  if (threadIdx.x == 0) params.judge(flat_head, errors);
}

}  // namespace

void run_cuda(const Context& context, const ProfileParams& params) {
  const int64_t heads = params.shape.all_heads();
  attention::with_tile_columns(params.shape.head_dim, [&](auto columns) {
    using T = Tiling<columns.value>;
    const int sample_tiles = ceil_div(params.size.samples, T::kSamples);
    if (sample_tiles == 0) return;
    with_half_type(params.dtype, [&](auto type) {
      gpu::launch(context, attend_samples<type.value, T>,
                  {gpu::grid_size(heads * params.size.splits * sample_tiles), T::kThreads,
                   sizeof(typename T::Storage)},
                  params, sample_tiles);
    });
  });
  gpu::launch(context, judge_heads, {gpu::grid_size(heads), kJudgeThreads}, params);
}

}  // namespace skiptile::video
