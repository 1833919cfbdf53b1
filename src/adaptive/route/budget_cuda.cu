// Finds the rank at which a budget of pairs is spent, digit by digit, and lists the blocks above
// it.
#include "adaptive/steps.cuh"
#include "cuda/block_scan.cuh"

namespace skiptile::adaptive {
namespace {

constexpr int kThreads = 1024;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kLowDigitBits = 9;
constexpr double kGreatestDensity = 0.7;  // exact attention has the faster tiles

__device__ int shift_of(int digit) { return (kDigits - 1 - digit) * kLowDigitBits; }
__device__ int bins_of(int digit) { return digit == 0 ? kMostBins : 1 << kLowDigitBits; }
static_assert(kAlwaysTaken >> (kDigits - 1) * kLowDigitBits == kMostBins - 1, "the top bin");

// Calls body(list, first block, ranks) for four ranks of each thread. Warps stay whole.
template <class Body>
__device__ __forceinline__ void for_ranks(const GpuEntry& entry, Body body) {
  const int blocks = entry.padded_blocks();
  for (int64_t list = blockIdx.x * kWarps + threadIdx.x / kWarpSize; list < entry.list_count();
       list += gridDim.x * kWarps) {
    const Rank* ranks = entry.ranks + list * blocks;
#pragma unroll 2
    for (int first = 0; first < blocks; first += 4 * kWarpSize) {
      const int block = first + 4 * lane_index();
      body(list, block, block < blocks ? *reinterpret_cast<const uint4*>(ranks + block) : uint4{});
    }
  }
}

// Counts (query, key) pairs by a digit, among the ranks that begin with the digits so far. Only a
// block that is always taken can have keys later than a query.
__global__ void __launch_bounds__(kThreads)
    count_pairs(const __grid_constant__ GpuEntry entry, int digit) {
  __shared__ uint32_t whole_tiles[kMostBins];
  if (entry.key_count() == 0) return;
  const int bins = bins_of(digit);
  for (int bin = threadIdx.x; bin < bins; bin += kThreads) whole_tiles[bin] = 0;
  __syncthreads();
  auto* histogram = reinterpret_cast<unsigned long long*>(entry.decisions->histograms[digit]);
  const Rank digits = entry.decisions->digits;
  const Pieces tiles = entry.tiles();
  const Sight sight = entry.decisions->sight;
  const Divisor tile_count(tiles.count());
  for_ranks(entry, [&](int64_t list, int block, uint4 ranks) {
    const int rows = tiles[tile_count.divide(static_cast<int>(list)).remainder].size();
#pragma unroll
    for (const Rank rank : {ranks.x, ranks.y, ranks.z, ranks.w}) {
      const int own_block = block++;
      const Rank bin = (rank ^ digits) >> shift_of(digit);
      if (rank == 0 || rank == kAlwaysTaken || bin >= bins) continue;
      const int keys = sight.shown == nullptr ? kBlockKeys : __popcll(sight.shown[own_block]);
      if (rows == tiles.size) {
        atomicAdd(whole_tiles + bin, keys);
      } else {
        atomicAdd(histogram + bin, 1ULL * rows * keys);
      }
    }
  });
  __syncthreads();
  for (int bin = threadIdx.x; bin < bins; bin += kThreads) {
    if (whole_tiles[bin] != 0) atomicAdd(histogram + bin, 1ULL * whole_tiles[bin] * tiles.size);
  }
}

// The whole block turns each bin into its sum with those above it.
__device__ void accumulate(int64_t* histogram) {
  constexpr int kOwn = kMostBins / kThreads;
  int64_t* own = histogram + kMostBins - (threadIdx.x + 1) * kOwn;
  int64_t sums[kOwn];
  int64_t sum = 0;
#pragma unroll
  for (int at = kOwn - 1; at >= 0; --at) sums[at] = sum += own[at];
  const int64_t above = gpu::scan_block(sum).through - sum;
#pragma unroll
  for (int at = 0; at < kOwn; ++at) own[at] = above + sums[at];
  __syncthreads();
}

// Takes the bins of an accumulated histogram from the top down.
class Spending {
 public:
  __device__ Spending(const GpuEntry& entry, int digit)
      : sums_(entry.decisions->histograms[digit]),
        spent_(entry.decisions->spent),
        visible_(entry.decisions->visible),
        // The highest bin has only what is always taken, and has been spent on.
        top_(digit == 0 ? kMostBins - 1 : bins_of(digit)) {}

