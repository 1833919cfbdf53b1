// A block finds the lowest rank that it keeps by bisection. Scores of one row lie close together,
// which would pile a radix histogram's atomics onto a few bins.
#pragma once

#include "cuda/block_scan.cuh"
#include "topk/select/score_passes.cuh"

namespace skiptile::topk {

inline constexpr int kMaxRankingThreads = 1024;

// One list of one token. The grid counts (item of the chunk, token, list).
struct RankedRow {
  Place place;
  int token;
  int list;

  __device__ RankedRow(const SelectParams& params, int first_item)
      : place(
            Place::of(params, first_item, blockIdx.x / params.plan.lists / params.plan.tile_rows)),
        token(blockIdx.x / params.plan.lists % params.plan.tile_rows),
        list(blockIdx.x % params.plan.lists) {}

  __device__ const float* scores(const SelectPlan& plan) const {
    return place.scores + (token * plan.lists + list) * plan.row_floats();
  }

  // False, after reporting it, if the sequence lacks keys or pages. The whole block calls this.
  __device__ bool is_good(const SelectParams& params) const {
    const QueryTile& tile = place.tile;
    if (!params.paged) return params.first_compressed(tile) >= 0;
    return __syncthreads_and(
        params.paging.pages_are_good(tile.sequence, tile.k_length, threadIdx.x, blockDim.x));
  }
};

struct RankingStorage {
  uint32_t parts[2][gpu::kWarpSize];  // two, to keep a reduction from overtaking the last
  int warp_sums[gpu::kWarpSize];
};

// The whole block calls each method.
template <bool kSharedRanks>
class Ranking {
 public:
  __device__ Ranking(const SelectPlan& plan, const RankedRow& row, int candidates)
      : shared_(gpu::shared_storage<RankingStorage>()), candidates_(candidates) {
    const int rows = plan.tile_rows * plan.lists;
    ranks_ = kSharedRanks ? reinterpret_cast<uint32_t*>(&shared_ + 1)
                          : reinterpret_cast<uint32_t*>(row.place.scores) +
                                round_up(rows * plan.row_floats(), 4) +
                                (row.token * plan.lists + row.list) * plan.blocks;
    if (candidates + threadIdx.x < round_up(candidates, 4)) ranks_[candidates + threadIdx.x] = 0;
  }

  // The ends of the range stay out of the search's, which they would only widen.
  __device__ __forceinline__ void set(int candidate, uint32_t rank) {
    ranks_[candidate] = rank;
    below_lowest_ = lesser(below_lowest_, rank - 1);
    highest_ = greater(highest_, rank == kHighestRank ? 0 : rank);
  }

  __device__ __forceinline__ int sum(int value) {
    return reduce(value, 0, [](uint32_t x) { return __reduce_add_sync(gpu::kAllLanes, x); });
  }

  // Calls take(place, candidate) for the `wanted` best, with places in the candidates' order.
  template <class Take>
  __device__ __forceinline__ void take_best(int wanted, Take take) {
    const uint32_t lowest =
        reduce(below_lowest_, ~0U, [](uint32_t x) { return __reduce_min_sync(gpu::kAllLanes, x); });
    const uint32_t highest =
        reduce(highest_, 0, [](uint32_t x) { return __reduce_max_sync(gpu::kAllLanes, x); });
    const auto count_reaching = [&](uint32_t rank) {
      int count = 0;
#pragma unroll 1
      for (int at = threadIdx.x; at < ceil_div(candidates_, 4); at += blockDim.x) {
        const uint4 four = reinterpret_cast<const uint4*>(ranks_)[at];
        count += (four.x >= rank) + (four.y >= rank) + (four.z >= rank) + (four.w >= rank);
      }
      return sum(count);
    };
    // The search ends where it began only if fewer than `wanted` rank above zero.
    const uint32_t begin = lesser(lowest, highest);
    const uint32_t found = find_threshold(begin, highest + 1, wanted, count_reaching);
    list(found == begin ? 0 : found, wanted, take);
  }

 private:
  // With one barrier.
  template <class WarpReduce>
  __device__ __forceinline__ uint32_t reduce(uint32_t value, uint32_t neutral, WarpReduce by_warp) {
    uint32_t* part = shared_.parts[turn_ ^= 1];
    value = by_warp(value);
    if (lane_index() == 0) part[threadIdx.x / gpu::kWarpSize] = value;
    __syncthreads();
    return by_warp(lane_index() < blockDim.x / gpu::kWarpSize ? part[lane_index()] : neutral);
  }

  // Each thread takes a run of candidates.
  template <class Take>
  __device__ __forceinline__ void list(uint32_t threshold, int wanted, Take take) {
    const int length = ceil_div(candidates_, blockDim.x) | 1;  // odd, to spread over the banks
    const int begin = threadIdx.x * length;
    const int end = lesser(begin + length, candidates_);
    constexpr int kTie = 1 << 10;  // fewer candidates than this exceed the threshold
    static_assert(kMaxListed < kTie, "both counts share a word");
    int counts = 0;
#pragma unroll 1
    for (int at = begin; at < end; ++at)
      counts += ranks_[at] > threshold ? 1 : ranks_[at] == threshold ? kTie : 0;
    const auto [through, total] = gpu::scan_block(counts, shared_.warp_sums);
    const int ties_wanted = wanted - total % kTie;
    int ties = (through - counts) / kTie;
    int place = (through - counts) % kTie + lesser(ties, ties_wanted);
#pragma unroll 1
    for (int at = begin; at < end && counts != 0; ++at) {
      if (ranks_[at] > threshold || (ranks_[at] == threshold && ties++ < ties_wanted)) {
        take(place++, at);
      }
    }
  }

  RankingStorage& shared_;
  uint32_t* ranks_;
  int candidates_;
  int turn_ = 0;
  uint32_t below_lowest_ = ~0U;
  uint32_t highest_ = 0;
};

struct RankingLaunch {
  gpu::LaunchShape shape;
  bool has_shared_ranks;

  RankingLaunch(const Context& context, const SelectPlan& plan) {
    const int64_t rows = int64_t{plan.chunk_items} * plan.tile_rows * plan.lists;
    // Many rows hide each other's latency; a few need all the threads that they can get.
    const int per_thread = rows > 512 ? 32 : 4;
    const int threads =
        clamped(round_up(plan.blocks / per_thread, gpu::kWarpSize), 64, kMaxRankingThreads);
    const size_t bytes = sizeof(RankingStorage) + plan.blocks * sizeof(uint32_t);
    has_shared_ranks =
        bytes <= static_cast<size_t>(gpu::device_info(context.device).max_shared_bytes);
    shape = {gpu::grid_size(rows), static_cast<unsigned>(threads),
             has_shared_ranks ? bytes : sizeof(RankingStorage)};
  }
};

}  // namespace skiptile::topk
