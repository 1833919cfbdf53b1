// A team of threads finds the lowest rank that it keeps by bisection. Scores of one row lie close
// together, which would pile a radix histogram's atomics onto a few bins.
#pragma once

#include "cuda/block_scan.cuh"
#include "topk/select/score_passes.cuh"

namespace skiptile::topk {

inline constexpr int kMaxRankingThreads = 1024;

struct RankingStorage {
  uint32_t parts[2][gpu::kWarpSize];  // two, to keep a reduction from overtaking the last
  int warp_sums[gpu::kWarpSize];
};

class BlockTeam {
 public:
  static constexpr int kBatch = 4;  // of a thread's candidates, whose loads go out together
  static constexpr int kUnroll = 1;

  __device__ static int thread() { return threadIdx.x; }
  __device__ static int size() { return blockDim.x; }

  // With one barrier.
  template <class WarpReduce>
  __device__ __forceinline__ uint32_t reduce(uint32_t value, uint32_t neutral, WarpReduce by_warp) {
    uint32_t* part = gpu::shared_storage<RankingStorage>().parts[turn_ ^= 1];
    value = by_warp(value);
    if (lane_index() == 0) part[threadIdx.x / gpu::kWarpSize] = value;
    __syncthreads();
    return by_warp(lane_index() < blockDim.x / gpu::kWarpSize ? part[lane_index()] : neutral);
  }

  __device__ __forceinline__ static gpu::Scanned<int> scan(int value) {
    return gpu::scan_block(value, gpu::shared_storage<RankingStorage>().warp_sums);
  }

 private:
  int turn_ = 0;
};

struct WarpTeam {
  static constexpr int kBatch = 8;
  static constexpr int kUnroll = 2;

  __device__ static int thread() { return lane_index(); }
  __device__ static int size() { return gpu::kWarpSize; }

  template <class WarpReduce>
  __device__ __forceinline__ static uint32_t reduce(uint32_t value, uint32_t, WarpReduce by_warp) {
    __syncwarp();
    return by_warp(value);
  }

  __device__ __forceinline__ static gpu::Scanned<int> scan(int value) {
    const int through = gpu::scan_warp(value);
    return {through, __shfl_sync(gpu::kAllLanes, through, gpu::kWarpSize - 1)};
  }
};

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

  // Where no shared memory holds them, they follow the item's scores.
  template <bool kShared>
  __device__ uint32_t* ranks(const SelectPlan& plan) const {
    if (kShared) return reinterpret_cast<uint32_t*>(&gpu::shared_storage<RankingStorage>() + 1);
    return reinterpret_cast<uint32_t*>(place.scores) +
           round_up(plan.tile_rows * plan.lists * plan.row_floats(), 4) +
           (token * plan.lists + list) * plan.blocks;
  }

  // False, after reporting it, if the sequence lacks keys or pages. The whole block calls this.
  __device__ bool is_good(const SelectParams& params) const {
    const QueryTile& tile = place.tile;
    if (!params.paged) return params.first_compressed(tile) >= 0;
    return __syncthreads_and(
        params.paging.pages_are_good(tile.sequence, tile.k_length, threadIdx.x, blockDim.x));
  }
};

// The whole team calls each method.
template <class Team>
class Ranking {
 public:
  __device__ Ranking(uint32_t* ranks, int candidates) : ranks_(ranks), candidates_(candidates) {
    const int past = candidates + Team::thread();
    if (past < round_up(candidates, 4)) ranks_[past] = 0;
  }

  // The ends of the range stay out of the search's, which they would only widen.
  __device__ __forceinline__ void set(int candidate, uint32_t rank) {
    ranks_[candidate] = rank;
    below_lowest_ = lesser(below_lowest_, rank - 1);
    highest_ = greater(highest_, rank == kHighestRank ? 0 : rank);
  }

  __device__ __forceinline__ int sum(int value) {
    return team_.reduce(value, 0, [](uint32_t x) { return __reduce_add_sync(gpu::kAllLanes, x); });
  }

  // Calls take(place, candidate) for the `wanted` best, with places in the candidates' order.
  template <class Take>
  __device__ __forceinline__ void take_best(int wanted, Take take) {
    const uint32_t lowest = team_.reduce(
        below_lowest_, ~0U, [](uint32_t x) { return __reduce_min_sync(gpu::kAllLanes, x); });
    const uint32_t highest =
        team_.reduce(highest_, 0, [](uint32_t x) { return __reduce_max_sync(gpu::kAllLanes, x); });
    const auto count_reaching = [&](uint32_t rank) {
      int count = 0;
#pragma unroll Team::kUnroll
      for (int at = Team::thread(); at < ceil_div(candidates_, 4); at += Team::size()) {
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
  // Each thread takes a run of candidates.
  template <class Take>
  __device__ __forceinline__ void list(uint32_t threshold, int wanted, Take take) {
    const int length = ceil_div(candidates_, Team::size()) | 1;  // odd, to spread over the banks
    const int begin = Team::thread() * length;
    const int end = lesser(begin + length, candidates_);
    constexpr int kTie = 1 << 10;  // fewer candidates than this exceed the threshold
    static_assert(kMaxListed < kTie, "both counts share a word");
    int counts = 0;
#pragma unroll Team::kUnroll
    for (int at = begin; at < end; ++at)
      counts += ranks_[at] > threshold ? 1 : ranks_[at] == threshold ? kTie : 0;
    const auto [through, total] = Team::scan(counts);
    const int ties_wanted = wanted - total % kTie;
    int ties = (through - counts) / kTie;
    int place = (through - counts) % kTie + lesser(ties, ties_wanted);
#pragma unroll Team::kUnroll
    for (int at = counts != 0 ? begin : end; at < end; ++at) {
      const uint32_t rank = ranks_[at];
      const bool is_best = rank > threshold || (rank == threshold && ties < ties_wanted);
      if (is_best) take(place, at);
      place += is_best;
      ties += rank == threshold;
    }
  }

  Team team_;
  uint32_t* ranks_;
  int candidates_;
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
