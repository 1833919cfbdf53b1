// Measures the error of sampled queries at many densities, in one pass over k and v. The sums of
// all levels would be too many for whole values, so each 16 probes fold the channels to
// kFoldedChannels with signs of their own. That keeps squared norms, on average.
#include "adaptive/steps.cuh"
#include "attention/lists/list_rules.cuh"
#include "cuda/warp.cuh"

namespace skiptile::adaptive {
namespace {

using attention::first_column;
using attention::half_of;

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kLogits = kBlockKeys / 2;
constexpr int kKeyGroups = kBlockKeys / 16;

template <int kColumns>
struct Storage {
  static constexpr int kStacks = kColumns > 128 ? 1 : 2;
  static constexpr int kRows = kWarps * kStacks * 16;

  gpu::SwizzledTile<kRows, kColumns> q;
  gpu::SwizzledTile<kBlockKeys, kColumns> k;
  gpu::SwizzledTile<kBlockKeys, kColumns> v;
  int tokens[kRows];
  int rows[kRows];
  Rank thresholds[kLevels];
  Sight sight;
};

// A bit for each eight channels. Between them a head's warps have the rows of a Hadamard matrix, so
// what all probes have in common is measured without noise.
__device__ uint32_t signs_of(int head, int warp) {
  uint32_t signs = scrambled(head, lane_index() / 4);
  for (int step = 0; step < 16; ++step) signs ^= __popc(warp & step) % 2 * 3U << 2 * step;
  return signs;
}

// A block's folded values, as each stack's operands for 16 keys at a time.
template <DType kType, int kStacks, class Tile>
__device__ __forceinline__ void fold_values(const Tile& values, uint32_t signs,
                                            uint32_t (&folded)[kStacks][kKeyGroups][2]) {
  using Pair = std::conditional_t<kType == DType::kBFloat16, __nv_bfloat162, __half2>;
  const auto add = [](uint32_t sum, uint32_t factor, uint32_t pair) {
    return bits_as<uint32_t>(__hfma2(reinterpret_cast<Pair&>(factor), reinterpret_cast<Pair&>(pair),
                                     reinterpret_cast<Pair&>(sum)));
  };
  const auto both = [](float value) { return gpu::pack_halves<kType>(value, value); };
  asm volatile("" : "+r"(signs));  // or each sign would hold a register
  const uint32_t at =
      ptx::shared_address(&values) + values.offset(lane_index() % 16, lane_index() / 16);
  uint32_t sums[kKeyGroups][4] = {};  // of the even eights of channels, and of the odd ones
#pragma unroll
  for (int step = 0; step < Tile::kChunks / 2; ++step) {
#pragma unroll
    for (int group = 0; group < kKeyGroups; ++group) {
      uint32_t parts[4];
      ptx::load_matrices_transposed(parts, values.along(at, step) + 16 * group * Tile::kRowBytes);
#pragma unroll
      for (int part = 0; part < 4; ++part) {
        constexpr float kSize = 1.0F / 32;  // keeps fp16 in range
        const bool negates = (signs >> (2 * step + part / 2) & 1) != 0;
        sums[group][part] =
            add(sums[group][part], negates ? both(-kSize) : both(kSize), parts[part]);
      }
    }
  }
#pragma unroll
  for (int stack = 0; stack < kStacks; ++stack) {
#pragma unroll
    for (int part = 0; part < 2 * kKeyGroups; ++part) {
      const uint32_t* pair = sums[part / 2] + part % 2;
      folded[stack][part / 2][part % 2] = add(pair[0], both(stack == 0 ? 1 : -1), pair[2]);
    }
  }
}

// A warp's 16 probes. Each slot of their sums is one thread's, so its additions keep their order.
template <DType kType>
class ProbeStack {
 public:
  // `levels` are those at which the thread's two rows skip the block.
  __device__ __forceinline__ void add(const float (&logits)[kLogits],
                                      const uint32_t (&values)[kKeyGroups][2],
                                      const GpuEntry& entry, ProbeSums* const (&sums)[2],
                                      const int* levels) {
    // A summary's logit is the mean of its run's, and its value the mean of theirs.
    float weights[kLogits + 4] = {};
    float* run_weights = weights + kLogits;  // by half, then run
#pragma unroll
    for (int value = 0; value < kLogits; ++value) {
      weights[value] = logits[value];
      run_weights[2 * half_of(value) + value / 16] += logits[value] / kRunKeys;
    }
#pragma unroll
    for (int at = 0; at < 4; ++at) {
      run_weights[at] = entry.causal ? -kInfinity : sum_lanes<1, 4>(run_weights[at]);
    }
    if (softmax_.weigh(weights, entry.log2_scale)) rescale(sums);

    float exact[4] = {};
    float summarised[4] = {};
#pragma unroll
    for (int group = 0; group < kKeyGroups; ++group) {
      uint32_t of_keys[4];
      uint32_t of_runs[4];
#pragma unroll
      for (int at = 0; at < 4; ++at) {
        const float* pair = weights + 8 * group + 2 * at;
        const float run = run_weights[at % 2 * 2 + group / 2];
        of_keys[at] = gpu::pack_halves<kType>(pair[0], pair[1]);
        of_runs[at] = gpu::pack_halves<kType>(run, run);
      }
      ptx::mma<kType>(exact, of_keys, values[group]);
      ptx::mma<kType>(summarised, of_runs, values[group]);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float weight = 0;
#pragma unroll
      for (int value = 0; value < kLogits; ++value) {
        if (half_of(value) == half) weight += weights[value];
      }
      weight = sum_lanes<1, 4>(weight);
      weights_[2 * half] += weight;
      const int slot = levels[half] - 1;
#pragma unroll
      for (int at = 2 * half; at < 2 * half + 2; ++at) {
        values_[at] += exact[at];
        if (slot < 0) continue;
        atomicAdd(&sums[half]->values[slot][first_column() + at % 2], summarised[at] - exact[at]);
      }
      if (slot < 0 || first_column() != 0) continue;
      const float of_runs = kRunKeys * (run_weights[2 * half] + run_weights[2 * half + 1]);
      atomicAdd(&sums[half]->weights[slot], of_runs - weight);
    }
  }

