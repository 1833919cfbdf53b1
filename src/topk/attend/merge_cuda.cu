// Merges the partial outputs of split lists, in a fixed order. It ends a decode step, so all of its
// loads go out at once.
#include "cuda/early_launch.cuh"
#include "topk/attend/merge.cuh"

namespace skiptile::topk {
namespace {

constexpr int kMaxChannels = 128;
constexpr int kThreadSplits = 16;
constexpr int kMaxParts = AttendPlan::kMaxSplits / kThreadSplits;

using Partial = engine::Partial<1>;

// The grid's x counts (slot, token, head), and its y divides the channels. A block's x is the
// channel, and its y a part of the splits.
__global__ void __launch_bounds__(kMaxChannels* kMaxParts, 1)
    merge_splits(const __grid_constant__ AttendParams params) {
  __shared__ float3 parts[kMaxParts][kMaxChannels];
  const AttendPlan& plan = params.plan;
  const int rows = lesser(plan.tile_rows, params.longest_q);
  const int head = blockIdx.x % params.shape.heads;
  const int token = blockIdx.x / params.shape.heads % rows;
  const QueryTile tile = params.tile(blockIdx.x / params.shape.heads / rows, plan.tile_rows);
  gpu::follow_previous_kernel();
  if (token >= tile.rows || !params.is_sparse(tile.first_position + token)) return;

  const int head_dim = params.shape.head_dim;
  const int channel = blockIdx.y * blockDim.x + threadIdx.x;
  const int64_t first = (int64_t{tile.first_row + token} * params.shape.heads + head) * plan.splits;
  const engine::LogSum* sums = partial_sums(params) + first;
  const float* outputs = params.partials + first * head_dim + channel;
  Partial splits[kThreadSplits];
#pragma unroll
  for (int at = 0; at < kThreadSplits; ++at) {
    const int split = threadIdx.y * kThreadSplits + at;
    if (split >= plan.splits) continue;
    const engine::LogSum sum = sums[split];
    splits[at] = {sum, {outputs[split * head_dim]}};
  }
  Partial merged;
#pragma unroll
  for (const Partial& split : splits) {
    merged.add({split.weights, {split.sums[0] * split.weights.total}});  // it was normalised
  }
  parts[threadIdx.y][threadIdx.x] = {merged.weights.origin, merged.weights.total, merged.sums[0]};
  __syncthreads();
  if (threadIdx.y != 0) return;
  for (int part = 1; part < blockDim.y; ++part) {
    const float3 other = parts[part][threadIdx.x];
    merged.add({{other.x, other.y}, {other.z}});
  }
  const Heads& out = params.out;
  const int64_t at = params.query_offset(out, tile, token, head) + channel * out.channel_stride;
  float result = merged.sums[0] * merged.weights.normaliser();
  if (params.blends()) {
    const AttendParams::Blend blend = params.blend(tile, token, head);
    result = blend.held * load_float(out.data, params.dtype, at) + blend.own * result;
  }
  store_float(out.data, params.dtype, at, result);
  if (channel != 0) return;
  params.store_lse(params.query_offset(params.lse, tile, token, head), merged.weights.log2());
}

}  // namespace

void launch_merge(const Context& context, const AttendParams& params) {
  const AttendPlan& plan = params.plan;
  const int64_t rows =
      int64_t{plan.slots} * lesser(plan.tile_rows, params.longest_q) * params.shape.heads;
  if (rows == 0) return;
  const int halves = params.shape.head_dim > kMaxChannels ? 2 : 1;
  const dim3 block(params.shape.head_dim / halves, ceil_div(plan.splits, kThreadSplits));
  gpu::launch_chained(context, true, merge_splits, {dim3(gpu::grid_size(rows), halves), block},
                      params);
}

}  // namespace skiptile::topk
