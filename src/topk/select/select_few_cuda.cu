// Scores compressed keys for a few queries, as in a decode step. The keys' bytes are the cost, so
// the first pass takes them straight into registers and keeps its logits, and the second reads
// those.
#include "cuda/early_launch.cuh"
#include "cuda/ptx/mma.cuh"
#include "topk/select/score_passes.cuh"

namespace skiptile::topk {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * gpu::kWarpSize;
constexpr int kMaxStacks = SelectPlan::kMaxKeptPairs / 16;
constexpr int kLaneChunks = kMaxTunedHeadDim / 32;  // four lanes share a row, 8 channels at a time
constexpr int kWarpKeys = gpu::kWarpSize;
constexpr int kThreadKeys = 4;  // in the second pass

// They end the item's part of the workspace, as [kept_pairs, pitch].
__device__ __forceinline__ float* kept_logits(const SelectPlan& plan, const Place& place,
                                              int pair) {
  return place.partial_sums + plan.item_floats + (pair - plan.kept_pairs) * plan.pitch;
}

// Zeros where the row or the chunk does not exist.
template <bool kVectors>
__device__ __forceinline__ uint4 read_chunk(const Heads& tensor, RowPlace row, int lane_chunk,
                                            int head_dim) {
  const int channel = 32 * lane_chunk + lane_index() % 4 * 8;
  const uint16_t* from = static_cast<const uint16_t*>(tensor.data) + row.offset;
  if (!row.exists || channel >= head_dim) return {};
  if constexpr (kVectors) return ptx::stream_vector(from + channel);
  const auto pair = [&](int at) {
    return from[(channel + at) * tensor.channel_stride] |
           uint32_t{from[(channel + at + 1) * tensor.channel_stride]} << 16;
  };
  return {pair(0), pair(2), pair(4), pair(6)};
}

// A dot product may take its channels in any order, so a lane's chunk serves as its operand for two
// steps of the product, in queries and keys alike.
struct QueryOperands {
  uint4 steps[kMaxStacks][kLaneChunks][2][gpu::kWarpSize];

  __device__ __forceinline__ void read(const SelectParams& params, const Place& place) {
    static_assert(kWarps == kLaneChunks);
    const int chunk = threadIdx.x / gpu::kWarpSize;
    const uint32_t signs = params.q_pair_signs();
#pragma unroll 1
    for (int stack = 0; stack < params.plan.kept_pairs / 16; ++stack) {
      uint4 rows[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const RowPlace row = place.query_row(params, 16 * stack + engine::row_of_half(half));
        rows[half] = read_chunk<false>(params.q, row, chunk, params.shape.head_dim);
      }
      const auto& [upper, lower] = rows;
      steps[stack][chunk][0][lane_index()] = {upper.x ^ signs, lower.x ^ signs, upper.y ^ signs,
                                              lower.y ^ signs};
      steps[stack][chunk][1][lane_index()] = {upper.z ^ signs, lower.z ^ signs, upper.w ^ signs,
                                              lower.w ^ signs};
    }
  }
};

struct KeyOperands {
  uint4 chunks[kWarpKeys / 8][kLaneChunks];

  // Each lane has looked up one key.
  template <bool kVectors>
  __device__ __forceinline__ void read(const SelectParams& params, RowPlace own) {
    const uint32_t existing = __ballot_sync(gpu::kAllLanes, own.exists);
#pragma unroll
    for (int group = 0; group < kWarpKeys / 8; ++group) {
      const int key = 8 * group + lane_index() / 4;
      const RowPlace row{__shfl_sync(gpu::kAllLanes, own.offset, key), (existing >> key & 1) != 0};
#pragma unroll
      for (int chunk = 0; chunk < kLaneChunks; ++chunk) {
        chunks[group][chunk] =
            read_chunk<kVectors>(params.compressed, row, chunk, params.shape.head_dim);
      }
    }
  }

