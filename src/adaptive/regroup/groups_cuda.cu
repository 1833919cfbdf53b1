// Halves each side's tokens again and again, so that alike ones end up side by side. A large group
// is cut along the axis of a sample, into whole pieces of kSlots tokens. One block then finishes
// each piece.
#include "adaptive/regroup/team.cuh"
#include "cuda/block_scan.cuh"

namespace skiptile::adaptive {
namespace {

constexpr int kSampleOwn = 4;
constexpr int kCutThreads = kSlots / kSampleOwn;
constexpr int kPieceOwn = 8;
constexpr int kPieceThreads = kSlots / kPieceOwn;
constexpr int kBins = 4096;
constexpr int kBatch = 8;  // loads in flight

// Some tokens of a side, in the order so far. Null is the original one.
struct Rows {
  const int* order;
  int begin;

  __device__ int operator[](int at) const {
    return order == nullptr ? begin + at : order[begin + at];
  }
};

__device__ int cut_of(int tokens) { return tokens > kSlots ? first_half(tokens, kSlots) : tokens; }

__device__ Interval group_at(int tokens, int level, int index) {
  Interval group{0, tokens};
  for (int bit = level - 1; bit >= 0; --bit) {
    const int middle = group.begin + cut_of(group.size());
    group = (index >> bit & 1) == 0 ? Interval{group.begin, middle} : Interval{middle, group.end};
  }
  return group;
}

// Turns a token into a bin. The cut lies within two mean distances of the mean, well inside.
struct Ruler {
  Point mean;
  Point axis;
  float bins_per_unit;

