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

  // How many of the job's tokens, from its first, follow no list.
  __device__ __forceinline__ int count_unlisted(const Work& work) const {
    const int tokens = work.queries.size();
    if (offsets != nullptr || mask.sequences.segments[work.sequence].keys.size() < dense_len)
      return tokens;
    return clamped<int64_t>(rules.dense_end() - first_position(work), 0, tokens);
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

// Follows the lists of a job's tokens along its tiles. A lane has every 32nd token. This one warp
// must keep ahead of the consumers, so a tile has few instructions and no wait for L2.
template <class T>
class Sights {
 public:
  using Rules = typename T::Rules;

  __device__ Sights(const Params& params, const Work& work)
      : params_(params),
        tokens_(gpu::uniform(work.queries.size())),
        first_position_(gpu::uniform(params.first_position(work))),
        unlisted_(gpu::uniform(params.count_unlisted(work))),
        lists_(params.lists.entries.address(gpu::uniform(work.kv_head),
                                            gpu::uniform(work.queries.begin))) {}

  // Returns the tile's marks.
  __device__ __forceinline__ unsigned describe(int first_key, Rules& rules) {
    if (unlisted_ == tokens_ && first_key + T::kKeys <= key_end(0)) return Rules::kAllSeen;
    const unsigned heads = params_.schedule.tile.heads.value();
    unsigned marks = 0;
#pragma unroll 1
    for (unsigned token = lane_index(); token < tokens_; token += gpu::kWarpSize) {
      const unsigned warps = (2U << (token * heads + heads - 1) / 16) - (1U << token * heads / 16);
#pragma unroll 1
      for (int box = 0; box < T::kKeys / kBlockKeys; ++box) {
        const int key = first_key + box * kBlockKeys;
        int seen = clamped(key_end(token) - key, 0, int{kBlockKeys});
        if (token >= unlisted_ && !chose(token, key)) seen = 0;
        rules.seen[box][token] = seen;
        if (seen > 0) marks |= warps * Rules::kSees;
        if (seen < kBlockKeys) marks |= warps * Rules::kMisses;
        if (seen > 0 && seen < kBlockKeys) marks |= Rules::kCutsBox;
      }
    }
    return __reduce_or_sync(gpu::kAllLanes, marks);
  }

 private:
  static constexpr int kCursorBits = 10;
  static constexpr int kSectorEntries = 8;
  static_assert(kMaxListed < 1 << kCursorBits && T::kRows / gpu::kWarpSize * kCursorBits <= 64,
                "a lane's cursors share a word");

  __device__ __forceinline__ int key_end(int token) const {
    const int end = first_position_ + token + 1;
    return params_.offsets != nullptr ? params_.rules.windows_in(end) : end;
  }

  __device__ __forceinline__ bool chose(unsigned token, int key) {
    const unsigned shift = token / gpu::kWarpSize * kCursorBits;
    const int last = params_.lists.count - 1;
    const int at = lesser<int>(cursors_ >> shift & ((1 << kCursorBits) - 1), last);
    const auto [block, inside] = params_.rules.block.divide(key);
    const auto* list = reinterpret_cast<const int32_t*>(lists_) + token * params_.lists.count;
    const bool is_listed = list[at] == block;
    ptx::prefetch_to_l1(list + lesser(at + kSectorEntries, last));
    const bool ends_block = inside + kBlockKeys == params_.rules.block.value();
    cursors_ += uint64_t{is_listed && ends_block} << shift;
    return is_listed;
  }

  const Params& params_;
  const unsigned tokens_;
  const int first_position_;
  const unsigned unlisted_;
  const char* const lists_;  // from the first token's
  uint64_t cursors_ = 0;
};

template <class T>
__device__ __forceinline__ void load_keys(const Params& params, const CUtensorMap& map,
                                          hopper::Storage<T>& shared) {
  gpu::await_previous_kernel();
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
      const unsigned marks = sights.describe(key, shared.rules[ring.stage]);
      if (ptx::elect_one()) {
        shared.rules[ring.stage].marks = marks;
        full.arrive_expecting(sizeof(typename T::KeyTileData));
        hopper::load_panels(shared.k[ring.stage], 0, map, full,
                            {job.work.runs[0].first_key + key, job.work.kv_head, 0}, false);
      } else {
        full.arrive();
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
  with_half_type(params.dtype, [&](auto type) {
    const auto launch = [&]<class T>(std::type_identity<T>) {
      gpu::launch_chained(context, true, attend_masked<decltype(type)::value, T>,
                          {gpu::grid_size(plan.blocks), T::kThreads, sizeof(hopper::Storage<T>)},
                          {params}, plan.maps, plan.params);
    };
    is_narrow(params.shape) ? launch(std::type_identity<Tiling<kNarrowTiling>>{})
                            : launch(std::type_identity<Tiling<kWideTiling>>{});
  });
}

}  // namespace skiptile::topk
