// A block takes a few neighbouring tokens. One warp loads the union of their blocks into a ring,
// each once. Every other warp holds 16 (token, head) pairs and multiplies only the pieces that its
// tokens chose. Sixteen rows are too few for wgmma, so Hopper adds only TMA.
#include "attention/forward/key_map.cuh"
#include "attention/forward/warp_attention.cuh"
#include "cuda/early_launch.cuh"
#include "cuda/ptx/tma.cuh"
#include "topk/attend/block_lists.cuh"
#include "topk/attend/warp_rows.cuh"

namespace skiptile::topk {
namespace {

using engine::lane_index;

constexpr int kMaxThreads = (AttendPlan::kConsumerWarps + 1) * gpu::kWarpSize;
constexpr int kMinStages = 3;
constexpr int kMaxStages = 24;
constexpr int64_t kEarlyBytes = 32 << 20;  // what L2 holds until it is wanted

struct Loading {
  CUtensorMap maps[2];  // of k and v
  int box_rows;         // 0 without TMA
  int early_boxes;      // of each list, prefetched
  int stages;
};

struct alignas(8) PieceInfo {
  uint32_t tokens;  // a bit for each that chose it; none ends the walk
  int first_key;    // -1 if all of it is in each token's reach
};

struct alignas(1024) Header {
  ptx::Barrier full[kMaxStages];
  ptx::Barrier empty[kMaxStages];
  PieceInfo pieces[kMaxStages];
  int list_counts[gpu::kWarpSize];
  // These are here to spare the consumers' registers.
  QueryTile tile;
  int kv_head;
  int split;
};

template <int kColumns>
struct Stage {
  gpu::SwizzledTile<kPieceKeys, kColumns> operands[2];  // k and v
};

// The header, the ring and the lists follow each other.
template <int kColumns>
struct Block {
  const AttendParams& params;
  const Loading& loading;
  Header& header;
  const QueryTile& tile;
  const int& kv_head;
  const int& split;

