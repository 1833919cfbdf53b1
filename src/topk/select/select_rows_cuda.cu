// Any pass, for indexers and wide heads, with mma.sync. Pairs take the rows of the product. A block
// keeps 64 of them in shared memory, and each warp loads its own keys.
#include "attention/forward/warp_attention.cuh"
#include "cuda/warp.cuh"
#include "topk/select/score_passes.cuh"

namespace skiptile::topk {
namespace {

constexpr int kWarps = SelectPlan::kWarps;
constexpr int kThreads = kWarps * gpu::kWarpSize;
constexpr int kPairs = 64;
constexpr int kKeys = gpu::kWarpSize;

using StackLogits = float[kKeys / 2];

template <int kColumns>
struct Storage {
  gpu::SwizzledTile<kPairs, kColumns> queries;
  gpu::SwizzledTile<kKeys, kColumns> keys[kWarps];
  LogSum carried[kWarps][kPairs];  // or, in `origin`, the highest logit of a pooled run so far
  float log2_sums[kPairs];
};

// Takes the logits of one warp, 16 pairs and 32 keys at a time.
class Sink {
 public:
  __device__ Sink(const SelectParams& params, const Place& place, Pass pass, LogSum* carried,
                  const float* log2_sums)
      : params_(params), place_(place), pass_(pass), carried_(carried), log2_sums_(log2_sums) {}

  // `shown` has a bit for each key that is no padding.
  __device__ __forceinline__ void take(int stack, int key, uint32_t shown, StackLogits& logits) {
    if (pass_ == Pass::kShares && params_.indexer != Indexer::kLogit) {
      return sum_heads(stack, key, logits);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = 16 * stack + engine::row_of_half(half);
      const int visible =
          params_.coarse_rules.windows_in(place_.tile.first_position + token_of(row) + 1) - key;
      const uint32_t seen = shown & (visible >= kKeys ? ~0U : (1U << greater(visible, 0)) - 1);
      float own[kKeys / 4];
#pragma unroll
      for (int at = 0; at < kKeys / 4; ++at) {
        const int value = value_of(at, half);
        const bool is_seen =
            (seen >> (engine::first_column() + engine::column_step(value)) & 1) != 0;
        own[at] = is_seen ? logits[value] : -kInfinity;
      }
      pass_ == Pass::kSums ? add_exponentials(row, own) : keep_highest(row, key, own);
    }
  }

 private:
  __device__ __forceinline__ int token_of(int row) const {
    return (blockIdx.y * kPairs + row) >> params_.plan.group_shift;
  }
  __device__ __forceinline__ int member_of(int row) const {
    return row & ((1 << params_.plan.group_shift) - 1);
  }
  // Null for a row that only pads.
  __device__ __forceinline__ float* scores_of(int row, int list) const {
    const SelectPlan& plan = params_.plan;
    if (token_of(row) >= place_.tile.rows || list >= plan.lists) return nullptr;
    return place_.scores + (token_of(row) * plan.lists + list) * plan.row_floats();
  }
  __device__ __forceinline__ static void store_row(float* scores, const float (&own)[kKeys / 4]) {
#pragma unroll
    for (int at = 0; at < kKeys / 4; at += 2) {
      *reinterpret_cast<float2*>(scores + engine::first_column() + 4 * at) = {own[at], own[at + 1]};
    }
  }

  __device__ __forceinline__ void add_exponentials(int row, const float (&own)[kKeys / 4]) {
    LogSum sum = LogSum::empty();
    sum.add_all<kKeys / 4>([&](int at) { return exponent_of(own[at], params_.log2_scale); });
    sum.add_lanes<1, 4>();
    if (engine::first_column() == 0) carried_[row].add(sum);
  }

  __device__ __forceinline__ void keep_highest(int row, int key, const float (&own)[kKeys / 4]) {
    const int shift = params_.plan.pooled_shift;
    float* scores = scores_of(row, member_of(row));
    if (shift == 0) {
      if (scores != nullptr) store_row(scores + key, own);
      return;
    }
    float highest = own[0];
#pragma unroll
    for (const float logit : own) highest = max_keeping_nan(highest, logit);
    highest = gpu::max_lanes<1, 4>(highest);
    if (engine::first_column() != 0 || scores == nullptr) return;
    float& carried = carried_[row].origin;
    carried = key >> shift << shift == key ? highest : max_keeping_nan(carried, highest);
    scores[key >> shift] = carried;
  }

