// A block takes one job. Its last warp loads, and the others multiply with mma.sync.
#include "attention/forward/key_map.cuh"
#include "cuda/early_launch.cuh"
#include "topk/attend/piece_consumer.cuh"
#include "topk/attend/piece_loader.cuh"

namespace skiptile::topk {
namespace {

constexpr int kMaxThreads = (AttendPlan::kConsumerWarps + 1) * gpu::kWarpSize;
constexpr int64_t kEarlyBytes = 32 << 20;  // what L2 holds until it is wanted

#if __CUDA_ARCH__ >= 900
// By one lane, in straight code: the loader has only a few hundred cycles for each piece.
template <auto kLoadBox, int kColumns>
__device__ __forceinline__ void copy_by_boxes(const Block<kColumns>& block, int stage, int row,
                                              Paging::Slot slot) {
  const int kv_head = block.job.kv_head;
#pragma unroll
  for (int operand = 0; operand < 2; ++operand) {
    auto& tile = block.stage(stage).operands[operand];
#pragma unroll
    for (int panel = 0; panel < kColumns / tile.kPanelColumns; ++panel) {
      kLoadBox(ptx::shared_address(&tile) + panel * tile.kPanelBytes + row * tile.kRowBytes,
               block.loading.maps[operand], block.header.full[stage], panel * tile.kPanelColumns,
               slot.token, kv_head, slot.page);
    }
  }
}

// A decode step's local blocks are known before its choice is, and memory is idle until then. The
// splits of a list share the work.
template <int kColumns>
__device__ __forceinline__ void prefetch_local_keys(const AttendParams& params,
                                                    const Loading& loading, const QueryTile& tile,
                                                    int kv_head) {
  const int splits = params.plan.splits;
  const int whole_boxes = (tile.last_position() + 1) / loading.box_rows;
  const int boxes = lesser(loading.early_boxes, whole_boxes);
#pragma unroll 1
  for (int back = threadIdx.x * splits + blockIdx.x % splits; back < boxes;
       back += blockDim.x * splits) {
    const Paging::Slot slot =
        params.paging.slot(tile.sequence, (whole_boxes - 1 - back) * loading.box_rows);
    for (int column = 0; column < kColumns && slot.page >= 0; column += 64) {
      for (const CUtensorMap& map : loading.maps)
        ptx::prefetch_box(map, column, slot.token, kv_head, slot.page);
    }
  }
}
#endif

// Starts to copy a piece, with zeros from `key_end` on.
template <int kColumns>
__device__ __forceinline__ void copy_by_rows(const Block<kColumns>& block, int stage, int first_key,
                                             int key_end) {
  const AttendParams& params = block.params;
  const Job& job = block.job;
  auto& operands = block.stage(stage).operands;
#pragma unroll 1
  for (int operand = 0; operand < 2; ++operand) {
    // Each lane looks up one row.
    const Heads& tensor = operand == 0 ? params.k : params.v;
    const int key = first_key + lane_index();
    const RowPlace own =
        key < key_end ? params.row_place(tensor, job.tile, key, job.kv_head) : RowPlace{};
    const uint32_t existing = __ballot_sync(gpu::kAllLanes, own.exists);
    engine::load_rows<gpu::kWarpSize, 16>(
        operands[operand], tensor, params.shape.head_dim, false, lane_index(), [&](int row) {
          return RowPlace{__shfl_sync(gpu::kAllLanes, own.offset, row), (existing >> row & 1) != 0};
        });
  }
}

template <int kColumns>
__device__ __forceinline__ void load_pieces(const Block<kColumns>& block) {
  const AttendParams& params = block.params;
  Header& header = block.header;
  const QueryTile tile = block.job.tile;
  ptx::RingPosition<> ring;
  const auto describe = [](uint32_t tokens) { return PieceInfo{tokens}; };
  feed_ring<1>(block, 0, ring, describe, [&](PieceInfo piece, int key, int key_end) {
    ptx::Barrier& full = header.full[ring.stage];
#if __CUDA_ARCH__ >= 900
    // What follows the tile's last key may be NaN, so a piece that reaches there goes row by row.
    if (block.loading.box_rows != 0 && key + kPieceKeys <= key_end) {
      if (!ptx::elect_one()) return;
      header.pieces[ring.stage] = piece;
      full.arrive_expecting(sizeof(Stage<kColumns>));
      if (!params.paged) {
        copy_by_boxes<ptx::load_box>(block, ring.stage, 0,
                                     {0, static_cast<int>(tile.k_begin) + key});
      }
#pragma unroll 1
      for (int row = 0; params.paged && row < kPieceKeys; row += block.loading.box_rows) {
        copy_by_boxes<ptx::stream_box>(block, ring.stage, row,
                                       params.paging.slot(tile.sequence, key + row));
      }
      return;
    }
#endif
    if (lane_index() == 0) header.pieces[ring.stage] = piece;
    copy_by_rows(block, ring.stage, key, key_end);
    full.hold_for_copies();
    full.arrive_as_warp();
  });
  ptx::commit_copies();
  ptx::wait_for_copies<0>();
}

template <DType kType, int kColumns>
class WarpConsumer : PieceConsumer<kType, kColumns> {
  using Base = PieceConsumer<kType, kColumns>;

 public:
  using Base::Base;