  __device__ Stage<kColumns>& stage(int index) const {
    return reinterpret_cast<Stage<kColumns>*>(&header + 1)[index];
  }
  __device__ uint16_t* list(int token) const {
    return reinterpret_cast<uint16_t*>(&stage(loading.stages)) +
           token * list_pitch(params.lists.count);
  }
  __device__ bool answers(int token) const {
    return token < tile.rows && params.is_sparse(tile.first_position + token);
  }
};

#if __CUDA_ARCH__ >= 900
// By one lane, in straight code: the loader has only a few hundred cycles for each piece.
template <auto kLoadBox, int kColumns>
__device__ __forceinline__ void copy_by_boxes(const Block<kColumns>& block, int stage, int row,
                                              Paging::Slot slot) {
  const int kv_head = block.kv_head;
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

template <int kColumns>
__device__ __forceinline__ void copy_by_rows(const Block<kColumns>& block, int stage, int first_key,
                                             int key_end) {
  const AttendParams& params = block.params;
  const QueryTile& tile = block.tile;
  auto& operands = block.stage(stage).operands;
  ptx::Barrier& full = block.header.full[stage];
#pragma unroll 1
  for (int operand = 0; operand < 2; ++operand) {
    // Each lane looks up one row.
    const Heads& tensor = operand == 0 ? params.k : params.v;
    const int key = first_key + lane_index();
    const RowPlace own =
        key < key_end ? params.row_place(tensor, tile, key, block.kv_head) : RowPlace{};
    const uint32_t existing = __ballot_sync(gpu::kAllLanes, own.exists);
    engine::load_rows<gpu::kWarpSize, 16>(
        operands[operand], tensor, params.shape.head_dim, false, lane_index(), [&](int row) {
          return RowPlace{__shfl_sync(gpu::kAllLanes, own.offset, row), (existing >> row & 1) != 0};
        });
  }
  full.hold_for_copies();
  full.arrive_as_warp();
}

template <int kColumns>
__device__ __forceinline__ void feed_ring(const Block<kColumns>& block) {
  Header& header = block.header;
  const AttendParams& params = block.params;
  const QueryTile tile = block.tile;
  const int splits = params.plan.splits;
  const auto share = [&](int count) -> engine::Interval {
    return {count * block.split / splits, count * (block.split + 1) / splits};
  };
  const int count = block.answers(lane_index()) ? header.list_counts[lane_index()] : 0;
  ListMerger merger(block.list(lane_index()), share(count).begin, share(count).end);
  const auto [key_begin, seen_end] = params.reach(tile.first_position);
  const auto [seen_begin, key_end] = params.reach(tile.last_position());
  // Without lists, the walk is over pieces.
  const bool listed = params.follows_lists(tile);
  const int size = listed ? params.rules.block.value() : kPieceKeys;
  uint32_t tokens = __ballot_sync(gpu::kAllLanes, count > 0);
  const int first_piece = key_begin / kPieceKeys;
  const engine::Interval pieces = share(ceil_div(key_end, kPieceKeys) - first_piece);
  const int piece_end = tokens == 0 ? 0 : first_piece + pieces.end;
  ptx::RingPosition<> ring;
  for (int index = first_piece + pieces.begin - 1;
       listed ? merger.next(index, tokens) : ++index < piece_end;) {
    const int end = lesser((index + 1) * size, key_end);
#pragma unroll 1
    for (int key = index * size; key < end; key += kPieceKeys, ring.advance(block.loading.stages)) {
      const PieceInfo piece{tokens, key >= seen_begin && key + kPieceKeys <= seen_end ? -1 : key};
      header.empty[ring.stage].wait(ring.parity ^ 1);
#if __CUDA_ARCH__ >= 900
      // What follows the tile's last key may be NaN, so a piece that reaches there goes row by row.
      if (block.loading.box_rows != 0 && key + kPieceKeys <= key_end) {
        if (ptx::elect_one()) {
          header.pieces[ring.stage] = piece;
          header.full[ring.stage].arrive_expecting(sizeof(Stage<kColumns>));
          if (!block.params.paged)
            copy_by_boxes<ptx::load_box>(block, ring.stage, 0,
                                         {0, static_cast<int>(tile.k_begin) + key});
#pragma unroll 1
          for (int row = 0; block.params.paged && row < kPieceKeys; row += block.loading.box_rows) {
            copy_by_boxes<ptx::stream_box>(block, ring.stage, row,
                                           block.params.paging.slot(tile.sequence, key + row));
          }
        }
        continue;
      }
#endif
      if (lane_index() == 0) header.pieces[ring.stage] = piece;
      copy_by_rows(block, ring.stage, key, key_end);
    }
  }
  header.empty[ring.stage].wait(ring.parity ^ 1);
  if (lane_index() == 0) header.pieces[ring.stage] = {};
  header.full[ring.stage].arrive_as_warp();
  ptx::commit_copies();
  ptx::wait_for_copies<0>();
}

template <int kSteps>
__device__ __forceinline__ void read_query_row(const AttendParams& params, const QueryTile& tile,
                                               Pair pair, int half,
                                               uint32_t (&queries)[kSteps][4]) {
  const Heads& q = params.q;
  const uint16_t* row = static_cast<const uint16_t*>(q.data) +
                        params.query_offset(q, tile, pair.token, pair.head) +
                        engine::first_column() * q.channel_stride;
  const int chunks = pair.head < 0 ? 0 : params.shape.head_dim / 8;
  const auto read_all = [&](auto read) {
#pragma unroll
    for (int chunk = 0; chunk < 2 * kSteps; ++chunk) {
      queries[chunk / 2][chunk % 2 * 2 + half] = chunk < chunks ? read(8 * chunk) : 0;
    }
  };
  if (q.vector_rows && !params.negate_q) {
    return read_all([&](int column) { return *reinterpret_cast<const uint32_t*>(row + column); });
  }
  read_all([&](int column) {
    const uint32_t both =
        row[column * q.channel_stride] | uint32_t{row[(column + 1) * q.channel_stride]} << 16;
    return params.negate_q ? both ^ 0x80008000U : both;
  });
}

// A block would otherwise wait for memory once for its lists, again for q, and again to blend.
__device__ __forceinline__ void prefetch_own_rows(const AttendParams& params, const QueryTile& tile,
                                                  int kv_head) {
  const int token = threadIdx.x / 2 / params.group;
  const int head = kv_head * params.group + threadIdx.x / 2 % params.group;
  const int channel = threadIdx.x % 2 * params.shape.head_dim / 2;
  if (token >= tile.rows) return;
  const auto prefetch = [&](const Heads& tensor, int channel, int element_bytes) {
    const int64_t at =
        params.query_offset(tensor, tile, token, head) + channel * tensor.channel_stride;
    ptx::prefetch_to_l2(static_cast<const char*>(tensor.data) + at * element_bytes);
  };
  prefetch(params.q, channel, 2);
  if (!params.blends()) return;
  prefetch(params.out, channel, 2);
  prefetch(params.gates, 0, params.gates_dtype == DType::kFloat32 ? 4 : 2);
}

template <DType kType, int kColumns>
class Consumer {
 public:
  __device__ __forceinline__ explicit Consumer(const Block<kColumns>& block)
      : block_(block), params_(block.params) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int pair = threadIdx.x / gpu::kWarpSize * 16 + engine::row_of_half(half);
      tokens_[half] = pair / params_.plan.padded_group;
      read_query_row(params_, block.tile, pair_of(half), half, queries_);
    }
  }

