// A block for each unit sums its rows' shares, and keeps the best candidates in their order.
#include "adaptive/sketch/picks.h"
#include "cuda/block_scan.cuh"
#include "cuda/early_launch.cuh"

namespace skiptile::adaptive {
namespace {

using attention::LogSum;
using attention::share_of;
using gpu::kAllLanes;
using gpu::kWarpSize;

constexpr int kThreads = 1024;
constexpr int kDigitBits = 11;
constexpr int kBins = 1 << kDigitBits;
constexpr int kIgnoredBits = 31 - 2 * kDigitBits;
constexpr int kSharedScores = 9 * kThreads;  // more go to the workspace
constexpr int kRowsAtOnce = kThreads / kWarpSize;

// Leaves each candidate's score as bits, and returns the first that the thread found real.
__device__ __forceinline__ int sum_shares(const PickParams& params, int unit, int count,
                                          uint32_t* scores) {
  __shared__ alignas(16) float totals[kRowsAtOnce];
  int first_real = count;
  for (int first_row = 0; first_row < params.rows(); first_row += kRowsAtOnce) {
    const int row = first_row + threadIdx.x / kWarpSize;
    LogSum sum = LogSum::empty();
    if (row < params.rows()) {
#pragma unroll 8
      for (int at = threadIdx.x % kWarpSize; at < params.parts * kScoreWarps; at += kWarpSize) {
        sum.add(params.sums_of(unit, row)[at]);
      }
      sum.add_lanes<1, kWarpSize>();
    }
    if (first_row > 0) __syncthreads();
    if (threadIdx.x % kWarpSize == 0) {
      totals[threadIdx.x / kWarpSize] = row < params.rows() ? sum.log2() : kInfinity;
    }
    __syncthreads();
    for (int four = 0; four < lesser(params.rows() - first_row, kRowsAtOnce); four += 4) {
      const float4 total = *reinterpret_cast<const float4*>(totals + four);
      constexpr int kBatch = 8;
      for (int first = threadIdx.x; first < count; first += kBatch * kThreads) {
        float4 logs[kBatch];
#pragma unroll
        for (int step = 0; step < kBatch; ++step) {
          const int at = lesser(first + step * kThreads, count - 1);
          logs[step] =
              __ldcg(reinterpret_cast<const float4*>(params.logs_of(unit, at) + first_row + four));
        }
#pragma unroll
        for (int step = 0; step < kBatch; ++step) {
          const int at = first + step * kThreads;
          if (at >= count) continue;
          const float before = first_row + four == 0 ? 0 : __uint_as_float(scores[at]);
          scores[at] = __float_as_uint(
              before + share_of(logs[step].x, total.x) + share_of(logs[step].y, total.y) +
              share_of(logs[step].z, total.z) + share_of(logs[step].w, total.w));
          if (logs[step].x != -kInfinity) first_real = lesser(first_real, at);
        }
      }
    }
  }
  return first_real;
}

struct Cut {
  uint32_t score;  // without the ignored bits
  int ties;        // how many candidates with that score are picked
};

// Fixes one more digit of the cut.
__device__ __forceinline__ Cut refine(const uint32_t* scores, int count, Cut cut, int shift) {
  __shared__ int histogram[kBins];
  __shared__ Cut refined;
  const int upper = kBins - 1 - 2 * threadIdx.x;
  histogram[upper] = histogram[upper - 1] = 0;
  __syncthreads();
  for (int at = threadIdx.x; at < count; at += kThreads) {
    const uint32_t bin = (scores[at] >> kIgnoredBits ^ cut.score) >> shift;
    if (bin < kBins) atomicAdd(histogram + bin, 1);
  }
  __syncthreads();
  const int own = histogram[upper] + histogram[upper - 1];
  int above = gpu::scan_block(own).through - own;
  for (int bin = upper; bin >= upper - 1; above += histogram[bin--]) {
    if (above < cut.ties && cut.ties <= above + histogram[bin]) {
      refined = {cut.score | bin << shift, cut.ties - above};
    }
  }
  __syncthreads();
  return refined;
}

// Leaves the picked candidates in the tokens of `picks`.
__device__ __forceinline__ void keep_best(const uint32_t* scores, int count, Cut cut,
                                          Paging::Slot* picks) {
  const int share = ceil_div(count, kThreads) | 1;  // odd, for the banks
  const int begin = threadIdx.x * share;
  const int end = lesser(begin + share, count);
  int64_t counts = 0;  // of the better candidates, and above bit 32 of the tied ones
  for (int at = begin; at < end; ++at) {
    const uint32_t score = scores[at] >> kIgnoredBits;
    counts += score > cut.score ? 1 : score == cut.score ? int64_t{1} << 32 : 0;
  }
  counts = gpu::scan_block(counts).through - counts;
  auto tied = static_cast<int>(counts >> 32);
  int index = static_cast<int>(counts) + lesser(tied, cut.ties);
  for (int at = begin; at < end; ++at) {
    const uint32_t score = scores[at] >> kIgnoredBits;
    if (score > cut.score || (score == cut.score && tied++ < cut.ties)) picks[index++].token = at;
  }
  __syncthreads();
}

__global__ void __launch_bounds__(kThreads) pick_runs(const __grid_constant__ PickParams params) {
  __shared__ uint32_t shared_scores[kSharedScores];
  __shared__ int first_real;
  gpu::let_next_kernel_start();
  const int unit = blockIdx.x;
  const int sequence = unit / params.shape.kv_heads;
  int length = params.paging.length(sequence);
  if (threadIdx.x == 0) first_real = kMaxInt32;
  if (!__syncthreads_and(params.paging.pages_are_good(sequence, length, threadIdx.x, kThreads)))
    length = 0;
  gpu::await_previous_kernel();
  if (threadIdx.x == 0 && unit % params.shape.kv_heads == 0) {
    params.picked_lengths[sequence] = params.picked_length(length);
  }
  const int count = ceil_div(length, kPickKeys);
  const bool picks_all = params.picks_all(length);
  if (!picks_all) {
    uint32_t* scores = count <= kSharedScores ? shared_scores
                                              : params.scores + int64_t{unit} * params.candidates();
    const int own_first = __reduce_min_sync(kAllLanes, sum_shares(params, unit, count, scores));
    if (threadIdx.x % kWarpSize == 0) atomicMin(&first_real, own_first);
    __syncthreads();
    if (threadIdx.x == 0 && first_real < count) scores[first_real] = kAlwaysPicked;
    const int recent = count - kThreads + threadIdx.x;
    if (PickParams::is_recent(recent, length)) scores[recent] = kAlwaysPicked;
    const Cut coarse = refine(scores, count, {0, params.pick_count}, kDigitBits);
    keep_best(scores, count, refine(scores, count, coarse, 0), params.picks_of(unit));
  }
  for (int index = threadIdx.x; index < lesser(count, params.pick_count); index += kThreads) {
    params.store_pick(unit, index, picks_all ? index : params.picks_of(unit)[index].token);
  }
}

}  // namespace

void run_cuda(const Context& context, const PickParams& params) {
  const bool scores = !params.picks_all(params.paging.capacity);
  if (scores) launch_scores(context, params);
  gpu::launch_chained(context, scores, pick_runs, {gpu::grid_size(params.units()), kThreads},
                      params);
}

}  // namespace skiptile::adaptive