  template <DType kType>
  __device__ __forceinline__ void multiply(const QueryOperands& queries, int stack,
                                           float (&logits)[kWarpKeys / 2]) const {
#pragma unroll
    for (int step = 0; step < 2 * kLaneChunks; ++step) {
      const uint4 query = queries.steps[stack][step / 2][step % 2][lane_index()];
      const uint32_t a[] = {query.x, query.y, query.z, query.w};
#pragma unroll
      for (int group = 0; group < kWarpKeys / 8; ++group) {
        const uint4& key = chunks[group][step / 2];
        const uint32_t b[] = {key.x, key.y, key.z, key.w};
        ptx::mma<kType>(logits + 4 * group, a, b + step % 2 * 2);
      }
    }
  }
};

// Stores the logits of a stack of 16 pairs, and hides those of keys that a pair cannot see.
__device__ __forceinline__ void keep_and_hide(const SelectParams& params, const Place& place,
                                              int stack, int first_key,
                                              float (&logits)[kWarpKeys / 2]) {
  const int own_key = first_key + engine::first_column();
  int ends[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int pair = 16 * stack + engine::row_of_half(half);
    float* kept = kept_logits(params.plan, place, pair) + own_key;
#pragma unroll
    for (int value = 2 * half; value < kWarpKeys / 2; value += 4) {
      *reinterpret_cast<float2*>(kept + engine::column_step(value)) = {logits[value],
                                                                       logits[value + 1]};
    }
    const int position = place.tile.first_position + (pair >> params.plan.group_shift);
    ends[half] = params.rules.windows_in(position + 1) - own_key;
  }
  engine::hide_from(logits, ends);
}

// The first pass. The grid counts (item of the chunk, split of the keys).
template <DType kType, bool kVectors>
__global__ void __launch_bounds__(kThreads, kVectors ? 4 : 2)
    keep_logits(const __grid_constant__ SelectParams params, const int first_item) {
  __shared__ QueryOperands queries;
  __shared__ LogSum sums[kMaxStacks][2][kThreads];  // here to leave the registers to the keys
  const int pairs = params.plan.kept_pairs;
  gpu::let_next_kernel_start();
  // It takes every key, even where the sums are over coarse ones.
  const Place place = Place::of(params, first_item, Pass::kShares, blockIdx.x);
  if (place.all_keys(params, Pass::kSums) == 0) return;
  const int size = params.plan.shares.keys;
  const int visible = params.rules.windows_in(place.tile.last_position() + 1);
  const engine::Interval split{place.split * size, lesser((place.split + 1) * size, visible)};
  if (split.begin >= split.end) return;
  const int64_t first_compressed = params.first_compressed(place.tile);
  if (first_compressed < 0) return;

  const auto look_up = [&](int first_key) {
    return params.compressed_place(place.tile.sequence, first_compressed,
                                   lesser(first_key + lane_index(), split.end - 1), place.kv_head);
  };
  int first_key = split.begin + threadIdx.x / gpu::kWarpSize * kWarpKeys;
  RowPlace own = look_up(first_key);
  queries.read(params, place);
  for (auto& halves : sums) halves[0][threadIdx.x] = halves[1][threadIdx.x] = LogSum::empty();
  __syncthreads();

#pragma unroll 1
  for (; first_key < split.end; first_key += kWarps * kWarpKeys) {
    KeyOperands keys;
    keys.read<kVectors>(params, own);
    own = look_up(first_key + kWarps * kWarpKeys);
#pragma unroll 1
    for (int stack = 0; stack < pairs / 16; ++stack) {
      float logits[kWarpKeys / 2] = {};
      keys.multiply<kType>(queries, stack, logits);
      keep_and_hide(params, place, stack, first_key, logits);
      if (params.coarse > 1) continue;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        sums[stack][half][threadIdx.x].add_all<kWarpKeys / 4>(
            [&](int at) { return exponent_of(logits[value_of(at, half)], params.log2_scale); });
      }
    }
  }
  __syncthreads();
  const int pair = threadIdx.x;
  if (pair >= pairs || params.coarse > 1) return;
  const LogSum* parts = sums[pair / 16][pair / 8 % 2] + pair % 8 * 4;
  LogSum sum = LogSum::empty();
  sum.add_all<4 * kWarps>([&](int at) { return parts[at / 4 * gpu::kWarpSize + at % 4].log2(); });
  place.partial_sums[place.split * pairs + pair] = sum.log2();
}

