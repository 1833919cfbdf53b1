// Copies a block of k and v into the regrouped order, appends its runs' means, and notes how much
// the means leave out. In 8 bits it rounds the block on its way.
#include "adaptive/steps.cuh"
#include "attention/quantize/block_writer.cuh"

namespace skiptile::adaptive {
namespace {

constexpr int kRowThreads = 4;
constexpr int kThreads = kBlockKeys * kRowThreads;
constexpr int kWarps = kThreads / kWarpSize;

static_assert(kThreads == attention::kWriterThreads);

template <int kColumns>
struct Storage : attention::KeyBlockTiles<kColumns> {
  attention::BlockMaxima maxima;
  float key_means[kBlockRuns][kColumns];
  int tokens[kBlockKeys];
  float squares[2][kWarps];  // of logits and of values
  float weights[2][kWarps];  // of two heads in turn
};

struct Placing {
  Heads to;
  int channels;
  int kv_head;

  __device__ uint16_t* row(int at) const {
    return static_cast<uint16_t*>(to.data) + to.offset(0, at, kv_head);
  }
};

template <class Tile>
__device__ __forceinline__ void copy_out(Tile& tile, const Placing& placing, int first_row) {
  const int chunk = threadIdx.x % Tile::kChunks;
  if (8 * chunk >= placing.channels) return;
#pragma unroll
  for (int step = 0; step < kBlockKeys; step += kThreads / Tile::kChunks) {
    const int row = step + threadIdx.x / Tile::kChunks;
    reinterpret_cast<uint4*>(placing.row(first_row + row))[chunk] = tile.chunk(row, chunk);
  }
}

// Of a pair of channels. Rows past the last key are zeros.
template <DType kType, class Tile>
__device__ __forceinline__ float2 mean_of_run(Tile& tile, int run, int pair, int keys) {
  const float share = 1.0F / clamped(keys - run * kRunKeys, 1, kRunKeys);
  float2 mean{};
#pragma unroll 8
  for (int row = 0; row < kRunKeys; ++row) {
    const auto* words = reinterpret_cast<uint32_t*>(&tile.chunk(run * kRunKeys + row, pair / 4));
    const float2 values = gpu::unpack_halves<kType>(words[pair % 4]);
    mean = {fmaf(values.x, share, mean.x), fmaf(values.y, share, mean.y)};
  }
  return mean;
}

// The sum of term(distance from `centre`, weight) over a thread's share of its row.
template <DType kType, class Tile, class Term>
__device__ __forceinline__ float sum_row(Tile& tile, int channels, const float* centre,
                                         const float* weights, Term term) {
  using Floats = gpu::Packet<float, 8>;
  float sum = 0;
  for (int chunk = threadIdx.x % kRowThreads; 8 * chunk < channels; chunk += kRowThreads) {
    float values[8];
    gpu::unpack_vector<kType>(tile.chunk(threadIdx.x / kRowThreads, chunk), values);
    const Floats from = reinterpret_cast<const Floats*>(centre)[chunk];
    const Floats weight = reinterpret_cast<const Floats*>(weights)[chunk];
#pragma unroll
    for (int at = 0; at < 8; ++at) sum += term(values[at] - from[at], weight[at]);
  }
  return sum;
}

// `block` counts the placed rows.
template <DType kType, int kColumns>
__device__ __forceinline__ void quantise(const GpuEntry& entry, Storage<kColumns>& shared,
                                         int kv_head, int block, int rows) {
  const attention::QuantisedKeys& store = entry.quantised;
  attention::write_block<kType>(shared, Sight::lowest(rows), store.channels[kv_head],
                                store.layout.float8, shared.maxima, store.block(kv_head, block));
}

template <DType kType, int kColumns>
__global__ void __launch_bounds__(kThreads, 4) place_block(const __grid_constant__ GpuEntry entry) {
  auto& shared = gpu::shared_storage<Storage<kColumns>>();
  const Shape& shape = entry.shape;
  if (entry.key_count() == 0) return;
  const int kv_head = blockIdx.x / entry.most_blocks();
  const int block = blockIdx.x % entry.most_blocks();
  const int side = shape.heads + kv_head;
  const int keys = clamped(entry.key_count() - block * kBlockKeys, 0, kBlockKeys);
  if (threadIdx.x < kBlockKeys) {
    const int* order = entry.order + entry.first_token(side) + block * kBlockKeys;
    shared.tokens[threadIdx.x] = threadIdx.x < keys ? order[threadIdx.x] : -1;
  }
  __syncthreads();
  const auto token_of = [&](int row) { return shared.tokens[row]; };
  attention::load_tile<kThreads, 4>(shared.k, {entry.k, 0, kv_head, shape.head_dim}, threadIdx.x,
                                    token_of);
  attention::load_tile<kThreads, 4>(shared.v, {entry.v, 0, kv_head, shape.value_dim}, threadIdx.x,
                                    token_of);
  attention::await_tile();

  const Placing placed_k{entry.placed_keys(), shape.head_dim, kv_head};
  const Placing placed_v{entry.placed_values(), shape.value_dim, kv_head};
  if (entry.quantises) quantise<kType>(entry, shared, kv_head, block, keys);
  if (!entry.quantises || entry.tolerance > 0) {  // its probes read 16 bits
    copy_out(shared.k, placed_k, block * kBlockKeys);
    copy_out(shared.v, placed_v, block * kBlockKeys);
  }
  constexpr int kPairs = kColumns / 2;
  for (int item = threadIdx.x; item < 2 * kBlockRuns * kPairs; item += kThreads) {
    const int pair = item % kPairs;
    const int run = item / kPairs % kBlockRuns;
    const bool of_keys = item < kBlockRuns * kPairs;
    const float2 mean = mean_of_run<kType>(of_keys ? shared.k : shared.v, run, pair, keys);
    if (of_keys) reinterpret_cast<float2*>(shared.key_means[run])[pair] = mean;
    if (2 * pair >= (of_keys ? shape.head_dim : shape.value_dim)) continue;
    const int summary = entry.first_summary() + block * kBlockRuns + run;
    reinterpret_cast<uint32_t*>(of_keys ? placed_k.row(summary) : placed_v.row(summary))[pair] =
        gpu::pack_halves<kType>(mean.x, mean.y);
  }
  if (keys < kBlockKeys) return;  // a short block is always taken
  __syncthreads();

  const int warp = threadIdx.x / kWarpSize;
  const float* run_mean = shared.key_means[threadIdx.x / kRowThreads / kRunKeys];
  const float* mean_value = entry.mean(side + shape.kv_heads);
  const float logit_squares = sum_lanes(
      sum_row<kType>(shared.k, shape.head_dim, run_mean, entry.projections[side].metric,
                     [](float distance, float metric) { return metric * distance * distance; }));
  const float value_squares =
      sum_lanes(sum_row<kType>(shared.v, shape.value_dim, mean_value, mean_value,
                               [](float distance, float) { return distance * distance; }));
  if (lane_index() == 0) {
    shared.squares[0][warp] = logit_squares;
    shared.squares[1][warp] = value_squares;
  }
  // How many times its summary's weight a run gets from the mean query of a head.
  const float scale = entry.negate_q ? -entry.log2_scale : entry.log2_scale;
  float hidden = 1;
  for (int member = 0; member < shape.group(); ++member) {
    const float product = sum_lanes<1, kRowThreads>(sum_row<kType>(
        shared.k, shape.head_dim, run_mean, entry.mean(kv_head * shape.group() + member),
        [](float distance, float query) { return distance * query; }));
    const float weight = attention::fast_exp2(lesser(product * scale, kLargestHiddenExponent));
    const float of_warp = sum_lanes<kRowThreads>(weight / kRunKeys);
    if (lane_index() == 0) shared.weights[member % 2][warp] = of_warp;
    __syncthreads();
    const float of_run =
        sum_lanes<1, kWarps / kBlockRuns>(shared.weights[member % 2][threadIdx.x % kWarps]);
    hidden = fmaxf(hidden, fmaxf(of_run, __shfl_xor_sync(kAllLanes, of_run, kWarps / kBlockRuns)));
  }
  if (warp != 0) return;
  const float logits = sum_lanes<1, kWarps>(shared.squares[0][threadIdx.x % kWarps]);
  const float values = sum_lanes<1, kWarps>(shared.squares[1][threadIdx.x % kWarps]);
  if (threadIdx.x != 0) return;
  entry.spreads[int64_t{kv_head} * entry.padded_blocks() + block] =
      spread_of(logits, values, hidden);
}

// With one block more, for a tile to hang over.
template <DType kType, int kColumns>
__global__ void __launch_bounds__(kThreads)
    quantise_summaries(const __grid_constant__ GpuEntry entry) {
  auto& shared = gpu::shared_storage<Storage<kColumns>>();
  if (entry.key_count() == 0) return;
  const int kv_head = blockIdx.x / (entry.list_words() + 1);
  const int first_run = blockIdx.x % (entry.list_words() + 1) * kBlockKeys;
  const int first = entry.first_summary() + first_run;
  const int rows = ceil_div(entry.key_count(), kRunKeys) - first_run;
  const auto row_of = [&](int row) { return row < rows ? first + row : -1; };
  attention::load_tile<kThreads, 1>(
      shared.k, {entry.placed_keys(), 0, kv_head, entry.shape.head_dim}, threadIdx.x, row_of);
  attention::load_tile<kThreads, 1>(
      shared.v, {entry.placed_values(), 0, kv_head, entry.shape.value_dim}, threadIdx.x, row_of);
  attention::await_tile();
  quantise<kType>(entry, shared, kv_head, first / kBlockKeys, rows);
}

}  // namespace

void place_and_summarise(const Context& context, const GpuEntry& entry) {
  const Shape& shape = entry.shape;
  const unsigned blocks = gpu::grid_size(int64_t{shape.kv_heads} * entry.most_blocks());
  with_type_and_columns(
      entry.dtype, greater(shape.head_dim, shape.value_dim), [&](auto type, auto columns) {
        gpu::launch(context, place_block<type.value, columns.value>,
                    {blocks, kThreads, sizeof(Storage<columns.value>)}, entry);
        if (!entry.quantises) return;
        gpu::launch(context, quantise_summaries<type.value, columns.value>,
                    {gpu::grid_size(int64_t{shape.kv_heads} * (entry.list_words() + 1)), kThreads,
                     sizeof(Storage<columns.value>)},
                    entry);
      });
}

}  // namespace skiptile::adaptive
