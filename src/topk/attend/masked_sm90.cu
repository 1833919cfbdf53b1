// The engine's kernel with a loader of k that tells each token how much of a tile it sees.
#include "attention/forward/hopper/producers.cuh"
#include "attention/forward/hopper/roles.cuh"
#include "topk/attend/masked.h"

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

enum Hiding { kNothing, kWholeBoxes, kSomeKeys };

// In its own register, where the compiler would copy the whole array.
__device__ __forceinline__ void hide_if(float& logit, bool is_hidden) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; @p mov.f32 %0, 0fFF800000; }"
               : "+f"(logit)
               : "r"(int{is_hidden}));
}

template <int kBoxes, int kTokens>
struct TokenRules {
  int steps;                      // a Hiding
  uint8_t seen[kBoxes][kTokens];  // of each 64 keys, from the first

  // Whether no row of a warp sees any key of the tile, so that it can skip the softmax.
  __device__ __forceinline__ bool blind(const engine::EngineParams& params, int first_row) const {
    static_assert(kBoxes <= 2, "half a warp reads each");
    const int token = params.schedule.tile.heads.quotient(first_row + lane_index() % 16);
    return __all_sync(gpu::kAllLanes, seen[lane_index() / 16 % kBoxes][token] == 0);
  }
};

template <bool, int kCount, int kBoxes, int kTokens>
__device__ __forceinline__ void apply_rules(float (&logits)[kCount],
                                            const engine::EngineParams& params,
                                            const Work& /*work*/,
                                            const TokenRules<kBoxes, kTokens>& rules, int steps,
                                            int first_row) {
  const Divisor& heads = params.schedule.tile.heads;
  const auto token = [&](int half) {
    return heads.quotient(first_row + engine::row_of_half(half));
  };
  const auto hide_where = [&](int box, auto is_hidden) {
#pragma unroll
    for (int value = 0; value < kCount / kBoxes; ++value) {
      hide_if(logits[box * kCount / kBoxes + value],
              is_hidden(engine::half_of(value), engine::column_step(value)));
    }
  };
#pragma unroll
  for (int box = 0; box < kBoxes; ++box) {
    const int seen[] = {rules.seen[box][token(0)], rules.seen[box][token(1)]};
    // Away from the diagonal, a token sees all of a block or none.
    if (steps == kWholeBoxes) {
      hide_where(box, [&](int half, int) { return seen[half] == 0; });
    } else {
      const int ends[] = {seen[0] - engine::first_column(), seen[1] - engine::first_column()};
      hide_where(box, [&](int half, int column) { return column >= ends[half]; });
    }
  }
}

template <HopperTiling kEntry>
using Tiling = hopper::Tiling<kEntry, engine::KeyFormat::kOwn,
                              TokenRules<kEntry.keys / kBlockKeys, kEntry.rows()>>;

// Follows the lists of a job's tokens along its tiles. A lane has every 32nd token.
template <class T>
class Sights {
 public:
  __device__ Sights(const Params& params, const Work& work)
      : params_(params), work_(work), first_position_(params.first_position(work)) {}

  // Returns the Hiding that this lane needs.
  __device__ __forceinline__ int describe(int first_key, typename T::Rules& rules) {
    const BlockRules& blocks = params_.rules;
    int hiding = kNothing;
#pragma unroll 1
    for (int token = lane_index(); token < work_.queries.size(); token += gpu::kWarpSize) {
      const int end = first_position_ + token + 1;
      const bool is_compressed = params_.offsets != nullptr;
      const bool has_list =
          !is_compressed && end > blocks.dense_end() &&
          params_.mask.sequences.segments[work_.sequence].keys.size() >= params_.dense_len;
#pragma unroll 1
      for (int box = 0; box < T::kKeys / kBlockKeys; ++box) {
        const int key = first_key + box * kBlockKeys;
        int seen =
            clamped((is_compressed ? blocks.windows_in(end) : end) - key, 0, int{kBlockKeys});
        if (has_list && !chose(token, key)) seen = 0;
        rules.seen[box][token] = seen;
        if (seen < kBlockKeys) hiding = greater<int>(hiding, seen == 0 ? kWholeBoxes : kSomeKeys);
      }
    }
    return hiding;
  }

 private:
  static constexpr int kCursorBits = 10;
  static_assert(kMaxListed < 1 << kCursorBits && T::kRows / gpu::kWarpSize * kCursorBits <= 64,
                "a lane's cursors share a word");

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
      typename T::Rules& rules = shared.rules[ring.stage];
      ptx::Barrier& full = shared.k_ring.full[ring.stage];
      shared.k_ring.empty[ring.stage].wait(ring.parity ^ 1);
      const int hiding = __reduce_max_sync(gpu::kAllLanes, sights.describe(key, rules));
      __syncwarp();
      if (ptx::elect_one()) {
        rules.steps = hiding;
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
  hopper::take_roles<kType, T>(params, [&](int warp, hopper::Storage<T>& shared) {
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