  __device__ __forceinline__ void run() {
    read_queries(0);
    read_queries(1);
    for (PieceInfo piece; (piece = Base::await_piece()).tokens != 0;) Base::take_alone(piece);
    write_rows(params_, block_.job.tile, block_.job.split, warp_.softmax[0], warp_.sums[0],
               [&](int half) { return pair_of(half); });
  }

 private:
  using Base::block_, Base::pair_of, Base::params_, Base::queries_, Base::warp_;

  __device__ __forceinline__ void read_queries(int half) {
    const Heads& q = params_.q;
    const auto [token, head] = pair_of(half);
    const uint32_t signs = params_.q_pair_signs();
    const int chunks = head < 0 ? 0 : params_.shape.head_dim / 8;
    with_pair_reader(q, params_.query_offset(q, block_.job.tile, token, head), [&](auto read) {
#pragma unroll
      for (int chunk = 0; chunk < kColumns / 8; ++chunk)
        queries_[2 * chunk + half] = (chunk < chunks ? read(8 * chunk) : 0) ^ signs;
    });
  }
};

// The grid counts (item, split).
template <DType kType, int kColumns>
__global__ void __launch_bounds__(kMaxThreads, 1)
    attend_blocks(const __grid_constant__ AttendParams params,
                  const __grid_constant__ Loading loading) {
  const AttendPlan& plan = params.plan;
  const int item = blockIdx.x / plan.splits;
  const QueryTile tile = tile_of_item(params, item);
  Header& header = gpu::shared_storage<Header>();
  Job& job = header.jobs[0];
  const Block<kColumns> block{params, loading, header, job};
  const int kv_head = item / plan.slots;
  gpu::let_next_kernel_start();
  if (tile.rows == 0) return gpu::await_previous_kernel();
  const int warp = gpu::warp_index();
  const int consumers = ceil_div(tile.rows * plan.padded_group, 16);
  if (threadIdx.x == 0) {
    job.tile = tile;
    job.kv_head = kv_head;
    job.split = blockIdx.x % plan.splits;
  }
  if (threadIdx.x < loading.stages) {
    header.full[threadIdx.x].init(1);
    header.empty[threadIdx.x].init(consumers * gpu::kWarpSize);
#if __CUDA_ARCH__ >= 900
    ptx::fence_for_async_reads();
#endif
  }
#if __CUDA_ARCH__ >= 900
  if (loading.early_boxes > 0) prefetch_local_keys<kColumns>(params, loading, tile, kv_head);
#endif
  prefetch_own_rows(params, tile, kv_head, threadIdx.x);
  gpu::await_previous_kernel();
  read_lists(block, tile, kv_head, warp, plan.warps);
  __syncthreads();
  if (warp == plan.warps - 1) {
    load_pieces(block);
  } else if (warp < consumers) {
    ptx::RingPosition<> ring;
    WarpConsumer<kType, kColumns>(block, ring).run();
  }
}

// 0 where TMA cannot load the pieces. A box must not cross a page.
int make_maps(const AttendParams& params, int columns, CUtensorMap (&maps)[2]) {
  engine::Shape shape = params.shape;
  if (params.branch == Branch::kCompressed) {
    if (params.paged) return 0;
    shape.keys = static_cast<int>(params.compressed_rows);
  }
  if (params.paged) shape.batch = params.paging.pages;
  const int rows = !params.paged || shape.keys % kPieceKeys == 0 ? kPieceKeys : 16;
  const bool usable = shape.head_dim == columns && (!params.paged || shape.keys % rows == 0) &&
                      engine::make_key_map(params.k, shape, rows, maps[0]) &&
                      engine::make_key_map(params.v, shape, rows, maps[1]);
  return usable ? rows : 0;
}

template <int kColumns>
void launch_attention(const Context& context, const AttendParams& params) {
  const AttendPlan& plan = params.plan;
  Loading loading{};
  if (gpu::use_hopper(context.device)) loading.box_rows = make_maps(params, kColumns, loading.maps);
  const int64_t items = int64_t{plan.slots} * params.shape.kv_heads;
  if (params.paged && params.branch == Branch::kSelected && loading.box_rows != 0) {
    const int64_t keys = lesser<int64_t>(params.rules.local_blocks * params.rules.block.value(),
                                         kEarlyBytes / items / (4 * kColumns));
    loading.early_boxes = static_cast<int>(keys / loading.box_rows);
  }
  const gpu::LaunchShape shape{gpu::grid_size(items * plan.splits), plan.warps * gpu::kWarpSize,
                               size_ring<kColumns>(context, params, 1, loading)};
  with_half_type(params.dtype, [&](auto type) {
    gpu::launch_chained(context, params.paged, attend_blocks<type.value, kColumns>, shape, params,
                        loading);
  });
}

}  // namespace

void run_cuda(const Context& context, const AttendParams& params) {
  if (try_hopper_gather(context, params)) return;
  const auto launch = params.plan.alone             ? launch_lone_warps
                      : params.shape.head_dim <= 64 ? launch_attention<64>
                                                    : launch_attention<128>;
  if (params.bad_pages != nullptr) launch_page_check(context, params);
  launch(context, params);
  if (params.plan.splits > 1) launch_merge(context, params);
}

}  // namespace skiptile::topk
