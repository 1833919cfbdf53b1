// Ranks each pair of a tile and a block by the mean square of its samples' shares. One kernel
// leaves each sample's sums by block, so that a second can find the shares without another product.
#include "adaptive/route/sample_warp.cuh"
#include "attention/lists/list_rules.cuh"

namespace skiptile::adaptive {
namespace {

using attention::half_of;
using attention::LogSum;

constexpr int kWarpUnits = kWarpSamples / kUnitSamples;
constexpr int kBlockUnits = kSampleWarps * kWarpUnits;
constexpr int kSplitBlocks = 48;
constexpr int kRankWarps = 4;

// A block takes some units of a kv head, and a split of the keys.
template <DType kType, int kColumns>
__global__ void __launch_bounds__(kSampleThreads, kColumns > 128 ? 2 : 3)
    take_logs(const __grid_constant__ GpuEntry entry, const __grid_constant__ Slab slab,
              int splits) {
  auto& shared = gpu::shared_storage<SampleStorage<kColumns>>();
  const Shape& shape = entry.shape;
  const Sight& sight = entry.decisions->sight;
  const int groups = ceil_div(slab.units(), kBlockUnits);
  const int first_unit = blockIdx.x % groups * kBlockUnits;
  const int first_block = blockIdx.x / groups % splits * kSplitBlocks;
  const int kv_head = blockIdx.x / groups / splits;
  const auto unit_at = [&](int unit) { return lesser(first_unit + unit, slab.units() - 1); };
  const auto row_of = [&](int unit, int sample) {
    return sample_row(shape.queries, slab.tile(unit_at(unit)), sample);
  };
  const int end = lesser(sight.blocks_for(row_of(kBlockUnits - 1, kUnitSamples - 1)),
                         first_block + kSplitBlocks);
  if (first_block >= end) return;
  attention::load_rows<kSampleThreads, 1>(
      shared.samples, entry.q, shape.head_dim, entry.negate_q, threadIdx.x, [&](int row) {
        const int unit = row / kUnitSamples;
        return attention::RowPlace{
            entry.q.offset(0, row_of(unit, row % kUnitSamples), slab.head(kv_head, unit_at(unit))),
            true};
      });
  attention::await_tile();
  SampleWarp<kType, kColumns> warp(shared);

  const int warp_unit = threadIdx.x / kWarpSize * kWarpUnits;
  // Before it, only a mask hides keys.
  const int first_late = greater(sight.reach(row_of(warp_unit, 0), 0), 0) / kBlockKeys;
  const uint64_t* shown = sight.shown;
  const int own_unit = first_unit + warp_unit + lane_index() % kWarpUnits;
  float* logs = own_unit < slab.units()
                    ? slab.logs(kv_head, own_unit)[first_block].of_sample + lane_index() / 4
                    : nullptr;
  attention::OnlineSoftmax<DType::kBFloat16> softmax[kSampleStacks];
  float sums[kSampleStacks][4];  // at 0 and 2
  const auto add_weights = [&](int box, int step) {
    const int block = first_block + box;
    const bool hides = block >= first_late || (shown != nullptr && shown[block] != ~0ULL);
#pragma unroll
    for (int stack = 0; stack < kSampleStacks; ++stack) {
      auto& logits = warp.products.logits[stack];
#pragma unroll
      for (int half = 0; half < 2 && hides; ++half) {
        const int row = row_of(warp_unit + 2 * stack + half, lane_index() / 4);
        attention::hide_unseen(logits, 0, half, sight.seen_by(row, block) >> step * kStepKeys);
      }
      if (step == 0) sums[stack][0] = sums[stack][1] = sums[stack][2] = sums[stack][3] = 0;
      if (softmax[stack].weigh(logits, entry.log2_scale)) softmax[stack].rescale(sums[stack]);
#pragma unroll
      for (int value = 0; value < kStepLogits; ++value)
        sums[stack][2 * half_of(value)] += logits[value];
    }
  };
  const auto store_logs = [&](int box) {
    float rows[kWarpUnits];
    float origin = 0;
#pragma unroll
    for (int at = 0; at < kWarpUnits; ++at) {
      rows[at] = sums[at / 2][at % 2 * 2];
      if (at == lane_index() % kWarpUnits) origin = softmax[at / 2].origin(at % 2);
    }
    const float log = origin * entry.log2_scale + attention::fast_log2(sum_and_deal<1>(rows));
    if (logs != nullptr) logs[box * kUnitSamples] = log;
  };
  warp.pass({entry.k, 0, kv_head, shape.head_dim},
            {first_block * kBlockKeys, lesser(end * kBlockKeys, sight.keys)}, add_weights,
            store_logs);
}

// A warp for each unit.
__global__ void __launch_bounds__(kRankWarps* kWarpSize)
    rank_units(const __grid_constant__ GpuEntry entry, const __grid_constant__ Slab slab) {
  const Sight sight = entry.decisions->sight;
  const int index = blockIdx.x * kRankWarps + threadIdx.x / kWarpSize;
  const int kv_head = index / slab.units();
  const int unit = index % slab.units();
  if (sight.keys == 0 || kv_head >= entry.shape.kv_heads) return;
  const int head = slab.head(kv_head, unit);
  const int tile = slab.tile(unit);
  const Interval rows = entry.tiles()[tile];
  const int blocks = sight.blocks_for(rows.end - 1);
  const BlockLogs* logs = slab.logs(kv_head, unit);

  LogSum sums[kUnitSamples];
#pragma unroll
  for (LogSum& sum : sums) sum = LogSum::empty();
#pragma unroll 4
  for (int block = lane_index(); block < blocks; block += kWarpSize) {
    const BlockLogs own = logs[block];
#pragma unroll
    for (int at = 0; at < kUnitSamples; ++at) sums[at].add(LogSum::of_log(own.of_sample[at]));
  }
  BlockLogs totals;
#pragma unroll
  for (int at = 0; at < kUnitSamples; ++at) {
    sums[at].add_lanes<1, kWarpSize>();
    totals.of_sample[at] = sums[at].log2();
  }

  Rank* ranks = entry.ranks_of(head, tile);
  const int first_key = entry.decisions->first_key;
#pragma unroll 4
  for (int block = lane_index(); block < entry.padded_blocks(); block += kWarpSize) {
    ranks[block] = block < blocks ? causal_rank(sight, first_key, rows, block,
                                                score_of(logs[block], totals), head)
                                  : 0;
  }
  int pairs = 0;
  const auto count_pairs = [&](int block) {
    for (int row = rows.begin + lane_index(); row < rows.end; row += kWarpSize) {
      pairs += __popcll(sight.seen_by(row, block));
    }
  };
  int block = blocks - 1;
  for (; block >= 0 && is_near(sight, rows, block); --block) count_pairs(block);
  if (first_key / kBlockKeys <= block) count_pairs(first_key / kBlockKeys);
  pairs = __reduce_add_sync(kAllLanes, pairs);
  if (lane_index() == 0)
    atomicAdd(reinterpret_cast<unsigned long long*>(&entry.decisions->spent), pairs);
}

}  // namespace

void rank_by_samples(const Context& context, const GpuEntry& entry) {
  const Shape& shape = entry.shape;
  for (int at = 0; at < entry.slabs().count(); ++at) {
    const Interval tiles = entry.slabs()[at];
    const Slab slab(shape, tiles, entry.logs);
    const int keys = shape.keys - greater(shape.queries - tiles.end * kTileQueries, 0);
    const int splits = greater(ceil_div(keys, kSplitBlocks * kBlockKeys), 1);
    const int64_t blocks = int64_t{shape.kv_heads} * splits * ceil_div(slab.units(), kBlockUnits);
    with_type_and_columns(entry.dtype, shape.head_dim, [&](auto type, auto columns) {
      gpu::launch(context, take_logs<type.value, columns.value>,
                  {gpu::grid_size(blocks), kSampleThreads, sizeof(SampleStorage<columns.value>)},
                  entry, slab, splits);
    });
    const int64_t units = int64_t{shape.kv_heads} * slab.units();
    gpu::launch(context, rank_units,
                {gpu::grid_size(ceil_div(units, kRankWarps)), kRankWarps * kWarpSize}, entry, slab);
  }
}

}  // namespace skiptile::adaptive
