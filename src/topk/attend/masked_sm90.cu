// The engine's kernel with a loader of k that tells each token how much of a tile it sees.
#include "attention/forward/hopper/producers.cuh"
#include "attention/forward/hopper/roles.cuh"
#include "topk/attend/masked.h"
#include "topk/attend/masked_consumer.cuh"

namespace skiptile::topk {
namespace {

namespace hopper = engine::hopper;
using engine::HopperTiling;
using engine::kBlockKeys;
using engine::lane_index;
using engine::Work;

constexpr HopperTiling kNarrowTiling{64, 64, 3, 128, 4, 4, 2, HopperTiling::kNone, 1};
constexpr HopperTiling kWideTiling{128, 128, 3, 64, 4, 4, 2, HopperTiling::kNone, 1};

struct Params : MaskedParams {
  __device__ __forceinline__ int first_position(const Work& work) const {
    const engine::Segment& segment = mask.sequences.segments[work.sequence];
    return segment.keys.size() - (segment.queries.end - work.queries.begin);
  }

  __device__ __forceinline__ void plan(int job, Work& work) const {
    EngineParams::plan(job, work);
    if (offsets == nullptr || work.queries.size() <= 0) return;
    const int first = offsets[work.sequence];
    const int end = offsets[work.sequence + 1];
    const int visible = rules.windows_in(first_position(work) + work.queries.size());
    // Selection reports offsets that pass the last row.
    const int keys = end <= shape.keys ? visible : 0;
    work.sound_keys = {first, end};
    work.runs[0] = {{{first, first + keys}}, first, ceil_div(keys, schedule.tile.keys)};
    work.run_count = 1;
  }
};

template <HopperTiling kEntry>
using Tiling = hopper::Tiling<kEntry, engine::KeyFormat::kOwn,
                              TokenRules<kEntry.keys / kBlockKeys, kEntry.rows()>>;

// Follows the lists of a job's tokens along its tiles. A lane has every 32nd token.
template <class T>
class Sights {
 public:
  __device__ Sights(const Params& params, const Work& work)
      : params_(params), work_(work), first_position_(params.first_position(work)) {}

  __device__ __forceinline__ void describe(int first_key, typename T::Rules& rules) {
    const BlockRules& blocks = params_.rules;
    const int heads = params_.schedule.tile.heads.value();
    unsigned marks = 0;
#pragma unroll 1
    for (int token = lane_index(); token < work_.queries.size(); token += gpu::kWarpSize) {
      const int end = first_position_ + token + 1;
      const bool is_compressed = params_.offsets != nullptr;
      const bool has_list =
          !is_compressed && end > blocks.dense_end() &&
          params_.mask.sequences.segments[work_.sequence].keys.size() >= params_.dense_len;
      const unsigned row = token * heads;
      const unsigned warps = (2U << (row + heads - 1) / 16) - (1U << row / 16);
#pragma unroll 1
      for (int box = 0; box < T::kKeys / kBlockKeys; ++box) {
        const int key = first_key + box * kBlockKeys;
        int seen =
            clamped((is_compressed ? blocks.windows_in(end) : end) - key, 0, int{kBlockKeys});
        if (has_list && !chose(token, key)) seen = 0;
        rules.seen[box][token] = seen;
        if (seen > 0) marks |= warps * kSees;
        if (seen < kBlockKeys) marks |= warps * kMisses;
        if (seen > 0 && seen < kBlockKeys) marks |= kCutsBox;
      }
    }
    marks = __reduce_or_sync(gpu::kAllLanes, marks);
    const unsigned warp = gpu::fresh_thread_index() % gpu::kWarpSize;
    if (warp < T::kConsumerWarps) rules.of_warp[warp] = hiding_of(warp, marks);
  }

 private:
  // Marks share a word, for want of registers. The first two begin a bit for each warp: one of its
  // rows sees a key of the tile, or misses one.
  static constexpr unsigned kSees = 1;
  static constexpr unsigned kMisses = kSees << T::kConsumerWarps;
  static constexpr unsigned kCutsBox = kMisses << T::kConsumerWarps;
  static constexpr int kCursorBits = 10;
  static_assert(kMaxListed < 1 << kCursorBits && T::kRows / gpu::kWarpSize * kCursorBits <= 64,
                "a lane's cursors share a word");

  __device__ __forceinline__ static Hiding hiding_of(unsigned warp, unsigned marks) {
    if ((marks >> warp / 4 * 4 & 0xF * kSees) == 0) return Hiding::kAllForGroup;
    if ((marks >> warp & kSees) == 0) return Hiding::kAll;
    if ((marks >> warp & kMisses) == 0) return Hiding::kNothing;
    return (marks & kCutsBox) == 0 ? Hiding::kWholeBoxes : Hiding::kSomeKeys;
  }

