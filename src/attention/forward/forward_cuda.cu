// The engine on mma.sync, for any sm_80+ GPU, head size and strides. A block of four warps takes
// one tile of queries. V loads during the product with K, and the next K during the product with V.
#include "attention/forward/warp_attention.cuh"

namespace skiptile::attention {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * gpu::kWarpSize;

template <int kColumns_, int kStacks_>
struct Tiling {
  static constexpr int kColumns = kColumns_;
  static constexpr int kStacks = kStacks_;
  static constexpr int kQueries = kWarps * kStacks * 16;
  static constexpr int kKeys = kColumns > 128 ? 32 : 64;

  struct Storage {
    gpu::SwizzledTile<kQueries, kColumns> q;
    gpu::SwizzledTile<kKeys, kColumns> k;
    gpu::SwizzledTile<kKeys, kColumns> v;
    Work work;
  };
};

// Cuts a plan's tiles, which a block mask may fix at a larger size, into the kernel's.
template <int kKeys>
class Steps {
 public:
  __device__ Steps(const Work& work, int plan_keys) : tiles_(work, plan_keys) {}

  // Moves `tile` on to the next kKeys keys.
  __device__ bool next(KeyTile& tile) {
    auto& [keys, offsets] = tile.window;
    if (keys.end <= kKeys) return tiles_.next(tile);
    tile.begin += kKeys;
    keys = {keys.begin - kKeys, keys.end - kKeys};
    offsets = {offsets.begin - kKeys, offsets.end - kKeys};
    return true;
  }

 private:
  KeyTiles tiles_;
};

// `parts` blocks share a planned tile of queries that is larger than the kernel's.
template <DType kType, class T>
__global__ void __launch_bounds__(kThreads, 2)
    attend(const __grid_constant__ EngineParams params, const TileSize plan_size, const int parts) {
  auto& shared = gpu::shared_storage<typename T::Storage>();
  Work& work = shared.work;
  if (threadIdx.x == 0) {
    params.mask.plan(params.shape, plan_size, blockIdx.x / parts, work);
    work.queries.begin += blockIdx.x % parts * T::kQueries;
    work.queries.end = lesser(work.queries.end, work.queries.begin + T::kQueries);
  }
  __syncthreads();
  if (work.queries.size() <= 0) return;

  const int head_dim = params.shape.head_dim;
  const int first_row = threadIdx.x / gpu::kWarpSize * T::kStacks * 16;
  load_tile<kThreads, 1>(shared.q, {params.q, work.batch, work.head, head_dim, params.negate_q},
                         threadIdx.x, [&](int row) { return params.token_of(work, row); });
  KeyTile tile{};
  const auto load = [&](auto& buffer, const Heads& tensor) {
    load_tile<kThreads, 8>(
        buffer, {tensor, work.batch, work.kv_head, head_dim}, threadIdx.x,
        [&](int row) { return tile.window.keys.holds(row) ? tile.begin + row : -1; });
  };

  WarpAttention<kType, T::kColumns, T::kStacks, T::kKeys> warp;
  Steps<T::kKeys> steps(work, plan_size.keys);
  bool more = steps.next(tile);
  if (more) load(shared.k, params.keys(work));
  await_tile();
  while (more) {
    load(shared.v, params.values(work));
    warp.multiply_keys(shared.q, first_row, shared.k);
    if (!tile.window.covers({T::kQueries, T::kKeys})) {
#pragma unroll
      for (int stack = 0; stack < T::kStacks; ++stack) {
        hide_outside(warp.logits[stack], tile.window, first_row + 16 * stack);
      }
    }
    await_tile();
    more = steps.next(tile);
    if (more) load(shared.k, params.keys(work));
    warp.multiply_values(shared.v, params.log2_scale);
    await_tile();
  }
#pragma unroll
  for (int stack = 0; stack < T::kStacks; ++stack) {
    store_rows<kType>(params, work, warp.softmax[stack], warp.sums[stack], shared.q,
                      first_row + 16 * stack);
  }
}

template <class T>
void launch_tiling(const Context& context, const EngineParams& params) {
  const int fixed = params.mask.fixed_tile();
  const TileSize plan_size = fixed != 0 ? TileSize{fixed, fixed} : TileSize{T::kQueries, T::kKeys};
  const int parts = plan_size.queries / T::kQueries;
  const int64_t blocks = int64_t{params.mask.work_count(params.shape, plan_size)} * parts;
  with_half_type(params.dtype, [&](auto type) {
    gpu::launch(context, attend<type.value, T>,
                {gpu::grid_size(blocks), kThreads, sizeof(typename T::Storage)}, params, plan_size,
                parts);
  });
}

}  // namespace

void run_cuda(const Context& context, const EngineParams& params) {
  if (gpu::use_hopper(context.device) && try_hopper(context, params)) return;
  const bool short_tiles = params.mask.fixed_tile() == 64 || params.shape.queries <= 64;
  with_tile_columns(params.shape.head_dim, [&](auto columns) {
    if constexpr (columns.value <= 128) {
      if (!short_tiles) return launch_tiling<Tiling<columns.value, 2>>(context, params);
    }
    launch_tiling<Tiling<columns.value, 1>>(context, params);
  });
}

}  // namespace skiptile::attention
