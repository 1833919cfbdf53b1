#include "attention/forward/warp_attention.cuh"
#include "attention/quantize/block_writer.cuh"
#include "attention/quantize/quantize.h"
#include "cuda/early_launch.cuh"

namespace skiptile::attention {
namespace {

constexpr int kThreads = kWriterThreads;

// A block takes every n-th block of keys of one head. Heads run fastest, as they mostly do in k.
struct Share {
  int sequence;
  int part;
  int kv_head;

  __device__ Share(const Shape& shape, unsigned index, int parts)
      : sequence(index / shape.kv_heads / parts),
        part(index / shape.kv_heads % parts),
        kv_head(index % shape.kv_heads) {}
};

// False if the call's gate is shut.
__device__ __forceinline__ bool start(const EngineParams& params) {
  gpu::await_previous_kernel();
  gpu::let_next_kernel_start();
  return params.gate.is_open();
}

// Returns a bit for each real key.
template <int kColumns>
__device__ __forceinline__ uint64_t load_block(KeyBlockTiles<kColumns>& tiles,
                                               const EngineParams& params, const RealKeys& real,
                                               int kv_head, bool placed, int block) {
  const int first = real.first_key(block);
  const auto bits_from = [&](int key) {
    return uint64_t{__ballot_sync(gpu::kAllLanes, real.holds(key + lane_index()))};
  };
  const uint64_t real_rows = bits_from(first) | bits_from(first + gpu::kWarpSize) << 32;
  const auto token_of = [&](int row) {
    if ((real_rows >> row & 1) == 0) return -1;
    return placed ? params.order.original(first + row) : first + row;
  };
  load_tile<kThreads, 2>(tiles.k, {params.k, real.batch(), kv_head, params.shape.head_dim},
                         threadIdx.x, token_of);
  load_tile<kThreads, 2>(tiles.v, {params.v, real.batch(), kv_head, params.shape.value_dim},
                         threadIdx.x, token_of);
  await_tile();
  return real_rows;
}

template <int kColumns>
__global__ void __launch_bounds__(kThreads, 4)
    sum_channels(const __grid_constant__ EngineParams params) {
  constexpr int kChunks = kColumns / 8;
  constexpr int kRowStep = kThreads / kChunks;
  union Storage {
    KeyBlockTiles<kColumns> tiles;
    gpu::Packet<float, 8> sums[2][kThreads];
  };
  auto& shared = gpu::shared_storage<Storage>();
  if (!start(params)) return;
  const QuantisedKeys& store = params.quantised;
  const bool float8 = store.layout.float8;
  const Share share(params.shape, blockIdx.x, store.part_count);
  const RealKeys real(params, share.sequence);
  gpu::Packet<float, 8> keys{};
  gpu::Packet<float, 8> values{};
  int count = 0;
  for (int block = share.part; block < real.blocks(); block += store.part_count) {
    count += __popcll(load_block(shared.tiles, params, real, share.kv_head, false, block));
    const auto add_rows = [&](auto type) {
#pragma unroll 2
      for (int row = threadIdx.x / kChunks; row < kBlockKeys; row += kRowStep) {
        float k[8];
        float v[8];
        gpu::unpack_vector<type.value>(shared.tiles.k.chunk(row, threadIdx.x % kChunks), k);
        gpu::unpack_vector<type.value>(shared.tiles.v.chunk(row, threadIdx.x % kChunks), v);
#pragma unroll
        for (int at = 0; at < 8; ++at) {
          keys[at] += k[at];
          values[at] = add_value(values[at], fabsf(v[at]), float8);
        }
      }
    };
    gpu::with_half_type(params.dtype, add_rows);
    __syncthreads();
  }
  shared.sums[0][threadIdx.x] = keys;
  shared.sums[1][threadIdx.x] = values;
  __syncthreads();
  if (threadIdx.x >= kColumns) return;
  float key = 0;
  float value = 0;
#pragma unroll 8
  for (int thread = threadIdx.x / 8; thread < kThreads; thread += kChunks) {
    key += shared.sums[0][thread][threadIdx.x % 8];
    value = add_value(value, shared.sums[1][thread][threadIdx.x % 8], float8);
  }
  const int64_t unit = int64_t{share.sequence} * params.shape.kv_heads + share.kv_head;
  ChannelSums& part = store.parts[unit * store.part_count + share.part];
  part.keys[threadIdx.x] = key;
  part.values[threadIdx.x] = value;
  if (threadIdx.x == 0) part.count = count;
}

// A block for each 32 channels of a head. Eight lanes share the parts of a channel.
__global__ void __launch_bounds__(kThreads)
    merge_channels(const __grid_constant__ EngineParams params) {
  constexpr int kLanes = 8;
  if (!start(params)) return;
  const QuantisedKeys& store = params.quantised;
  const bool float8 = store.layout.float8;
  const int channel = (blockIdx.y * kThreads + threadIdx.x) / kLanes;
  const ChannelSums* parts = store.parts + int64_t{blockIdx.x} * store.part_count;
  float key = 0;
  float value = 0;
  int count = 0;
#pragma unroll 4
  for (int part = threadIdx.x % kLanes; part < store.part_count; part += kLanes) {
    key += parts[part].keys[channel];
    value = add_value(value, parts[part].values[channel], float8);
    count += parts[part].count;
  }
  key = gpu::sum_lanes<1, kLanes>(key);
  count = gpu::sum_lanes<1, kLanes>(count);
  value = gpu::combine_lanes<1, kLanes>(value,
                                        [&](float a, float b) { return add_value(a, b, float8); });
  if (threadIdx.x % kLanes != 0) return;
  store.channels[blockIdx.x].key_means[channel] = key / greater(count, 1);
  store.channels[blockIdx.x].value_scales[channel] = value_scale(value, count, float8);
}

template <int kColumns>
struct WriterStorage {
  KeyBlockTiles<kColumns> tiles;
  BlockMaxima maxima;
};

// The grid's y counts the orders. It goes backwards, to find in L2 what the first pass read last.
template <DType kType, int kColumns>
__global__ void __launch_bounds__(kThreads, kColumns > 128 ? 2 : 4)
    write_blocks(const __grid_constant__ EngineParams params, int parts) {
  auto& shared = gpu::shared_storage<WriterStorage<kColumns>>();
  if (!start(params)) return;
  const Share share(params.shape, gridDim.x - 1 - blockIdx.x, parts);
  const bool placed = blockIdx.y != 0;
  const RealKeys real(params, share.sequence);
  if (!real.is_read(share.kv_head, placed)) return;
#pragma unroll 1
  for (int block = share.part; block <= real.blocks(); block += parts) {
    const uint64_t real_rows = load_block(shared.tiles, params, real, share.kv_head, placed, block);
    write_block<kType>(
        shared.tiles, real_rows, params.channels_of(share.sequence, share.kv_head),
        params.quantised.layout.float8, shared.maxima,
        params.block_at(share.sequence, placed, share.kv_head, real.first_key(block)));
    __syncthreads();
  }
}

int64_t head_count(const EngineParams& params) {
  return int64_t{params.sequence_count()} * params.shape.kv_heads;
}

}  // namespace

void measure_channels(const Context& context, const EngineParams& params) {
  const QuantisedKeys& store = params.quantised;
  with_tile_columns(store.layout.columns, [&](auto columns) {
    gpu::launch_chained(context, true, sum_channels<columns.value>,
                        {gpu::grid_size(head_count(params) * store.part_count), kThreads,
                         sizeof(KeyBlockTiles<columns.value>)},
                        params);
  });
  gpu::launch_chained(
      context, true, merge_channels,
      {dim3(gpu::grid_size(head_count(params)), store.layout.columns / 32), kThreads}, params);
}

void quantise_blocks(const Context& context, const EngineParams& params) {
  const QuantisedKeys& store = params.quantised;
  const SequenceMask& mask = params.mask.sequences;
  // In a packed batch, a few long sequences should not make every short one launch idle blocks.
  const int parts = mask.packed ? lesser(ceil_div(mask.longest_keys, kBlockKeys) + 1,
                                         4 * (store.head_blocks / mask.count))
                                : ceil_div(params.shape.keys, kBlockKeys) + 1;
  with_half_type(params.dtype, [&](auto type) {
    with_tile_columns(store.layout.columns, [&](auto columns) {
      gpu::launch_chained(context, true, write_blocks<type.value, columns.value>,
                          {dim3(gpu::grid_size(head_count(params) * parts), store.orders), kThreads,
                           sizeof(WriterStorage<columns.value>)},
                          params, parts);
    });
  });
}

}  // namespace skiptile::attention