  __device__ __forceinline__ static void clear(ProbeSums& sums) {
#pragma unroll 4
    for (int slot = 0; slot < kLevels; ++slot) {
      *reinterpret_cast<float2*>(sums.values[slot] + first_column()) = {};
      if (first_column() == 0) sums.weights[slot] = 0;
    }
  }

  __device__ __forceinline__ void store(int half, ProbeSums& sums) const {
    const float origin = softmax_.origin(half);
    *reinterpret_cast<float2*>(sums.values[kLevels] + first_column()) = {values_[2 * half],
                                                                         values_[2 * half + 1]};
    if (first_column() != 0) return;
    sums.weights[kLevels] = weights_[2 * half];
    sums.origin = origin;
  }

 private:
  __device__ __forceinline__ void rescale(ProbeSums* const (&sums)[2]) {
    float factors[4] = {1, 1, 1, 1};
    softmax_.rescale(factors);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float factor = factors[2 * half];
      if (factor == 1 || weights_[2 * half] == 0) continue;
#pragma unroll 4
      for (int slot = 0; slot < kLevels; ++slot) {
        auto* values = reinterpret_cast<float2*>(sums[half]->values[slot] + first_column());
        const float2 before = __ldcg(values);
        *values = {before.x * factor, before.y * factor};
        float* weight = sums[half]->weights + slot;
        if (first_column() == 0) *weight = __ldcg(weight) * factor;
      }
    }
    softmax_.rescale(values_);
    softmax_.rescale(weights_);
  }

