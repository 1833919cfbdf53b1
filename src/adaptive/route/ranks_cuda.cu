// Ranks each pair of a tile and a block by the squared error that the block's summaries would make.
// A warp takes a tile, and passes twice over the summaries: for its samples' sums, then their
// shares.
#include "adaptive/route/sample_warp.cuh"

namespace skiptile::adaptive {
namespace {

using attention::column_step;
using attention::fast_exp2;
using attention::half_of;
using attention::kWordBlocks;
using attention::LogSum;

static_assert(kTileSamples == kWarpSamples, "a warp takes a tile");

template <int kColumns>
struct Storage {
  SampleStorage<kColumns> tiles;
  // For each warp, which has no registers for it.
  struct {
    Rank* ranks;  // null past the last tile
    const float* spreads;
    int seed;
  } outputs[kSampleWarps];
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
__device__ __forceinline__ void end_runs(float (&logits)[kStepLogits], int keys, float log2_scale) {
  keys = greater(keys, 0);
  const float short_run = __fdividef(__log2f(1.0F * (keys % kRunKeys) / kRunKeys), log2_scale);
  const int whole = keys / kRunKeys - attention::first_column();
#pragma unroll
  for (int value = 0; value < kStepLogits; ++value) {
    if (column_step(value) == whole) logits[value] += short_run;
    if (column_step(value) > whole) logits[value] = -kInfinity;
  }
}

// Over this thread's columns.
__device__ __forceinline__ void add_weights(const float (&logits)[kStepLogits], float log2_scale,
                                            LogSum (&sums)[2]) {
  float origins[2] = {sums[0].origin, sums[1].origin};
#pragma unroll
  for (int value = 0; value < kStepLogits; ++value) {
    origins[half_of(value)] = fmaxf(origins[half_of(value)], logits[value]);
  }
  float totals[2] = {};
#pragma unroll
  for (int value = 0; value < kStepLogits; ++value) {
    totals[half_of(value)] += fast_exp2((logits[value] - origins[half_of(value)]) * log2_scale);
  }
  sums[0].add({origins[0], totals[0]}, log2_scale);
  sums[1].add({origins[1], totals[1]}, log2_scale);
}

template <DType kType, int kColumns>
__global__ void __launch_bounds__(kSampleThreads, kColumns > 128 ? 2 : 3)
    rank_tiles(const __grid_constant__ GpuEntry entry) {
  auto& storage = gpu::shared_storage<Storage<kColumns>>();
  auto& shared = storage.tiles;
  const int keys = entry.key_count();
  if (keys == 0) return;
  const Pieces tiles = entry.tiles();
  const int head_blocks = ceil_div(tiles.count(), kSampleWarps);
  const int head = blockIdx.x / head_blocks;
  const int kv_head = entry.shape.kv_head(head);
  const int tile = blockIdx.x % head_blocks * kSampleWarps + threadIdx.x / kWarpSize;
  const int rows = tiles[tile].size();  // not positive past the last tile
  if (lane_index() == 0) {
    storage.outputs[threadIdx.x / kWarpSize] = {
        rows > 0 ? entry.ranks_of(head, tile) : nullptr,
        entry.spreads + int64_t{kv_head} * entry.padded_blocks(), head * kMostTiles + tile};
  }
  take_samples<kType>(entry, head, tiles[tile], shared.samples);
  __syncwarp();
  SampleWarp<kType, kColumns> warp(shared);
  auto& logits = warp.products.logits;
  const int words = ceil_div(keys, kWordBlocks * kBlockKeys);
  const float log2_scale = entry.log2_scale;
  const Heads placed = entry.regrouped_keys();
  const auto for_summaries = [&](auto on_step, auto on_word) {
    const int first = entry.first_summary();
    const auto end_and_step = [&](int word, int step) {
      if (word + 1 == words) {
#pragma unroll
        for (auto& stack : logits)
          end_runs(stack, keys - (2 * word + step) * kStepKeys * kRunKeys, log2_scale);
      }
      on_step(step);
    };
    warp.pass({placed, 0, kv_head, entry.shape.head_dim}, {first, first + ceil_div(keys, kRunKeys)},
              end_and_step, on_word);
  };

  LogSum sums[kSampleStacks][2] = {{LogSum::empty(), LogSum::empty()},
                                   {LogSum::empty(), LogSum::empty()}};
  for_summaries(
      [&](int /*step*/) {
#pragma unroll
        for (int stack = 0; stack < kSampleStacks; ++stack) {
          add_weights(logits[stack], log2_scale, sums[stack]);
        }
      },
      [](int /*word*/) {});
  // From here on, a total holds the factor for a squared weight.
#pragma unroll
  for (int at = 0; at < 2 * kSampleStacks; ++at) {
    LogSum& sum = sums[at / 2][at % 2];
    sum.add_lanes<1, 4>(log2_scale);
    const Interval members = Pieces{rows, tiles.size / kTileSamples}[8 * at + lane_index() / 4];
    sum.total = __fdividef(greater(members.size(), 0), rows * sum.total * sum.total);
  }

  float shares[8];
  const auto add_shares = [&](int step) {
#pragma unroll
    for (int at = 0; at < 4; ++at) shares[4 * step + at] = 0;
#pragma unroll
    for (int stack = 0; stack < kSampleStacks; ++stack) {
#pragma unroll
      for (int value = 0; value < kStepLogits; value += 2) {
        const auto [origin, factor] = sums[stack][half_of(value)];
        const float weight = fast_exp2((logits[stack][value] - origin) * log2_scale) +
                             fast_exp2((logits[stack][value + 1] - origin) * log2_scale);
        shares[4 * step + value / 4] += weight * weight * factor;
      }
    }
  };
  for_summaries(add_shares, [&](int word) {
    const unsigned thread = gpu::fresh_thread_index();
    const auto [ranks, spreads, seed] = storage.outputs[thread / kWarpSize];
    const int block = word * kWordBlocks + thread % kWarpSize;
    Rank rank = rank_of(sum_and_deal<4>(shares) * spreads[block], seed, block);
    // With a short block taken, every summary that is used stands for as many keys.
    if (block >= keys / kBlockKeys) rank = block * kBlockKeys < keys ? kAlwaysTaken : 0;
    if (ranks != nullptr) ranks[block] = rank;
    ptx::prefetch_to_l1(spreads + lesser(block + kWordBlocks, entry.padded_blocks() - 1));
  });
  Rank* ranks = storage.outputs[threadIdx.x / kWarpSize].ranks;
  const int whole = keys / kBlockKeys;
  if (ranks == nullptr) return;
  for (int word = words; word < entry.list_words(); ++word) {
    ranks[word * kWordBlocks + lane_index()] = 0;
  }
  uint2 best{0, 0};  // a rank and its block
#pragma unroll 4
  for (int block = lane_index(); block < whole; block += kWarpSize) {
    if (ranks[block] >= best.x) best = {ranks[block], static_cast<unsigned>(block)};
  }
  const Rank highest = __reduce_max_sync(kAllLanes, best.x);
  const unsigned block = __reduce_max_sync(kAllLanes, best.x == highest ? best.y : 0);
  if (block % kWordBlocks == lane_index()) ranks[block] = kAlwaysTaken;
}

}  // namespace

void rank_blocks(const Context& context, const GpuEntry& entry) {
  const int64_t blocks = int64_t{entry.shape.heads} * ceil_div(entry.tiles().count(), kSampleWarps);
  with_type_and_columns(entry.dtype, entry.shape.head_dim, [&](auto type, auto columns) {
    gpu::launch(context, rank_tiles<type.value, columns.value>,
                {gpu::grid_size(blocks), kSampleThreads, sizeof(Storage<columns.value>)}, entry);
  });
}

}  // namespace skiptile::adaptive
