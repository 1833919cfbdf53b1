// For what neighbouring tokens cannot share in whole pieces: short blocks, masked keys, and heads
// so wide that a warp needs all its registers. A block is one warp with up to 16 heads of one
// token. It gathers that token's keys row by row, and loads v while it multiplies k, and the
// reverse.
#include "attention/forward/warp_attention.cuh"
#include "cuda/early_launch.cuh"
#include "topk/attend/block_lists.cuh"
#include "topk/attend/warp_rows.cuh"

namespace skiptile::topk {
namespace {

using engine::lane_index;

template <int kColumns>
struct Storage {
  static constexpr int kKeys = kColumns > kMaxTunedHeadDim ? 16 : 32;

  gpu::SwizzledTile<16, kColumns> q;
  gpu::SwizzledTile<kKeys, kColumns> k;
  gpu::SwizzledTile<kKeys, kColumns> v;
  // These are here to spare registers.
  QueryTile tile;
  int64_t k_offsets[kKeys];
  int64_t v_offsets[kKeys];

  __device__ uint32_t* list() { return reinterpret_cast<uint32_t*>(this + 1); }
};

// Numbers the keys of a token's blocks, or of its reach, without gaps.
class KeyWalk {
 public:
  __device__ KeyWalk(const AttendParams& params, const QueryTile& tile, const uint32_t* list,
                     int entries)
      : params_(params),
        tile_(tile),
        list_(params.follows_lists(tile) ? list : nullptr),
        reach_(params.reach(tile.first_position)) {
    if (entries == 0) return;
    const int size = params.rules.block.value();
    count_ = list_ == nullptr
                 ? reach_.size()
                 : (entries - 1) * size + lesser<int>(size, reach_.end - list[entries - 1] * size);
  }

  __device__ int count() const { return count_; }

  // -1 for a key that does not count.
  __device__ __forceinline__ int key(int index) const {
    if (index >= count_) return -1;
    int key = reach_.begin + index;
    if (list_ != nullptr) {
      const auto [entry, inside] = params_.rules.block.divide(index);
      key = list_[entry] * params_.rules.block.value() + inside;
      if (key >= reach_.end || (entry > 0 && list_[entry] == list_[entry - 1])) return -1;
    }
    return params_.is_real(tile_, key) ? key : -1;
  }

 private:
  const AttendParams& params_;
  const QueryTile& tile_;
  const uint32_t* list_;
  engine::Interval reach_;
  int count_ = 0;
};

template <class Tile>
__device__ __forceinline__ void start_rows(Tile& to, const Heads& tensor, int head_dim,
                                           const int64_t* offsets, uint32_t existing) {
  if (existing == 0) return;
  __syncwarp();
  engine::load_rows<gpu::kWarpSize, 8>(to, tensor, head_dim, false, lane_index(), [&](int row) {
    return RowPlace{offsets[row], (existing >> row & 1) != 0};
  });
}

// Waits for the older of the two tiles in flight.
__device__ __forceinline__ void await_rows() {
  ptx::commit_copies();
  ptx::wait_for_copies<1>();
  __syncwarp();
}

// The grid counts (kv head, token, stack of heads, split).
template <DType kType, int kColumns>
__global__ void __launch_bounds__(gpu::kWarpSize, 8)
    attend_alone(const __grid_constant__ AttendParams params) {
  constexpr int kKeys = Storage<kColumns>::kKeys;
  auto& shared = gpu::shared_storage<Storage<kColumns>>();
  const AttendPlan& plan = params.plan;
  const int stacks = plan.padded_group / 16;
  const int item = blockIdx.x / plan.splits / stacks;
  const int kv_head = item / plan.slots;
  if (lane_index() == 0) shared.tile = params.branch_tile(plan.slots - 1 - item % plan.slots, 1);
  __syncwarp();
  const QueryTile& tile = shared.tile;
  gpu::let_next_kernel_start();
  if (tile.rows == 0 || !params.is_sparse(tile.first_position)) return gpu::await_previous_kernel();
  gpu::await_previous_kernel();

  const auto head_in = [&](int row) {
    const int member = blockIdx.x / plan.splits % stacks * 16 + row;
    return member < params.group ? kv_head * params.group + member : -1;
  };
  const int head_dim = params.shape.head_dim;
  engine::load_rows<gpu::kWarpSize, 1>(
      shared.q, params.q, head_dim, params.negate_q, lane_index(), [&](int row) {
        return RowPlace{params.query_offset(params.q, tile, 0, head_in(row)), head_in(row) >= 0};
      });
  const int entries = read_list(params, tile, 0, kv_head, shared.list());
  const KeyWalk walk(params, tile, shared.list(), entries);
  const int tiles = ceil_div(walk.count(), kKeys);
  const int split = blockIdx.x % plan.splits;
  const int begin = tiles * split / plan.splits;
  const int end = tiles * (split + 1) / plan.splits;
  // Returns a bit for each row of the tile that exists.
  const auto look_up = [&](int index) {
    const int row = lane_index();
    const int key = index < end && row < kKeys ? walk.key(index * kKeys + row) : -1;
    const RowPlace k = key < 0 ? RowPlace{} : params.row_place(params.k, tile, key, kv_head);
    const RowPlace v = key < 0 ? RowPlace{} : params.row_place(params.v, tile, key, kv_head);
    __syncwarp();
    if (row < kKeys) {
      shared.k_offsets[row] = k.offset;
      shared.v_offsets[row] = v.offset;
    }
    return __ballot_sync(gpu::kAllLanes, k.exists);
  };

  engine::WarpAttention<kType, kColumns, 1, kKeys> warp;
  uint32_t existing = 0;
  // The first turn only loads, and waits for q.
#pragma unroll 1
  for (int index = begin - 1; index < end; ++index) {
    const uint32_t next = look_up(index + 1);
    await_rows();
    if (existing != 0) warp.multiply_keys(shared.q, 0, shared.k);
    start_rows(shared.k, params.k, head_dim, shared.k_offsets, next);
    await_rows();
    if (existing != 0) {
#pragma unroll
      for (int value = 0; value < kKeys / 2; ++value) {
        const int column = engine::first_column() + engine::column_step(value);
        if ((existing >> column & 1) == 0) warp.logits[0][value] = -kInfinity;
      }
      warp.multiply_values(shared.v, params.log2_scale);
    }
    start_rows(shared.v, params.v, head_dim, shared.v_offsets, next);
    existing = next;
  }
  write_rows(params, tile, split, warp.softmax[0], warp.sums[0], [&](int half) {
    return Pair{0, head_in(engine::row_of_half(half))};
  });
}

}  // namespace

void launch_lone_warps(const Context& context, const AttendParams& params) {
  const AttendPlan& plan = params.plan;
  const int64_t warps = int64_t{plan.slots} * params.shape.kv_heads * (plan.padded_group / 16);
  const size_t list_bytes = list_capacity(params.lists.count) * sizeof(uint32_t);
  with_half_type(params.dtype, [&](auto type) {
    const auto launch = [&]<int kColumns>(std::integral_constant<int, kColumns>) {
      gpu::launch_chained(context, params.paged, attend_alone<decltype(type)::value, kColumns>,
                          {gpu::grid_size(warps * plan.splits), gpu::kWarpSize,
                           sizeof(Storage<kColumns>) + list_bytes},
                          params);
    };
    engine::with_tile_columns(params.shape.head_dim, launch);
  });
}

}  // namespace skiptile::topk