  __device__ int64_t spent_from(int bin) const { return spent_ + sums_[bin]; }
  __device__ double density_from(int bin) const { return spent_from(bin) / visible_; }
  // At least 1. A whole warp searches.
  __device__ int lowest_bin_for(double density) const {
    int lowest = top_;
    for (int step = kMostBins / kWarpSize; step > 0;
         step = step == 1 ? 0 : ceil_div(step, kWarpSize)) {
      const int bin = lowest - step * (lane_index() + 1);
      lowest -=
          step * __popc(__ballot_sync(kAllLanes, bin > 0 && spent_from(bin) <= density * visible_));
    }
    return lowest;
  }

 private:
  const int64_t* sums_;
  int64_t spent_;
  double visible_;
  int top_;
};

__global__ void __launch_bounds__(kThreads) set_levels(const __grid_constant__ GpuEntry entry) {
  if (entry.key_count() == 0) return;
  accumulate(entry.decisions->histograms[0]);
  const int level = threadIdx.x / kWarpSize;
  if (level >= kLevels) return;
  const Spending spending(entry, 0);
  const int bin = spending.lowest_bin_for(level_density(level, kGreatestDensity));
  if (lane_index() != 0) return;
  entry.decisions->levels[level] = {static_cast<Rank>(bin) << shift_of(0),
                                    spending.density_from(bin)};
}

__global__ void __launch_bounds__(kThreads)
    choose_digit(const __grid_constant__ GpuEntry entry, int digit) {
  if (entry.key_count() == 0) return;
  Decisions& decisions = *entry.decisions;
  if (digit > 0 || entry.tolerance == 0) accumulate(decisions.histograms[digit]);
  if (threadIdx.x >= kWarpSize) return;
  const Spending spending(entry, digit);
  const int bin = spending.lowest_bin_for(decisions.density);
  __syncwarp();
  if (threadIdx.x != 0) return;
  decisions.digits += (bin - 1) << shift_of(digit);
  decisions.spent = spending.spent_from(bin);
  if (digit + 1 == kDigits) decisions.settled = decisions.threshold = decisions.digits + 1;
}

__global__ void __launch_bounds__(kThreads) write_lists(const __grid_constant__ GpuEntry entry) {
  const Rank threshold = entry.decisions->threshold;
  if (threshold == 0) return;
  for_ranks(entry, [&](int64_t list, int block, uint4 ranks) {
    const uint32_t own = (ranks.x >= threshold) | (ranks.y >= threshold) << 1 |
                         (ranks.z >= threshold) << 2 | (ranks.w >= threshold) << 3;
    uint32_t word = sum_lanes<1, 8>(own << block % attention::kWordBlocks);
    static_assert(attention::kLeadKeys == kBlockKeys);
    if (block == 0 && entry.takes_near_keys_apart()) word &= ~1U;
    if (block % attention::kWordBlocks != 0 || block >= entry.padded_blocks()) return;
    entry.lists[list * entry.list_words() + block / attention::kWordBlocks] = word;
  });
}

gpu::LaunchShape over_ranks(const Context& context, const GpuEntry& entry) {
  const int resident = 2 * gpu::device_info(context.device).multiprocessors;
  return {gpu::grid_size(lesser<int64_t>(ceil_div(entry.list_count(), kWarps), resident)),
          kThreads};
}

}  // namespace

void find_levels(const Context& context, const GpuEntry& entry) {
  gpu::launch(context, count_pairs, over_ranks(context, entry), entry, 0);
  if (entry.tolerance > 0) gpu::launch(context, set_levels, {1, kThreads}, entry);
}

void list_blocks(const Context& context, const GpuEntry& entry) {
  for (int digit = 0; digit < kDigits; ++digit) {
    if (digit > 0) gpu::launch(context, count_pairs, over_ranks(context, entry), entry, digit);
    gpu::launch(context, choose_digit, {1, kThreads}, entry, digit);
  }
  gpu::launch(context, write_lists, over_ranks(context, entry), entry);
}

}  // namespace skiptile::adaptive