  __device__ __forceinline__ void run() {
    Header& header = block_.header;
    const uint32_t own_tokens =
        __reduce_or_sync(gpu::kAllLanes, 1U << tokens_[0] | 1U << tokens_[1]);
    for (ptx::RingPosition<> ring;; ring.advance(block_.loading.stages)) {
      header.full[ring.stage].wait(ring.parity);
      const PieceInfo piece = header.pieces[ring.stage];
      if (piece.tokens == 0) break;
      if (piece.tokens & own_tokens) {
        const auto& [k, v] = block_.stage(ring.stage).operands;
        warp_.multiply_keys(k, [&](uint32_t* a, int, int step) {
#pragma unroll
          for (int part = 0; part < 4; ++part) a[part] = queries_[step][part];
        });
        if ((own_tokens & ~piece.tokens) != 0 || piece.first_key >= 0) hide(piece);
        warp_.multiply_values(v, params_.log2_scale);
      }
      header.empty[ring.stage].arrive_as_warp();
    }
    write_rows(params_, block_.tile, block_.split, warp_.softmax[0], warp_.sums[0],
               [&](int half) { return pair_of(half); });
  }

 private:
  __device__ __forceinline__ Pair pair_of(int half) const {
    const int pair = threadIdx.x / gpu::kWarpSize * 16 + engine::row_of_half(half);
    const int member = pair - tokens_[half] * params_.plan.padded_group;
    const bool exists = block_.answers(tokens_[half]) && member < params_.group;
    return {tokens_[half], exists ? block_.kv_head * params_.group + member : -1};
  }

  __device__ __forceinline__ void hide(PieceInfo piece) {
    const auto chose = [&](int half) { return (piece.tokens >> tokens_[half] & 1) != 0; };
    if (piece.first_key < 0) {
      return engine::hide_from(warp_.logits[0], {chose(0) * kPieceKeys, chose(1) * kPieceKeys});
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto [begin, end] = params_.reach(block_.tile.first_position + tokens_[half]);
      const engine::Interval seen{begin - piece.first_key, end - piece.first_key};
      engine::hide_outside(warp_.logits[0], half, chose(half) ? seen : engine::Interval{});
    }
  }