  attention::OnlineSoftmax<kType> softmax_;
  float values_[4] = {};
  float weights_[4] = {};  // at 0 and 2
};

// A block takes some probes of a head, and a split of its keys. `round` counts the report's.
template <DType kType, int kColumns>
__global__ void __launch_bounds__(kThreads, 2)
    run_probes(const __grid_constant__ GpuEntry entry, int round) {
  using Shared = Storage<kColumns>;
  constexpr int kStacks = Shared::kStacks;
  constexpr int kGroups = kProbes / Shared::kRows;
  auto& shared = gpu::shared_storage<Shared>();
  const Shape& shape = entry.shape;
  if (entry.key_count() == 0) return;
  const bool reports = round != kForTolerance;
  const int splits = entry.probe_splits();
  const int split = blockIdx.x % splits;
  const int head = blockIdx.x / splits % shape.heads;
  const int group = kGroups - 1 - blockIdx.x / splits / shape.heads;
  if (threadIdx.x < Shared::kRows) {
    // The probes that share signs spread over all queries, or over all that see as many keys.
    const int stack = threadIdx.x / 16;
    constexpr int kGroupStacks = kWarps * kStacks;
    const int probe = entry.causal
                          ? group * Shared::kRows + threadIdx.x % 16 * kGroupStacks + stack
                          : threadIdx.x % 16 * (kProbes / 16) + group * kGroupStacks + stack;
    const int row = shared.rows[threadIdx.x] =
        reports ? report_row(shape.queries, head,
                             (probe * kReportRounds + round) * report_probes(shape.queries) /
                                 kReportProbes)
                : probe_row(shape.queries, head, probe);
    shared.tokens[threadIdx.x] = entry.token_of(head, row);
  }
  if (threadIdx.x < kLevels) {
    const Decisions& decisions = *entry.decisions;
    shared.thresholds[threadIdx.x] =
        reports ? decisions.threshold : decisions.levels[threadIdx.x].threshold;
  }
  if (threadIdx.x == 0) shared.sight = entry.decisions->sight;
  __syncthreads();
  attention::load_tile<kThreads, 2>(shared.q, {entry.q, 0, head, shape.head_dim, entry.negate_q},
                                    threadIdx.x, [&](int row) { return shared.tokens[row]; });
  const int first_row = threadIdx.x / kWarpSize * kStacks * 16;
  const auto sums_of = [&](int stack, int half) {
    const int row = group * Shared::kRows + first_row + 16 * stack + attention::row_of_half(half);
    return entry.probe_sums + (int64_t{head} * kProbes + row) * splits + split;
  };
  ProbeStack<kType> stacks[kStacks];
#pragma unroll
  for (int at = 0; at < 2 * kStacks; ++at) ProbeStack<kType>::clear(*sums_of(at / 2, at % 2));
  // The four lanes that share rows look up one each.
  const int own_row = first_row + lane_index() % (2 * kStacks) * 8 + lane_index() / 4;
  const Rank* ranks = entry.ranks_of(head, shared.rows[own_row] / entry.tiles().size);
  const uint32_t signs = signs_of(head, group * kWarps + threadIdx.x / kWarpSize);

  const Sight& sight = shared.sight;
  const Interval blocks =
      stratum_of(sight.blocks_for(shared.rows[Shared::kRows - 1]), splits, split);
  const auto load = [&](auto& tile, const Heads& placed, int channels, int block) {
    const uint64_t real_rows = sight.in_block(block);
    const attention::HeadRows rows{placed, 0, shape.kv_head(head), channels};
    if (real_rows == ~0ULL) {
      return attention::load_tile<kThreads, 4>(tile, rows, gpu::fresh_thread_index(), [&](int row) {
        __builtin_assume(block >= 0);
        return block * kBlockKeys + row;
      });
    }
    attention::load_tile<kThreads, 1>(tile, rows, gpu::fresh_thread_index(), [&](int row) {
      return (real_rows >> row & 1) != 0 ? block * kBlockKeys + row : -1;
    });
  };
  if (blocks.size() > 0) load(shared.k, entry.placed_keys(), shape.head_dim, blocks.begin);
  attention::WarpAttention<kType, kColumns, kStacks, kBlockKeys> warp;
#pragma unroll 1
  for (int block = blocks.begin; block < blocks.end; ++block) {
    const Rank rank = ranks[block];
    attention::await_tile();
    load(shared.v, entry.placed_values(), shape.value_dim, block);
    warp.multiply_keys(shared.q, first_row, shared.k);
    int own_levels = 0;
#pragma unroll
    for (const Rank threshold : shared.thresholds) own_levels += rank < threshold ? 1 : 0;
    if (sight.reach(shared.rows[own_row], block) <= 0) own_levels = 0;
    attention::await_tile();
    if (block + 1 < blocks.end) load(shared.k, entry.placed_keys(), shape.head_dim, block + 1);
    uint32_t values[kStacks][kKeyGroups][2];
    fold_values<kType>(shared.v, signs, values);
    const bool hides = sight.seen_by(shared.rows[0], block) != ~0ULL;
#pragma unroll
    for (int stack = 0; stack < kStacks; ++stack) {
#pragma unroll
      for (int half = 0; half < 2 && hides; ++half) {
        const int row = shared.rows[first_row + 16 * stack + attention::row_of_half(half)];
        attention::hide_unseen(warp.logits[stack], 0, half, sight.seen_by(row, block));
      }
      const int levels[] = {__shfl_sync(kAllLanes, own_levels, 2 * stack, 4),
                            __shfl_sync(kAllLanes, own_levels, 2 * stack + 1, 4)};
      stacks[stack].add(warp.logits[stack], values[stack], entry,
                        {sums_of(stack, 0), sums_of(stack, 1)}, levels);
    }
  }
#pragma unroll
  for (int at = 0; at < 2 * kStacks; ++at) stacks[at / 2].store(at % 2, *sums_of(at / 2, at % 2));
  attention::await_tile();  // q, if there was no block
}

// A warp merges the splits of a probe, with a lane for each slot.
__global__ void __launch_bounds__(kPartProbes* kWarpSize)
    merge_probes(const __grid_constant__ GpuEntry entry) {
  __shared__ ErrorSums probes[kPartProbes][kLevels];
  if (entry.key_count() == 0) return;
  const int warp = threadIdx.x / kWarpSize;
  const int splits = entry.probe_splits();
  const ProbeSums* sums = entry.probe_sums + (int64_t{blockIdx.x} * kPartProbes + warp) * splits;
  const int slot = lane_index();
  const float own_origin = sums[slot % splits].origin;
  float origin = own_origin;
  for (int lanes = 1; lanes < kWarpSize; lanes *= 2) {
    origin = fmaxf(origin, __shfl_xor_sync(kAllLanes, origin, lanes));
  }
  const float own_factor = attention::fast_exp2((own_origin - origin) * entry.log2_scale);
  float totals[kFoldedChannels + 1] = {};  // and the weight
#pragma unroll 4
  for (int split = 0; split < splits; ++split) {
    const float factor = __shfl_sync(kAllLanes, own_factor, split);
    if (slot > kLevels) continue;
#pragma unroll
    for (int at = 0; at < kFoldedChannels; ++at)
      totals[at] += factor * sums[split].values[slot][at];
    totals[kFoldedChannels] += factor * sums[split].weights[slot];
  }
#pragma unroll
  for (float& total : totals) {
    for (int lanes = 1; lanes < kWarpSize; lanes *= 2) {
      const float above = __shfl_down_sync(kAllLanes, total, lanes);
      if (slot + lanes < kWarpSize) total += above;
    }
  }
  const float weight = totals[kFoldedChannels];
  const bool lost = weight < kLeastKeptWeight * __shfl_sync(kAllLanes, weight, kLevels);
  double norm = 0;
  double error = 0;
#pragma unroll
  for (int at = 0; at < kFoldedChannels; ++at) {
    const float value = lost ? 0 : totals[at] / weight;
    const double exact = __shfl_sync(kAllLanes, value, kLevels);
    norm += exact * exact;
    error += (value - exact) * (value - exact);
  }
  if (slot < kLevels)
    probes[warp][slot] = isfinite(norm) ? ErrorSums::of(norm, error) : ErrorSums{};
  __syncthreads();
  if (warp >= kLevels) return;
  const ErrorSums part = add_parts(&probes[0][warp], kPartProbes, kLevels);
  if (slot == 0) entry.error_parts[int64_t{blockIdx.x} * kLevels + warp] = part;
}

__global__ void __launch_bounds__(kLevels* kWarpSize)
    choose_density(const __grid_constant__ GpuEntry entry) {
  __shared__ ErrorSums sums[kLevels];
  __shared__ Level levels[kLevels];
  if (entry.key_count() == 0) return;
  Decisions& decisions = *entry.decisions;
  const int level = threadIdx.x / kWarpSize;
  const ErrorSums own =
      add_parts(entry.error_parts + level, entry.shape.heads * (kProbes / kPartProbes), kLevels);
  if (lane_index() == 0) {
    sums[level] = own;
    levels[level] = decisions.levels[level];
  }
  __syncthreads();
  if (threadIdx.x != 0) return;
  decisions.density = least_density(levels, sums, entry.tolerance, entry.dtype, decisions.rounding);
  if (decisions.density >= 1) decisions.sight.keys = 0;
}

}  // namespace

void probe(const Context& context, const GpuEntry& entry, int round) {
  const Shape& shape = entry.shape;
  const int64_t probes = int64_t{shape.heads} * kProbes;
  with_type_and_columns(
      entry.dtype, greater(shape.head_dim, shape.value_dim), [&](auto type, auto columns) {
        using Shared = Storage<columns.value>;
        gpu::launch(context, run_probes<type.value, columns.value>,
                    {gpu::grid_size(probes / Shared::kRows * entry.probe_splits()), kThreads,
                     sizeof(Shared)},
                    entry, round);
      });
  gpu::launch(context, merge_probes,
              {gpu::grid_size(probes / kPartProbes), kPartProbes * kWarpSize}, entry);
}

void find_density_for_tolerance(const Context& context, const GpuEntry& entry) {
  probe(context, entry, kForTolerance);
  gpu::launch(context, choose_density, {1, kLevels * kWarpSize}, entry);
}

}  // namespace skiptile::adaptive
