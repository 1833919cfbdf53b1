// A block takes item after item through both passes and the choice. Two share a multiprocessor, so
// one multiplies while the other loads its queries or ranks its blocks.
#include "cuda/early_launch.cuh"
#include "topk/select/choose.cuh"
#include "topk/select/hopper_tiles.cuh"

namespace skiptile::topk {
namespace {

constexpr int kWarps = kColumnThreads / gpu::kWarpSize;
constexpr int kStacks = 2;  // of 64 pairs, for each warpgroup

static_assert(kWarps * kStacks * 16 == kPairs, "the first pass holds every pair");

struct Maps {
  CUtensorMap sums;
  CUtensorMap shares;
};

// Each warp's ranks take the place of the queries and the ring.
template <int kColumns>
constexpr int kMostCandidates = offsetof(ColumnStorage<kColumns>, barriers) / 4 / kWarps;

// The items lie from the longest to the shortest, and are dealt back and forth. Half of the blocks
// take theirs from the end, or two neighbours would always rank at the same time.
__device__ __forceinline__ int item_in_round(int round, int rounds) {
  const int row = blockIdx.x < gridDim.x / 2 ? round : rounds - 1 - round;
  return row * gridDim.x + (row % 2 == 0 ? blockIdx.x : gridDim.x - 1 - blockIdx.x);
}

// Memory is nearly idle while the kernels ahead average the keys. A thread takes one pair.
template <int kColumns>
__device__ __forceinline__ void prefetch_queries(const SelectParams& params, int item) {
  static_assert(kColumnThreads == kPairs);
  const RowPlace row = Place::in_part(params, item, 0).query_row(params, threadIdx.x);
  for (int channel = 0; channel < kColumns && row.exists; channel += 64) {
    ptx::prefetch_to_l2(static_cast<const uint16_t*>(params.q.data) + row.offset +
                        channel * params.q.channel_stride);
  }
}

template <DType kType, int kColumns>
class ItemSelection {
 public:
  __device__ ItemSelection(const SelectParams& params, const Maps& maps)
      : params_(params), maps_(maps) {
    shared().barriers.init();
  }

  // The block has synchronised since it wrote the item's place.
  __device__ __forceinline__ void run() {
    const QueryTile& tile = place().tile;
    // Votes tell the compiler that a warp agrees, which keeps descriptors in uniform registers.
    if (__any_sync(gpu::kAllLanes, tile.rows == 0 || !params_.is_sparse(tile.last_position())))
      return;
    const bool is_good = __all_sync(gpu::kAllLanes, params_.first_compressed(tile) >= 0);
    if (is_good && __all_sync(gpu::kAllLanes, place().all_keys(params_, Pass::kShares) > 0))
      score();
    __syncthreads();
    choose(is_good);
  }

 private:
  using Storage = ColumnStorage<kColumns>;
  using Ring = typename Storage::Ring;
  using StackLogits = float[kColumnKeys / 2];

  __device__ static Storage& shared() { return gpu::shared_storage<Storage>(); }
  __device__ static const Place& place() { return shared().place; }

  __device__ __forceinline__ Ring start_ring(Pass pass) {
    const auto first = static_cast<int>(PassKeys(params_, place().tile, pass).first);
    return {shared().stages,
            shared().barriers,
            reading_,
            pass == Pass::kSums ? maps_.sums : maps_.shares,
            first,
            place().kv_head,
            place().all_keys(params_, pass)};
  }

  __device__ __forceinline__ void score() {
    start_queries<kColumnThreads>(shared().queries, params_, place(),
                                  [](int row) { return pair_in_column(row); });
    RowSoftmax softmax[kStacks];
    if (params_.sums == nullptr) sum_exponentials(softmax);
    Ring ring = start_ring(Pass::kShares);
    auto* log2_sums = reinterpret_cast<float*>(&ring.spare_stage());
    if (params_.sums != nullptr) merge_sums(params_, place(), log2_sums);
#pragma unroll
    for (int stack = 0; stack < kStacks && params_.sums == nullptr; ++stack) {
      end_rows(softmax[stack], params_.log2_scale, [&](int half, float log2_sum) {
        const int pair = pair_of(stack, half);
        log2_sums[pair] = place().query_row(params_, pair).exists ? log2_sum : kInfinity;
      });
    }
    store_scores<kType, Shares>(params_, Place(place()), shared(), ring, 0);
  }

  __device__ static int first_row(int stack) {
    return (threadIdx.x / ptx::kWarpgroupThreads * kStacks + stack) * 64 +
           threadIdx.x % ptx::kWarpgroupThreads / gpu::kWarpSize * 16;
  }
  __device__ static int pair_of(int stack, int half) {
    return pair_in_column(first_row(stack) + engine::row_of_half(half));
  }
  __device__ int summed_keys(int token) const {
    return params_.coarse_rules.windows_in(place().tile.first_position + token + 1);
  }