// The first pass's sums, where they are over coarse keys: the logit of a mean is the mean of the
// logits. The grid's x counts (item of the chunk, split of those keys), and its y the pairs.
__global__ void __launch_bounds__(kThreads, 8)
    sum_coarse_logits(const __grid_constant__ SelectParams params, const int first_item) {
  constexpr int kBatch = SelectPlan::kCoarseSplitKeys / kThreads;  // whose loads go out together
  __shared__ LogSum parts[kWarps];
  const SelectPlan& plan = params.plan;
  gpu::let_next_kernel_start();
  const Place place = Place::of(params, first_item, Pass::kSums, blockIdx.x);
  const int pair = blockIdx.y;
  const int token = pair >> plan.group_shift;
  const engine::Interval split = place.keys(params, Pass::kSums);
  const int end = lesser(split.end, params.summed_keys(place.tile, token));
  gpu::await_previous_kernel();
  if (split.size() <= 0 || token >= place.tile.rows) return;

  const float* logits = kept_logits(plan, place, pair);
  const float scale = params.log2_scale / params.coarse;
  LogSum sum = LogSum::empty();
  for (int first = split.begin + threadIdx.x; first < end; first += kBatch * kThreads) {
    float totals[kBatch] = {};
#pragma unroll 4
    for (int part = 0; part < params.coarse; ++part) {
#pragma unroll
      for (int at = 0; at < kBatch; ++at) {
        const int key = lesser(first + at * kThreads, end - 1);
        totals[at] += logits[key * params.coarse + part * params.rules.overlap];
      }
    }
    sum.add_all<kBatch>([&](int at) {
      return first + at * kThreads < end ? exponent_of(totals[at], scale) : -kInfinity;
    });
  }
  sum.add_lanes<1, gpu::kWarpSize>();
  if (lane_index() == 0) parts[threadIdx.x / gpu::kWarpSize] = sum;
  __syncthreads();
  if (threadIdx.x != 0) return;
  for (int warp = 1; warp < kWarps; ++warp) sum.add(parts[warp]);
  place.partial_sums[place.split * plan.kept_pairs + pair] = sum.log2();
}

// Eight lanes merge one pair's splits.
__device__ __forceinline__ float merged_sum(const SelectParams& params, const Place& place,
                                            int pair) {
  const float own = log2_of_splits(params, place, pair, threadIdx.x % 8, 8);
  LogSum sum = LogSum::empty();
  sum.add_all<8>([&](int lane) { return __shfl_sync(gpu::kAllLanes, own, lane, 8); });
  return sum.log2();
}

// The second pass. The grid's x counts (item of the chunk, token), and its y divides the keys.
__global__ void __launch_bounds__(kThreads, 4)
    sum_shares(const __grid_constant__ SelectParams params, const int first_item) {
  using Run = gpu::Packet<float, kThreadKeys>;
  constexpr int kHeads = kThreads / 8;  // at once
  __shared__ float log2_sums[kMaxGroup];
  const SelectPlan& plan = params.plan;
  gpu::let_next_kernel_start();
  const Place place = Place::of(params, first_item, blockIdx.x / plan.tile_rows);
  const int token = blockIdx.x % plan.tile_rows;
  const int end = token < place.tile.rows ? params.scored_keys(place.tile, token) : 0;
  const int first_key = blockIdx.y * kThreads * kThreadKeys;
  const int key = first_key + threadIdx.x * kThreadKeys;
  gpu::await_previous_kernel();
  if (first_key >= end) return;

  Run scores = {};
  for (int first = 0; first < params.group; first += kHeads) {
    const int first_pair = (token << plan.group_shift) + first;
    const int heads = lesser(kHeads, params.group - first);
    Run logits[kHeads] = {};
#pragma unroll
    for (int head = 0; head < kHeads; ++head) {
      if (head < heads && key < end) {
        logits[head] =
            *reinterpret_cast<const Run*>(kept_logits(plan, place, first_pair + head) + key);
      }
    }
    const int own = threadIdx.x / 8;
    const float sum = merged_sum(params, place, first_pair + lesser(own, heads - 1));
    if (threadIdx.x % 8 == 0) log2_sums[first + own] = own < heads ? sum : kInfinity;
    __syncthreads();
#pragma unroll
    for (int head = 0; head < kHeads; ++head) {
#pragma unroll
      for (int at = 0; at < kThreadKeys; ++at) {
        scores[at] +=
            share_in(exponent_of(logits[head][at], params.log2_scale), log2_sums[first + head]);
      }
    }
  }
  if (key < end) *reinterpret_cast<Run*>(place.scores + token * plan.pitch + key) = scores;
}

}  // namespace

void launch_few_query_passes(const Context& context, const SelectParams& params, int first_item) {
  const SelectPlan& plan = params.plan;
  const int items = plan.chunk_items;
  with_half_type(params.dtype, [&](auto type) {
    gpu::launch(context,
                params.compressed.vector_rows ? keep_logits<type.value, true>
                                              : keep_logits<type.value, false>,
                {gpu::grid_size(int64_t{items} * plan.shares.count), kThreads}, params, first_item);
  });
  if (params.coarse > 1) {
    const dim3 grid(gpu::grid_size(int64_t{items} * plan.sums.count),
                    plan.tile_rows << plan.group_shift);
    gpu::launch_chained(context, true, sum_coarse_logits, {grid, kThreads}, params, first_item);
  }
  const dim3 grid(items * plan.tile_rows, ceil_div(plan.pitch, kThreads * kThreadKeys));
  gpu::launch_chained(context, true, sum_shares, {grid, kThreads}, params, first_item);
}

}  // namespace skiptile::topk