  const Block<kColumns>& block_;
  const AttendParams& params_;
  int tokens_[2];
  uint32_t queries_[kColumns / 16][4];
  engine::WarpAttention<kType, kColumns, 1, kPieceKeys> warp_;
};

// The grid counts (kv head, slot, split), so that one head's keys are in the L2 cache at a time.
template <DType kType, int kColumns>
__global__ void __launch_bounds__(kMaxThreads, 1)
    attend_blocks(const __grid_constant__ AttendParams params,
                  const __grid_constant__ Loading loading) {
  const AttendPlan& plan = params.plan;
  const int item = blockIdx.x / plan.splits;
  const QueryTile tile = params.branch_tile(plan.slots - 1 - item % plan.slots, plan.tile_rows);
  Header& header = gpu::shared_storage<Header>();
  const Block<kColumns> block{params, loading, header, header.tile, header.kv_head, header.split};
  const int kv_head = item / plan.slots;
  gpu::let_next_kernel_start();
  if (tile.rows == 0 || !params.is_sparse(tile.last_position()))
    return gpu::await_previous_kernel();
  // The shuffle tells the compiler that a warp agrees on it.
  const int warp = __shfl_sync(gpu::kAllLanes, threadIdx.x / gpu::kWarpSize, 0);
  const int consumers = ceil_div(tile.rows * plan.padded_group, 16);
  if (threadIdx.x == 0) {
    header.tile = tile;
    header.kv_head = kv_head;
    header.split = blockIdx.x % plan.splits;
  }
  if (threadIdx.x < loading.stages) {
    block.header.full[threadIdx.x].init(1);
    block.header.empty[threadIdx.x].init(consumers);
#if __CUDA_ARCH__ >= 900
    ptx::fence_for_async_reads();
#endif
  }
#if __CUDA_ARCH__ >= 900
  if (loading.early_boxes > 0) prefetch_local_keys<kColumns>(params, loading, tile, kv_head);
#endif
  prefetch_own_rows(params, tile, kv_head);
  gpu::await_previous_kernel();
  for (int token = warp; token < tile.rows; token += plan.warps) {
    if (!params.is_sparse(tile.first_position + token)) continue;
    const int count = read_list(params, tile, token, kv_head, block.list(token));
    if (lane_index() == 0) block.header.list_counts[token] = count;
  }
  __syncthreads();
  if (warp == plan.warps - 1) {
    feed_ring(block);
  } else if (warp < consumers) {
    Consumer<kType, kColumns>(block).run();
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
  const int fixed_bytes =
      sizeof(Header) + plan.tile_rows * list_pitch(params.lists.count) * sizeof(uint16_t);
  const auto stages_among = [&](int blocks) {
    // The driver keeps 1 KB for each block, and the device's limit counts the first.
    const int bytes = (gpu::device_info(context.device).max_shared_bytes + 1024) / blocks - 1024;
    return (bytes - fixed_bytes) / static_cast<int>(sizeof(Stage<kColumns>));
  };
  loading.stages =
      lesser(greater(stages_among(plan.resident), kMinStages), lesser(stages_among(1), kMaxStages));
  const gpu::LaunchShape shape{gpu::grid_size(items * plan.splits), plan.warps * gpu::kWarpSize,
                               fixed_bytes + loading.stages * sizeof(Stage<kColumns>)};
  with_half_type(params.dtype, [&](auto type) {
    gpu::launch_chained(context, params.paged, attend_blocks<type.value, kColumns>, shape, params,
                        loading);
  });
}

}  // namespace

void run_cuda(const Context& context, const AttendParams& params) {
  const auto launch = params.plan.alone             ? launch_lone_warps
                      : params.shape.head_dim <= 64 ? launch_attention<64>
                                                    : launch_attention<128>;
  if (params.bad_pages != nullptr) launch_page_check(context, params);
  launch(context, params);
  if (params.plan.splits > 1) launch_merge(context, params);
}

}  // namespace skiptile::topk