  // A group's heads lie in the lanes, then in the halves, and then in the stacks.
  __device__ __forceinline__ void sum_heads(int stack, int key, const StackLogits& logits) {
    const int shift = params_.plan.group_shift;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = 16 * stack + engine::row_of_half(half);
      const bool starts = member_of(row) < 8;
      const bool is_head = member_of(row) < params_.group;
#pragma unroll
      for (int at = 0; at < kKeys / 4; ++at) {
        const float logit = logits[value_of(at, half)];
        const float share = params_.indexer == Indexer::kRelu
                                ? max_keeping_nan(logit, 0)
                                : share_in(exponent_of(logit, params_.log2_scale), log2_sums_[row]);
        sums_[at] = (starts ? 0.0F : sums_[at]) + (is_head ? share : 0.0F);
      }
      if (member_of(16 * stack + 8 * half + 8) != 0) continue;
#pragma unroll 1
      for (int level = 0; level < lesser(shift, 3); ++level) {
#pragma unroll
        for (float& sum : sums_) sum += __shfl_xor_sync(gpu::kAllLanes, sum, 4 << level);
      }
      float* scores = scores_of(row, 0);
      if (scores != nullptr && member_of(row) % 8 == 0) store_row(scores + key, sums_);
    }
  }

  const SelectParams& params_;
  const Place& place_;
  const Pass pass_;
  LogSum* carried_;
  const float* log2_sums_;
  float sums_[kKeys / 4] = {};
};

// The grid's x counts (item of the chunk, split of the keys), and its y divides the item's pairs.
template <DType kType, int kColumns>
__global__ void __launch_bounds__(kThreads, 2)
    score_rows(const __grid_constant__ SelectParams params, const Pass pass, const int first_item) {
  auto& shared = gpu::shared_storage<Storage<kColumns>>();
  const Place place = Place::of(params, first_item, pass, blockIdx.x);
  const engine::Interval keys = place.keys(params, pass);
  const int first_pair = blockIdx.y * kPairs;
  const int pairs = lesser((place.tile.rows << params.plan.group_shift) - first_pair, int{kPairs});
  if (keys.size() <= 0 || pairs <= 0) return;
  const PassKeys source(params, place.tile, pass);
  if (source.first < 0) return;

  const int head_dim = params.shape.head_dim;
  const int warp = threadIdx.x / gpu::kWarpSize;
  engine::load_rows<kThreads, 1>(
      shared.queries, params.q, head_dim, params.negate_q, threadIdx.x,
      [&](int row) { return place.query_row(params, first_pair + row); });
  for (int row = lane_index(); row < kPairs; row += gpu::kWarpSize) {
    shared.carried[warp][row] = LogSum::empty();
  }
  if (pass == Pass::kShares && params.indexer == Indexer::kNone && threadIdx.x < kPairs) {
    shared.log2_sums[threadIdx.x] = log2_sum_of(params, place, first_pair + threadIdx.x);
  }
  engine::await_tile();

  Sink sink(params, place, pass, shared.carried[warp], shared.log2_sums);
  engine::WarpAttention<kType, kColumns, 1, kKeys> product;
  const int run = greater(1 << params.plan.pooled_shift, int{kKeys});  // stays with one warp
#pragma unroll 1
  for (int key = keys.begin + warp * run; key < keys.end;) {
    const int own_key = key + lane_index();
    const RowPlace own = own_key < keys.end ? source.row(params, place, own_key) : RowPlace{};
    const uint32_t existing = __ballot_sync(gpu::kAllLanes, own.exists);
    engine::load_rows<gpu::kWarpSize, 8>(
        shared.keys[warp], source.tensor(params), head_dim, false, lane_index(), [&](int row) {
          return RowPlace{__shfl_sync(gpu::kAllLanes, own.offset, row), (existing >> row & 1) != 0};
        });
    ptx::commit_copies();
    const uint32_t shown =
        __ballot_sync(gpu::kAllLanes, own.exists && params.is_real(place.tile, own_key));
    ptx::wait_for_copies<0>();
    __syncwarp();
#pragma unroll 1
    for (int stack = 0; 16 * stack < pairs; ++stack) {
      product.multiply_keys(shared.queries, 16 * stack, shared.keys[warp]);
      sink.take(stack, key, shown, product.logits[0]);
    }
    __syncwarp();
    key += kKeys;
    if (key % run == 0) key += (kWarps - 1) * run;
  }
  if (pass != Pass::kSums) return;
  __syncthreads();
  if (threadIdx.x >= kPairs) return;
  LogSum sum = LogSum::empty();
  for (const auto& part : shared.carried) sum.add(part[threadIdx.x]);
  place.partial_sums[place.split * SelectPlan::kColumns + first_pair + threadIdx.x] = sum.log2();
}

}  // namespace

void launch_row_pass(const Context& context, const SelectParams& params, Pass pass,
                     int first_item) {
  const SelectPlan& plan = params.plan;
  const int splits = plan.splits(pass).count;
  const dim3 grid(gpu::grid_size(int64_t{plan.chunk_items} * splits),
                  ceil_div(plan.tile_rows << plan.group_shift, kPairs));
  const bool wide = params.shape.head_dim > 128;
  with_half_type(params.dtype, [&](auto type) {
    gpu::launch(context, wide ? score_rows<type.value, 256> : score_rows<type.value, 128>,
                {grid, kThreads, wide ? sizeof(Storage<256>) : sizeof(Storage<128>)}, params, pass,
                first_item);
  });
}

}  // namespace skiptile::topk
