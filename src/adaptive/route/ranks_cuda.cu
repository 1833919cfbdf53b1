// Ranks each pair of a tile and a block by the squared error that the block's summaries would make.
// A warp takes a tile, and passes twice over the summaries: for its samples' sums, then their
// shares.
#include "adaptive/steps.cuh"

namespace skiptile::adaptive {
namespace {

using attention::column_step;
using attention::fast_exp2;
using attention::half_of;
using attention::kWordBlocks;
using attention::LogSum;

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kStacks = kTileSamples / 16;
constexpr int kRunsAtOnce = kWordBlocks * kBlockRuns;
constexpr int kStepRuns = kRunsAtOnce / 2;  // few enough logits for three blocks' registers
constexpr int kLogits = kStepRuns / 2;

template <int kColumns>
union Storage {
  gpu::SwizzledTile<kWarps * kTileSamples, kColumns> samples;  // on their way to registers
  gpu::SwizzledTile<kStepRuns, kColumns> summaries[2][2];
};

// The means of neighbouring queries among `rows`.
template <DType kType, class Tile>
__device__ __forceinline__ void take_samples(const GpuEntry& entry, int head, Interval rows,
                                             Tile& samples) {
  constexpr int kBatch = kTileQueries / kTileSamples;
  const int* order = entry.order + entry.first_token(head) + rows.begin;
  const Pieces members{rows.size(), entry.tiles().size / kTileSamples};
  const int chunk = lane_index() % Tile::kChunks;
  const bool has_column = 8 * chunk < entry.shape.head_dim;
  Side(entry, head).with_reader([&](auto read) {
#pragma unroll 2
    for (int step = 0; step < kTileSamples; step += kWarpSize / Tile::kChunks) {
      const int sample = step + lane_index() / Tile::kChunks;
      const Interval own = members[sample];
      const float share = (entry.negate_q ? -1.0F : 1.0F) / greater(own.size(), 1);
      float mean[8] = {};
      for (int first = own.begin; first < own.end; first += kBatch) {
        uint4 words[kBatch] = {};
#pragma unroll
        for (int at = 0; at < kBatch; ++at) {
          if (has_column && first + at < own.end) words[at] = read(order[first + at], chunk);
        }
#pragma unroll
        for (const uint4 query : words) {
          float values[8];
          gpu::unpack_vector<kType>(query, values);
#pragma unroll
          for (int at = 0; at < 8; ++at) mean[at] += finite_or_zero(values[at]) * share;
        }
      }
      samples.chunk(threadIdx.x / kWarpSize * kTileSamples + sample, chunk) =
          gpu::pack_vector<kType>(mean);
    }
  });
}

// Hides the runs past the last key, and weighs a short one by its keys. `keys` may be negative.
__device__ __forceinline__ void end_runs(float (&logits)[kLogits], int keys, float log2_scale) {
  keys = greater(keys, 0);
  const float short_run = __fdividef(__log2f(1.0F * (keys % kRunKeys) / kRunKeys), log2_scale);
  const int whole = keys / kRunKeys - attention::first_column();
#pragma unroll
  for (int value = 0; value < kLogits; ++value) {
    if (column_step(value) == whole) logits[value] += short_run;
    if (column_step(value) > whole) logits[value] = -kInfinity;
  }
}

// Over this thread's columns.
__device__ __forceinline__ void add_weights(const float (&logits)[kLogits], float log2_scale,
                                            LogSum (&sums)[2]) {
  float origins[2] = {sums[0].origin, sums[1].origin};
#pragma unroll
  for (int value = 0; value < kLogits; ++value) {
    origins[half_of(value)] = fmaxf(origins[half_of(value)], logits[value]);
  }
  float totals[2] = {};
#pragma unroll
  for (int value = 0; value < kLogits; ++value) {
    totals[half_of(value)] += fast_exp2((logits[value] - origins[half_of(value)]) * log2_scale);
  }
  sums[0].add({origins[0], totals[0]}, log2_scale);
  sums[1].add({origins[1], totals[1]}, log2_scale);
}

// A thread has 8 blocks of its rows. Returns block `lane` of all rows.
__device__ __forceinline__ float sum_rows(float (&blocks)[8]) {
#pragma unroll
  for (int kept = 4; kept > 0; kept /= 2) {
    const bool upper = (threadIdx.x & 4 * kept) != 0;
#pragma unroll
    for (int at = 0; at < kept; ++at) {
      const float low = blocks[at];
      const float high = blocks[at + kept];
      blocks[at] = (upper ? high : low) + __shfl_xor_sync(kAllLanes, upper ? low : high, 4 * kept);
    }
  }
  return blocks[0];
}

template <DType kType, int kColumns>
__global__ void __launch_bounds__(kThreads, kColumns > 128 ? 2 : 3)
    rank_tiles(const __grid_constant__ GpuEntry entry) {
  auto& shared = gpu::shared_storage<Storage<kColumns>>();
  const int keys = entry.real_count();
  if (keys == 0) return;
  const Pieces tiles = entry.tiles();
  const int head_blocks = ceil_div(tiles.count(), kWarps);
  const int head = blockIdx.x / head_blocks;
  const int kv_head = entry.shape.kv_head(head);
  const int tile = blockIdx.x % head_blocks * kWarps + threadIdx.x / kWarpSize;
  const int rows = tiles[tile].size();  // not positive past the last tile
  take_samples<kType>(entry, head, tiles[tile], shared.samples);
  __syncwarp();
  uint32_t samples[kStacks][kColumns / 16][4];
#pragma unroll
  for (int stack = 0; stack < kStacks; ++stack) {
    const int row = threadIdx.x / kWarpSize * kTileSamples + 16 * stack + lane_index() % 16;
#pragma unroll
    for (int step = 0; step < kColumns / 16; ++step) {
      const uint4& chunk = shared.samples.chunk(row, 2 * step + lane_index() / 16);
      ptx::load_matrices(samples[stack][step], ptx::shared_address(&chunk));
    }
  }

  const int words = ceil_div(keys, kWordBlocks * kBlockKeys);
  const float log2_scale = entry.log2_scale;
  const int channels = entry.shape.head_dim;
  const uint16_t* summaries =
      entry.placed_k + entry.placed_keys().offset(0, entry.first_summary(), kv_head);
  const auto load = [&](int word) {
    constexpr int kChunks = kColumns / 8;
    const int chunk = threadIdx.x % kChunks;
    const int first = word * kRunsAtOnce;
    const int runs = 8 * chunk < channels ? ceil_div(keys, kRunKeys) - first : 0;
    const uint16_t* from = summaries + int64_t{first} * channels + 8 * chunk;
#pragma unroll 1
    for (int row = threadIdx.x / kChunks; row < kStepRuns; row += kThreads / kChunks) {
#pragma unroll
      for (int step = 0; step < 2; ++step) {
        const int run = step * kStepRuns + row;
        ptx::copy_async(ptx::shared_address(&shared.summaries[word % 2][step].chunk(row, chunk)),
                        from + run * channels, run < runs);
      }
    }
  };
  attention::WarpAttention<kType, kColumns, kStacks, kStepRuns> warp;
  // Calls on_step(step) with the logits of each half of a word's runs, and then on_word(word).
  const auto for_summaries = [&](auto on_step, auto on_word) {
    __syncthreads();
    load(0);
#pragma unroll 1
    for (int word = 0; word < words; ++word) {
      attention::await_tile();
      if (word + 1 < words) load(word + 1);
#pragma unroll
      for (int step = 0; step < 2; ++step) {
        warp.multiply_keys(shared.summaries[word % 2][step], [&](uint32_t* a, int stack, int at) {
#pragma unroll
          for (int part = 0; part < 4; ++part) a[part] = samples[stack][at][part];
        });
        if (word + 1 == words) {
#pragma unroll
          for (auto& logits : warp.logits) {
            end_runs(logits, keys - (2 * word + step) * kStepRuns * kRunKeys, log2_scale);
          }
        }
        on_step(step);
      }
      on_word(word);
    }
  };

  LogSum sums[kStacks][2] = {{LogSum::empty(), LogSum::empty()},
                             {LogSum::empty(), LogSum::empty()}};
  for_summaries(
      [&](int /*step*/) {
#pragma unroll
        for (int stack = 0; stack < kStacks; ++stack) {
          add_weights(warp.logits[stack], log2_scale, sums[stack]);
        }
      },
      [](int /*word*/) {});
  // From here on, a total holds the factor for a squared weight.
#pragma unroll
  for (int at = 0; at < 2 * kStacks; ++at) {
    LogSum& sum = sums[at / 2][at % 2];
    for (const int lanes : {1, 2}) {
      sum.add({__shfl_xor_sync(kAllLanes, sum.origin, lanes),
               __shfl_xor_sync(kAllLanes, sum.total, lanes)},
              log2_scale);
    }
    const Interval members = Pieces{rows, tiles.size / kTileSamples}[8 * at + lane_index() / 4];
    sum.total = __fdividef(greater(members.size(), 0), rows * sum.total * sum.total);
  }

  Rank* ranks = entry.ranks_of(head, tile);
  const int whole = keys / kBlockKeys;
  uint2 best{0, 0};  // a rank and its block
  float shares[8];
  const auto add_shares = [&](int step) {
#pragma unroll
    for (int at = 0; at < 4; ++at) shares[4 * step + at] = 0;
#pragma unroll
    for (int stack = 0; stack < kStacks; ++stack) {
#pragma unroll
      for (int value = 0; value < kLogits; value += 2) {
        const auto [origin, factor] = sums[stack][half_of(value)];
        const float weight = fast_exp2((warp.logits[stack][value] - origin) * log2_scale) +
                             fast_exp2((warp.logits[stack][value + 1] - origin) * log2_scale);
        shares[4 * step + value / 4] += weight * weight * factor;
      }
    }
  };
  const float* spreads = entry.spreads + int64_t{kv_head} * entry.padded_blocks() + lane_index();
  float spread = spreads[0];  // read a word ahead
  for_summaries(add_shares, [&](int word) {
    const int block = word * kWordBlocks + lane_index();
    Rank rank = rank_of(sum_rows(shares) * spread, head * kMostTiles + tile, block);
    if (word + 1 < words) spread = spreads[(word + 1) * kWordBlocks];
    if (block < whole && rank >= best.x) best = {rank, static_cast<unsigned>(block)};
    // With a short block taken, every summary that is used stands for as many keys.
    if (block >= whole) rank = block * kBlockKeys < keys ? kAlwaysTaken : 0;
    if (rows > 0) ranks[block] = rank;
  });
  if (rows <= 0) return;
  for (int word = words; word < entry.list_words(); ++word) {
    ranks[word * kWordBlocks + lane_index()] = 0;
  }
  const Rank highest = __reduce_max_sync(kAllLanes, best.x);
  const unsigned block = __reduce_max_sync(kAllLanes, best.x == highest ? best.y : 0);
  if (block % kWordBlocks == lane_index()) ranks[block] = kAlwaysTaken;
}

}  // namespace

void rank_blocks(const Context& context, const GpuEntry& entry) {
  const int64_t blocks = int64_t{entry.shape.heads} * ceil_div(entry.tiles().count(), kWarps);
  with_type_and_columns(entry.dtype, entry.shape.head_dim, [&](auto type, auto columns) {
    gpu::launch(context, rank_tiles<type.value, columns.value>,
                {gpu::grid_size(blocks), kThreads, sizeof(Storage<columns.value>)}, entry);
  });
}

}  // namespace skiptile::adaptive