  // The stacks take turns with one set of logits. Registers hold the first stack's queries too.
  __device__ __forceinline__ void sum_exponentials(RowSoftmax (&softmax)[kStacks]) {
    Ring ring = start_ring(Pass::kSums);
    ptx::wait_for_copies<0>();
    ptx::fence_for_async_reads();
    __syncthreads();
    uint32_t first_stack[kColumns / 4];
    gpu::read_operands(shared().queries, first_row(0), first_stack);
    const int group = uniform(threadIdx.x / ptx::kWarpgroupThreads);
    const ptx::MatrixDescriptor second_stack(ptx::shared_address(&shared().queries) +
                                             (group * kStacks + 1) * 64 * Ring::Tile::kRowBytes);
    const int whole_tiles = uniform(summed_keys(0) / kColumnKeys);
    StackLogits logits;
    const auto weigh = [&](int stack, int tile) {
      ptx::pin(logits);
      if (tile >= whole_tiles) {
        const auto end = [&](int half) {
          return summed_keys(pair_of(stack, half) >> params_.plan.group_shift) -
                 tile * kColumnKeys - engine::first_column();
        };
        engine::hide_from(logits, {end(0), end(1)});
      }
      softmax[stack].weigh(logits, params_.log2_scale);
      ptx::pin(logits);
    };
    ring.walk(
        [&](ptx::MatrixDescriptor keys, int tile) {
          gpu::multiply_rows<kType, kColumns>(logits, first_stack, keys);
          ptx::wgmma_commit();
          ptx::wgmma_wait<0>();
          weigh(0, tile);
          ptx::wgmma_fence();
          gpu::multiply_tiles<kType, ItemQueries<kColumns>, typename Ring::Tile>(
              logits, second_stack, keys);
        },
        [&](int tile) { weigh(1, tile); });
    __syncthreads();
  }

  __device__ __forceinline__ void choose(bool is_good) {
    const QueryTile& tile = place().tile;
    const int warp = gpu::warp_index();
    // The shuffle hides where the address comes from, or each loop would derive it anew.
    auto* ranks = static_cast<uint32_t*>(__cvta_shared_to_generic(
        uniform(ptx::shared_address(&shared()) + warp * 4 * kMostCandidates<kColumns>)));
#pragma unroll 1
    for (int token = warp; token < tile.rows; token += kWarps) {
      if (!params_.is_sparse(tile.first_position + token)) continue;
      const Choice choice = is_good ? params_.choice(tile, token) : Choice(params_.rules, -1);
      const ListWriter list = params_.out.writer(place().kv_head, tile.first_row + token);
      list_fixed_blocks<WarpTeam>(params_.rules, choice, list);
      list_best_blocks<WarpTeam>(params_.rules, choice, place().scores + token * params_.plan.pitch,
                                 ranks, list);
      __syncwarp();
    }
    ptx::fence_for_async_reads();  // TMA will overwrite the ranks
  }

  const SelectParams& params_;
  const Maps& maps_;
  typename Ring::Position reading_;
};

template <DType kType, int kColumns>
__global__ void __launch_bounds__(kColumnThreads, ColumnStorage<kColumns>::kResident)
    select_items(const __grid_constant__ SelectParams params, const __grid_constant__ Maps maps,
                 const int first_item, const int rounds) {
  ItemSelection<kType, kColumns> selection(params, maps);
  if (const int item = item_in_round(0, rounds); item < params.plan.chunk_items)
    prefetch_queries<kColumns>(params, first_item + item);
  gpu::await_previous_kernel();
#pragma unroll 1
  for (int round = 0; round < rounds; ++round) {
    const int item = item_in_round(round, rounds);
    if (item >= params.plan.chunk_items) continue;
    if (threadIdx.x == 0) {
      gpu::shared_storage<ColumnStorage<kColumns>>().place =
          Place::in_part(params, first_item + item, blockIdx.x);
    }
    __syncthreads();
    selection.run();
    __syncthreads();
  }
}

template <int kColumns>
bool try_items(const Context& context, SelectParams& params, int first_item) {
  SelectPlan& plan = params.plan;
  const int resident =
      ColumnStorage<kColumns>::kResident * gpu::device_info(context.device).multiprocessors;
  const int items = plan.item_count(params) - first_item;
  const int blocks = lesser(items, resident);
  // With few items of many keys, the other kernels fill the GPU by splitting the keys.
  const bool has_enough = items >= lesser(2 * resident, plan.pitch / 4);
  const Pass first_pass = params.sums == nullptr ? Pass::kSums : Pass::kShares;
  Maps maps;
  if (!has_enough || plan.chunk_items < blocks || plan.blocks > kMostCandidates<kColumns> ||
      !map_pass_keys(context, params, first_pass, kColumnKeys, maps.sums) ||
      !map_pass_keys(context, params, Pass::kShares, kColumnKeys, maps.shares)) {
    return false;
  }
  plan.chunk_items = items;
  with_half_type(params.dtype, [&](auto type) {
    gpu::launch_chained(context, true, select_items<type.value, kColumns>,
                        {gpu::grid_size(blocks), kColumnThreads, sizeof(ColumnStorage<kColumns>)},
                        params, maps, first_item, ceil_div(items, blocks));
  });
  return true;
}

}  // namespace

bool try_whole_items(const Context& context, SelectParams& params, int first_item) {
  if (params.plan.kept_pairs > 0 || params.plan.pitch == 0) return false;
  if (params.shape.head_dim == 64) return try_items<64>(context, params, first_item);
  return params.shape.head_dim == 128 && try_items<128>(context, params, first_item);
}

}  // namespace skiptile::topk