  __device__ __forceinline__ int bin_of(Point token) const {
    token.add(-1, mean);
    return clamped(__float2int_rd(fmaf(axis.dot(token), bins_per_unit, kBins / 2)), 0, kBins - 1);
  }
};

__device__ __forceinline__ Ruler ruler_for(const HalfFeatures* features, Rows rows, int count) {
  __shared__ TeamStorage<kSampleOwn> storage;
  Team<kSampleOwn> team(storage);
  team.regroup(kSlots, kSlots);
#pragma unroll
  for (int own = 0; own < kSampleOwn; ++own) {
    team.keys[own] = threadIdx.x * kSampleOwn + own;
    const int member = member_of(stratum_of(count, kSlots, team.keys[own]), 0);
    team.tokens[own] = Point::read(features[rows[member]]);
  }
  Ruler ruler{team.centre()};
  ruler.axis = team.find_axis(static_cast<int>(int64_t{cut_of(count)} * kSlots / count));
  float distance = 0;
#pragma unroll
  for (const Point& token : team.tokens) distance += fabsf(ruler.axis.dot(token));
  ruler.bins_per_unit = kBins / 8 * kSlots / fmaxf(gpu::scan_block(distance).total, 1e-9F);
  return ruler;
}

struct Cut {
  int bin;
  int ties;  // tokens of that bin that go to the first half
};

__device__ __forceinline__ Cut find_cut(const int (&histogram)[kBins], int first) {
  __shared__ Cut cut;
  constexpr int kOwnBins = kBins / kCutThreads;
  const int* own = histogram + threadIdx.x * kOwnBins;
  int sum = 0;
  for (int at = 0; at < kOwnBins; ++at) sum += own[at];
  int below = gpu::scan_block(sum).through - sum;
  for (int at = 0; at < kOwnBins; below += own[at++]) {
    if (below <= first && first < below + own[at]) {
      cut = {static_cast<int>(threadIdx.x) * kOwnBins + at, first - below};
    }
  }
  __syncthreads();
  return cut;
}

// Keeps the order within each half. Each warp moves a stretch of the tokens.
__device__ __forceinline__ void part(Rows rows, const uint16_t* bins, int count, Cut cut, int* to) {
  constexpr int kStep = kBatch * kWarpSize;
  const Pieces stretches{count, round_up(ceil_div(count, kCutThreads / kWarpSize), kWarpSize)};
  const Interval own = stretches[threadIdx.x / kWarpSize];
  int64_t counts = 0;  // of the lower tokens, and above bit 32 of the tied ones
#pragma unroll 8
  for (int at = own.begin + lane_index(); at < own.end; at += kWarpSize) {
    const int bin = bins[at];
    counts += bin < cut.bin ? 1 : bin == cut.bin ? int64_t{1} << 32 : 0;
  }
  counts = __shfl_sync(kAllLanes, gpu::scan_block(counts).through - counts, 0);
  auto lower = static_cast<int>(counts);
  auto tied = static_cast<int>(counts >> 32);
  const int first_half = cut_of(count);
  const uint32_t earlier_lanes = (1U << lane_index()) - 1;
  for (int first = own.begin; first < own.end; first += kStep) {
    int own_bins[kBatch];
    int tokens[kBatch];
#pragma unroll
    for (int step = 0; step < kBatch; ++step) {
      const int at = first + step * kWarpSize + lane_index();
      own_bins[step] = at < own.end ? bins[at] : kBins;
      tokens[step] = at < own.end ? rows[at] : 0;
    }
#pragma unroll
    for (int step = 0; step < kBatch; ++step) {
      const int at = first + step * kWarpSize + lane_index();
      const int bin = own_bins[step];
      const uint32_t lower_lanes = __ballot_sync(kAllLanes, bin < cut.bin);
      const uint32_t tied_lanes = __ballot_sync(kAllLanes, bin == cut.bin);
      const int tied_before = tied + __popc(tied_lanes & earlier_lanes);
      const int before =
          lower + __popc(lower_lanes & earlier_lanes) + lesser(tied_before, cut.ties);
      const bool goes_first = bin < cut.bin || (bin == cut.bin && tied_before < cut.ties);
      if (at < own.end) to[goes_first ? before : first_half + at - before] = tokens[step];
      lower += __popc(lower_lanes);
      tied += __popc(tied_lanes);
    }
  }
}

// A block for each group of a level.
__global__ void __launch_bounds__(kCutThreads, 1)
    cut_groups(const __grid_constant__ GpuEntry entry, int level, const int* from, int* to) {
  __shared__ int histogram[kBins];
  const int side = blockIdx.x >> level;
  const Interval group = group_at(Side(entry, side).count(), level, blockIdx.x);
  const int count = group.size();
  const int64_t first_token = entry.first_token(side);
  const Rows rows{from == nullptr ? nullptr : from + first_token, group.begin};
  to += first_token + group.begin;
  if (count <= kSlots) {
    for (int at = threadIdx.x; at < count; at += kCutThreads) to[at] = rows[at];
    return;
  }
  for (int bin = threadIdx.x; bin < kBins; bin += kCutThreads) histogram[bin] = 0;
  const HalfFeatures* features = entry.features + first_token;
  const Ruler ruler = ruler_for(features, rows, count);
  uint16_t* bins = entry.bins + first_token + group.begin;
  for (int first = threadIdx.x; first < count; first += kBatch * kCutThreads) {
    Point tokens[kBatch];
#pragma unroll
    for (int step = 0; step < kBatch; ++step) {
      tokens[step] = Point::read(features[rows[lesser(first + step * kCutThreads, count - 1)]]);
    }
#pragma unroll
    for (int step = 0; step < kBatch; ++step) {
      const int bin = ruler.bin_of(tokens[step]);
      if (first + step * kCutThreads >= count) continue;
      bins[first + step * kCutThreads] = bin;
      atomicAdd(histogram + bin, 1);
    }
  }
  __syncthreads();
  part(rows, bins, count, find_cut(histogram, cut_of(count)), to);
}

struct PieceStorage {
  uint4 features[2][kSlots];
  int rows[kSlots];
  TeamStorage<kPieceOwn> team;
};

// Leaves the tokens' places in q and k in `order`.
__global__ void __launch_bounds__(kPieceThreads, 2)
    sort_pieces(const __grid_constant__ GpuEntry entry, int pieces, const int* from) {
  auto& shared = gpu::shared_storage<PieceStorage>();
  const int index = blockIdx.x / pieces;
  const Side side(entry, index);
  const Interval piece = Pieces{side.count(), kSlots}[blockIdx.x % pieces];
  const int count = piece.size();
  if (count <= 0) return;
  const int64_t first_token = entry.first_token(index);
  const Rows rows{from == nullptr ? nullptr : from + first_token, piece.begin};
  Team<kPieceOwn> team(shared.team);
#pragma unroll
  for (int own = 0; own < kPieceOwn; ++own) {
    const int slot = own * kPieceThreads + threadIdx.x;
    const int row = shared.rows[slot] = rows[lesser(slot, count - 1)];
    const auto* words = reinterpret_cast<const uint4*>(entry.features + first_token + row);
    shared.features[0][slot] = __ldg(words);
    shared.features[1][slot] = __ldg(words + 1);
    team.keys[own] = threadIdx.x * kPieceOwn + own;
  }
  __syncthreads();

  const int leaf = side.is_queries() ? entry.tiles().size / kTileSamples : kRunKeys;
  static_assert(kPieceOwn <= 2 * kTileQueries / kTileSamples, "a team is at least a thread");
#pragma unroll 1
  for (int slots = kSlots; slots > leaf; slots /= 2) {
    if (count <= slots / 2) continue;
    const int first_slot = threadIdx.x * kPieceOwn & -slots;
    team.regroup(slots, clamped(count - first_slot, 0, slots));
#pragma unroll
    for (int own = 0; own < kPieceOwn; ++own) {
      const int slot = team.keys[own] % kSlots;
      team.tokens[own] = Point::of_words(shared.features[0][slot], shared.features[1][slot]);
    }
    team.centre();
    team.sort_along(team.find_axis(slots / 2));
  }
#pragma unroll
  for (int own = 0; own < kPieceOwn; ++own) {
    const int slot = threadIdx.x * kPieceOwn + own;
    if (slot >= count) break;
    entry.order[first_token + piece.begin + slot] =
        side.token(shared.rows[team.keys[own] % kSlots]);
  }
}

}  // namespace

void sort_into_groups(const Context& context, const GpuEntry& entry) {
  const int64_t sides = entry.sorted_sides();
  const int pieces = ceil_div(greater(entry.shape.queries, entry.shape.keys), kSlots);
  const int* from = nullptr;
  for (int level = 0; 1 << level < pieces; ++level) {
    int* to = level % 2 == 0 ? entry.spare_order : entry.order;
    gpu::launch(context, cut_groups, {gpu::grid_size(sides << level), kCutThreads}, entry, level,
                from, to);
    from = to;
  }
  gpu::launch(context, sort_pieces,
              {gpu::grid_size(sides * pieces), kPieceThreads, sizeof(PieceStorage)}, entry, pieces,
              from);
}

}  // namespace skiptile::adaptive
