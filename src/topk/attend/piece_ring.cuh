// A job is a few neighbouring tokens. The union of their blocks is loaded into a ring, in pieces,
// each once.
#pragma once

#include "attention/forward/tile_io.cuh"
#include "cuda/ptx/tma.cuh"
#include "cuda/warp.cuh"
#include "topk/attend/block_lists.cuh"

namespace skiptile::topk {

using engine::lane_index;

inline constexpr int kMinStages = 3;
inline constexpr int kMaxStages = 24;
inline constexpr int kJobSlots = 2;

struct Loading {
  CUtensorMap maps[2];  // of k and v
  int box_rows;         // 0 without TMA
  int early_boxes;      // of each list, prefetched
  int stages;
};

struct alignas(16) PieceInfo {
  uint32_t tokens;  // a bit for each that chose it; none ends the job
  int first_key;    // -1 if all of it is in each token's reach
  // For warpgroups, a bit for each warp.
  uint32_t idle;      // it has nothing to do
  uint32_t together;  // it multiplies with the rest of its group
};

// In shared memory, to spare the consumers' registers.
struct Job {
  QueryTile tile;
  int kv_head;
  int split;
  int list_counts[gpu::kWarpSize];
  // The rest serves a block that takes many jobs.
  bool is_late;  // among the last of the grid
  ptx::Barrier drawn;
  ptx::Barrier listed;
  ptx::Barrier loaded;
  ptx::Barrier done;
};

struct alignas(1024) Header {
  ptx::Barrier full[kMaxStages];
  ptx::Barrier empty[kMaxStages];
  PieceInfo pieces[kMaxStages];
  Job jobs[kJobSlots];
};

template <int kColumns>
struct Stage {
  gpu::SwizzledTile<kPieceKeys, kColumns> operands[2];  // k and v
};

// The header, the ring and the lists follow each other in shared memory.
template <int kColumns>
struct Block {
  const AttendParams& params;
  const Loading& loading;
  Header& header;
  Job& job;
  int first_list = 0;  // the job's

  __device__ Stage<kColumns>& stage(int index) const {
    return reinterpret_cast<Stage<kColumns>*>(&header + 1)[index];
  }
  __device__ uint16_t* list(int token) const {
    return reinterpret_cast<uint16_t*>(&stage(loading.stages)) +
           (first_list + token) * list_pitch(params.lists.count);
  }
  __device__ bool answers(int token) const {
    return token < job.tile.rows && params.is_sparse(job.tile.first_position + token);
  }
};

// Items count (kv head, slot), so that one head's keys are in the L2 cache at a time. The tile has
// no rows if the item has nothing to answer.
__device__ __forceinline__ QueryTile tile_of_item(const AttendParams& params, int item) {
  const AttendPlan& plan = params.plan;
  QueryTile tile = params.branch_tile(plan.slots - 1 - item % plan.slots, plan.tile_rows);
  if (!params.is_sparse(tile.last_position())) tile.rows = 0;
  return tile;
}

// A block would otherwise wait for memory once for its lists, again for q, and again to blend.
// `index` counts the halves of the tile's rows.
__device__ __forceinline__ void prefetch_own_rows(const AttendParams& params, const QueryTile& tile,
                                                  int kv_head, unsigned index) {
  const int token = index / 2 / params.group;
  const int head = kv_head * params.group + index / 2 % params.group;
  const int channel = index % 2 * params.shape.head_dim / 2;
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

// `warps` warps share the tokens.
template <int kColumns>
__device__ __forceinline__ void read_lists(const Block<kColumns>& block, const QueryTile& tile,
                                           int kv_head, int warp, int warps) {
#pragma unroll 1
  for (int token = warp; token < tile.rows; token += warps) {
    if (!block.params.is_sparse(tile.first_position + token)) continue;
    const int count = read_list(block.params, tile, token, kv_head, block.list(token));
    if (lane_index() == 0) block.job.list_counts[token] = count;
  }
}

// Gives the ring what shared memory the plan's blocks can spare, and returns a block's bytes. It
// holds the lists of `jobs` jobs.
template <int kColumns>
size_t size_ring(const Context& context, const AttendParams& params, int jobs, Loading& loading) {
  const AttendPlan& plan = params.plan;
  const int fixed_bytes =
      sizeof(Header) + jobs * plan.tile_rows * list_pitch(params.lists.count) * sizeof(uint16_t);
  const auto stages_among = [&](int blocks) {
    // The driver keeps 1 KB for each block, and the device's limit counts the first.
    const int bytes = (gpu::device_info(context.device).max_shared_bytes + 1024) / blocks - 1024;
    return (bytes - fixed_bytes) / static_cast<int>(sizeof(Stage<kColumns>));
  };
  loading.stages =
      lesser(greater(stages_among(plan.resident), kMinStages), lesser(stages_among(1), kMaxStages));
  return fixed_bytes + loading.stages * sizeof(Stage<kColumns>);
}

// With Hopper's warpgroups. Returns false, having done nothing, where they cannot serve.
bool try_hopper_gather(const Context& context, const AttendParams& params);

}  // namespace skiptile::topk
