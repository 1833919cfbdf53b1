// A block pools one query's scores and finds the lowest that it keeps by bisection. Scores of one
// row lie close together, which would pile a radix histogram's atomics onto a few bins.
#include "cuda/block_scan.cuh"
#include "cuda/early_launch.cuh"
#include "topk/select/select.h"

namespace skiptile::topk {
namespace {

constexpr int kMaxThreads = 1024;

// Reduces over the block with one barrier. Two buffers keep a call from overtaking the last.
class BlockReducer {
 public:
  template <class WarpReduce>
  __device__ uint32_t operator()(uint32_t value, uint32_t neutral, WarpReduce reduce) {
    __shared__ uint32_t parts[2][gpu::kWarpSize];
    uint32_t* part = parts[turn_ ^= 1];
    const int lane = threadIdx.x % gpu::kWarpSize;
    value = reduce(value);
    if (lane == 0) part[threadIdx.x / gpu::kWarpSize] = value;
    __syncthreads();
    return reduce(lane < blockDim.x / gpu::kWarpSize ? part[lane] : neutral);
  }

 private:
  int turn_ = 0;
};

// The usual window of five scores, in two loads.
__device__ __forceinline__ uint32_t usual_rank(bool sum, int block, const float* scores) {
  const float before = scores[4 * block - 1];
  const float4 own = reinterpret_cast<const float4*>(scores)[block];
  const float pooled = sum ? before + 2 * own.x + 2 * own.y + 2 * own.z + own.w
                           : max_keeping_nan(max_keeping_nan(max_keeping_nan(before, own.x), own.y),
                                             max_keeping_nan(own.z, own.w));
  return __float_as_uint(pooled) & 0x7fffffffU;
}

// Calls take(candidate, rank) for this thread's share.
template <class Take>
__device__ __forceinline__ void rank_candidates(const BlockRules& rules, const Choice& choice,
                                                const float* scores, Take take) {
  constexpr int kBatch = 4;  // whose loads go out together
  const bool usual = rules.overlap == 2 && rules.step == 4;
  const int end = usual ? clamped(choice.visible / 4 - choice.first, 0, choice.candidates) : 0;
  const int begin = lesser(choice.first == 0 ? 1 : 0, end);
#pragma unroll 1
  for (int first = begin + threadIdx.x; first < end; first += kBatch * blockDim.x) {
    const auto candidate = [&](int at) { return lesser<int>(first + at * blockDim.x, end - 1); };
    uint32_t ranks[kBatch];
#pragma unroll
    for (int at = 0; at < kBatch; ++at)
      ranks[at] = usual_rank(rules.sum, choice.first + candidate(at), scores);
#pragma unroll
    for (int at = 0; at < kBatch; ++at) {
      if (first + at * blockDim.x < end) take(candidate(at), ranks[at]);
    }
  }
#pragma unroll 1
  for (int other = threadIdx.x; other < choice.candidates - (end - begin); other += blockDim.x) {
    const int candidate = other < begin ? other : other + (end - begin);
    take(candidate, choice.rank(rules, candidate, scores));
  }
}

// Lists the chosen candidates in rising order. Each thread takes a run of them.
__device__ __forceinline__ void list_chosen(const SelectParams& params, const Choice& choice,
                                            const uint32_t* ranks, uint32_t threshold, int kv_head,
                                            int row) {
  const int length = ceil_div(choice.candidates, blockDim.x) | 1;  // odd, to spread over the banks
  const int begin = threadIdx.x * length;
  const int end = lesser(begin + length, choice.candidates);
  constexpr int kTie = 1 << 10;  // fewer candidates than this exceed the threshold
  static_assert(kMaxListed < kTie, "both counts share a word");
  int counts = 0;
#pragma unroll 1
  for (int at = begin; at < end; ++at)
    counts += ranks[at] > threshold ? 1 : ranks[at] == threshold ? kTie : 0;
  const auto [through, total] = gpu::scan_block(counts);
  const int ties_wanted = choice.wanted - total % kTie;
  int ties = (through - counts) / kTie;
  int place = choice.first + (through - counts) % kTie + lesser(ties, ties_wanted);
#pragma unroll 1
  for (int at = begin; at < end && counts != 0; ++at) {
    if (ranks[at] > threshold || (ranks[at] == threshold && ties++ < ties_wanted)) {
      params.out.set(kv_head, row, place++, choice.first + at);
    }
  }
}

template <bool kSharedRanks>
__global__ void __launch_bounds__(kMaxThreads, 1)
    choose_blocks(const __grid_constant__ SelectParams params, const int first_item) {
  extern __shared__ __align__(16) uint32_t shared_ranks[];
  const SelectPlan& plan = params.plan;
  gpu::let_next_kernel_start();
  const int in_chunk = blockIdx.x / plan.tile_rows;
  const int token = blockIdx.x % plan.tile_rows;
  const int kv_head = (first_item + in_chunk) / plan.slots;
  const QueryTile tile = params.tile((first_item + in_chunk) % plan.slots, plan.tile_rows);
  const int row = tile.first_row + token;
  if (token >= tile.rows || !params.is_sparse(tile.first_position + token)) {
    return gpu::await_previous_kernel();
  }

  const bool good = params.paged ? __syncthreads_and(params.paging.pages_are_good(
                                       tile.sequence, tile.k_length, threadIdx.x, blockDim.x))
                                 : params.first_compressed(tile.sequence, tile.k_length) >= 0;
  const Choice choice(params.rules, good ? tile.first_position + token : -1);
#pragma unroll 1
  for (int at = threadIdx.x; at < params.rules.topk; at += blockDim.x) {
    if (choice.is_fixed(at)) params.out.set(kv_head, row, at, choice.fixed_block(at));
  }
  gpu::await_previous_kernel();
  if (!choice.needs_scores()) return;

  float* all_scores = params.scratch + in_chunk * plan.item_floats + plan.splits * plan.columns();
  const float* scores = all_scores + token * plan.pitch;
  uint32_t* ranks = kSharedRanks
                        ? shared_ranks
                        : reinterpret_cast<uint32_t*>(all_scores + plan.tile_rows * plan.pitch) +
                              token * plan.blocks;
  uint32_t lowest = ~0U;
  uint32_t highest = 0;
  const int padded = round_up(choice.candidates, 4);
  rank_candidates(params.rules, choice, scores, [&](int candidate, uint32_t rank) {
    ranks[candidate] = rank;
    lowest = lesser(lowest, rank);
    highest = greater(highest, rank);
  });
  if (choice.candidates + threadIdx.x < padded) ranks[choice.candidates + threadIdx.x] = 0;
  BlockReducer reduce;
  lowest = reduce(lowest, ~0U, [](uint32_t x) { return __reduce_min_sync(gpu::kAllLanes, x); });
  highest = reduce(highest, 0, [](uint32_t x) { return __reduce_max_sync(gpu::kAllLanes, x); });
  const uint32_t threshold = find_threshold(lowest, highest, choice.wanted, [&](uint32_t rank) {
    uint32_t count = 0;
#pragma unroll 1
    for (int at = threadIdx.x; at < padded / 4; at += blockDim.x) {
      const uint4 four = reinterpret_cast<const uint4*>(ranks)[at];
      count += (four.x >= rank) + (four.y >= rank) + (four.z >= rank) + (four.w >= rank);
    }
    return reduce(count, 0, [](uint32_t x) { return __reduce_add_sync(gpu::kAllLanes, x); });
  });
  list_chosen(params, choice, ranks, threshold, kv_head, row);
}

}  // namespace

void launch_choice(const Context& context, const SelectParams& params, int first_item, int items) {
  const SelectPlan& plan = params.plan;
  const int64_t rows = int64_t{items} * plan.tile_rows;
  // Many rows hide each other's latency; a few need all the threads that they can get.
  const int per_thread = rows > 512 ? 32 : 4;
  const int threads = clamped(round_up(plan.blocks / per_thread, gpu::kWarpSize), 64, kMaxThreads);
  const bool fit = plan.blocks <= SelectPlan::kSharedCandidates;
  const size_t bytes = fit ? plan.blocks * sizeof(uint32_t) : 0;
  gpu::launch_chained(
      context, plan.kept_pairs > 0, fit ? choose_blocks<true> : choose_blocks<false>,
      {gpu::grid_size(rows), static_cast<unsigned>(threads), bytes}, params, first_item);
}

}  // namespace skiptile::topk
