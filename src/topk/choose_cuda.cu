// A block pools one query's scores and finds the lowest that it keeps by bisection. Scores of one
// row lie close together, which would pile a radix histogram's atomics onto a few bins.
#include "cuda/block_scan.cuh"
#include "cuda/early_launch.cuh"
#include "topk/select.h"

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

__device__ uint32_t rank_of(const BlockRules& rules, const Choice& choice, int candidate,
                            const float* scores) {
  const int block = choice.first + candidate;
  if (rules.overlap != 2 || rules.step != 4 || block == 0 || 4 * block + 4 > choice.visible) {
    return choice.rank(rules, candidate, scores);
  }
  // The usual window, in two loads.
  const float before = scores[4 * block - 1];
  const float4 own = reinterpret_cast<const float4*>(scores)[block];
  const float pooled = rules.sum
                           ? before + 2 * own.x + 2 * own.y + 2 * own.z + own.w
                           : max_keeping_nan(max_keeping_nan(max_keeping_nan(before, own.x), own.y),
                                             max_keeping_nan(own.z, own.w));
  return __float_as_uint(pooled) & 0x7fffffffU;
}

// Lists the chosen candidates in rising order. Each thread takes a run of them.
__device__ void list_chosen(const SelectParams& params, const Choice& choice, const uint32_t* ranks,
                            uint32_t threshold, int kv_head, int row) {
  const int length = ceil_div(choice.candidates, blockDim.x) | 1;  // odd, to spread over the banks
  const int begin = threadIdx.x * length;
  const int end = lesser(begin + length, choice.candidates);
  constexpr int kTie = 1 << 10;  // fewer candidates than this exceed the threshold
  static_assert(kMaxListed < kTie, "both counts share a word");
  int counts = 0;
  for (int at = begin; at < end; ++at)
    counts += ranks[at] > threshold ? 1 : ranks[at] == threshold ? kTie : 0;
  const auto [through, total] = gpu::scan_block(counts);
  const int ties_wanted = choice.wanted - total % kTie;
  int ties = (through - counts) / kTie;
  int place = choice.first + (through - counts) % kTie + lesser(ties, ties_wanted);
  for (int at = begin; at < end && counts != 0; ++at) {
    if (ranks[at] > threshold || (ranks[at] == threshold && ties++ < ties_wanted)) {
      params.out.set(kv_head, row, place++, choice.first + at);
    }
  }
}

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
  gpu::await_previous_kernel();
  for (int at = threadIdx.x; at < params.rules.topk; at += blockDim.x) {
    if (choice.is_fixed(at)) params.out.set(kv_head, row, at, choice.fixed_block(at));
  }
  if (!choice.needs_scores()) return;

  float* all_scores = params.scratch + in_chunk * plan.item_floats + plan.splits * plan.columns();
  const float* scores = all_scores + token * plan.pitch;
  uint32_t* ranks = plan.blocks <= SelectPlan::kSharedCandidates
                        ? shared_ranks
                        : reinterpret_cast<uint32_t*>(all_scores + plan.tile_rows * plan.pitch) +
                              token * plan.blocks;
  uint32_t lowest = ~0U;
  uint32_t highest = 0;
  const int padded = round_up(choice.candidates, 4);
#pragma unroll 4
  for (int candidate = threadIdx.x; candidate < padded; candidate += blockDim.x) {
    const bool real = candidate < choice.candidates;
    const uint32_t rank = real ? rank_of(params.rules, choice, candidate, scores) : 0;
    ranks[candidate] = rank;
    if (real) lowest = lesser(lowest, rank);
    highest = greater(highest, rank);
  }
  BlockReducer reduce;
  lowest = reduce(lowest, ~0U, [](uint32_t x) { return __reduce_min_sync(gpu::kAllLanes, x); });
  highest = reduce(highest, 0, [](uint32_t x) { return __reduce_max_sync(gpu::kAllLanes, x); });
  const uint32_t threshold = find_threshold(lowest, highest, choice.wanted, [&](uint32_t rank) {
    uint32_t count = 0;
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
  const size_t bytes =
      plan.blocks <= SelectPlan::kSharedCandidates ? plan.blocks * sizeof(uint32_t) : 0;
  gpu::launch_chained(context, plan.kept_pairs > 0, choose_blocks,
                      {gpu::grid_size(rows), static_cast<unsigned>(threads), bytes}, params,
                      first_item);
}

}  // namespace skiptile::topk