  __device__ __forceinline__ bool chose(int token, int key) {
    const int shift = token / gpu::kWarpSize * kCursorBits;
    const int at = static_cast<int>(cursors_ >> shift) & ((1 << kCursorBits) - 1);
    if (at == params_.lists.count) return false;
    const auto [block, inside] = params_.rules.block.divide(key);
    const auto* list = reinterpret_cast<const int32_t*>(
        params_.lists.entries.address(work_.kv_head, work_.queries.begin + token));
    if (list[at] != block) return false;
    if (inside + kBlockKeys == params_.rules.block.value()) cursors_ += uint64_t{1} << shift;
    return true;
  }

  const Params& params_;
  const Work& work_;
  const int first_position_;
  uint64_t cursors_ = 0;
};

template <class T>
__device__ __forceinline__ void load_keys(const Params& params, const CUtensorMap& map,
                                          hopper::Storage<T>& shared) {
  ptx::RingPosition<T::kKeyStages> ring;
  for (hopper::JobPosition<T> slot;; slot.advance()) {
    hopper::Job& job = shared.jobs[slot.stage];
    job.planned.wait(slot.parity);
    int left = hopper::uniform(job.key_tiles);
    if (left < 0) return;
    if (left <= hopper::kLeadTiles) job.ending.arrive_as_warp();
    Sights<T> sights(params, job.work);
#pragma unroll 1
    for (int key = 0; left > 0; key += T::kKeys, ring.advance()) {
      ptx::Barrier& full = shared.k_ring.full[ring.stage];
      shared.k_ring.empty[ring.stage].wait(ring.parity ^ 1);
      sights.describe(key, shared.rules[ring.stage]);
      __syncwarp();
      if (ptx::elect_one()) {
        full.arrive_expecting(sizeof(typename T::KeyTileData));
        hopper::load_panels(shared.k[ring.stage], 0, map, full,
                            {job.work.runs[0].first_key + key, job.work.kv_head, 0}, false);
      }
      __syncwarp();
      if (--left == hopper::kLeadTiles) job.ending.arrive_as_warp();
    }
    job.done.arrive();
  }
}

template <DType kType, class T>
__global__ void __launch_bounds__(T::kThreads, 1)
    attend_masked(const __grid_constant__ Params params,
                  const __grid_constant__ engine::TensorMaps maps,
                  const __grid_constant__ engine::HopperParams launch) {
  hopper::take_roles<kType, T, MaskedConsumer<kType, T>>(
      params, [&](int warp, hopper::Storage<T>& shared) {
        if (warp == 0) {
          hopper::plan_jobs(params, maps, launch, shared);
        } else if (warp == 1) {
          load_keys(params, maps.keys[0][engine::kK], shared);
        } else if (warp == 2) {
          hopper::Loader<T, engine::kV>(params, maps, launch, shared).run();
        } else {
          hopper::store_jobs(maps, shared);
        }
      });
}

bool is_narrow(const engine::Shape& shape) { return shape.head_dim <= kNarrowTiling.head_dim; }

std::optional<engine::HopperPlan> plan_pass(const Context& context,
                                            const engine::EngineCall& call) {
  const HopperTiling& tiling = is_narrow(call.shape) ? kNarrowTiling : kWideTiling;
  const engine::KernelShape kernel{
      tiling.rows(), tiling.keys, gpu::device_info(context.device).multiprocessors,
      engine::tensor_cycles(tiling.rows(), tiling.keys, 2 * tiling.head_dim)};
  return engine::plan_for_hopper(
      context, call, {0, engine::make_schedule(call.shape, call.mask, kernel, call.limits())}, 1);
}

}  // namespace

bool can_mask(const Context& context, const engine::EngineCall& call) {
  return gpu::use_hopper(context.device) && call.shape.head_dim <= kWideTiling.head_dim &&
         plan_pass(context, call).has_value();
}

void launch_masked_pass(const Context& context, MaskedParams params) {
  const engine::HopperPlan plan = plan_pass(context, params).value();
  params.schedule = plan.schedule;
  gpu::check_cuda(cudaMemsetAsync(params.next_job, 0, sizeof(int), gpu::stream_of(context)));
  with_half_type(params.dtype, [&](auto type) {
    const auto launch = [&]<class T>(std::type_identity<T>) {
      gpu::launch(context, attend_masked<decltype(type)::value, T>,
                  {gpu::grid_size(plan.blocks), T::kThreads, sizeof(hopper::Storage<T>)}, {params},
                  plan.maps, plan.params);
    };
    is_narrow(params.shape) ? launch(std::type_identity<Tiling<kNarrowTiling>>{})
                            : launch(std::type_identity<Tiling<kWideTiling>>{});
  });
}

}  // namespace skiptile::topk
