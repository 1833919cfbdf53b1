#include "attention/forward/hopper.cuh"
#include "attention/forward/key_map.cuh"
#include "cuda/launch.cuh"

namespace skiptile::attention {
namespace {

constexpr int kLongStreamKeys = 2048;

bool map_keys(const EngineCall& call, int box_keys, TensorMaps& maps) {
  const Heads* operands[2][2] = {{&call.k, &call.v}, {&call.placed_k, &call.placed_v}};
  if (call.quantised.present()) return true;
  Shape shape = call.shape;
  if (call.paged()) shape.batch = call.paging.pages;
  for (int placed = 0; placed <= (call.mask.kind == Mask::Kind::kBand); ++placed) {
    for (const int operand : {kK, kV}) {
      shape.head_dim = operand == kK ? call.shape.head_dim : call.shape.value_dim;
      Heads heads = *operands[placed][operand];
      if (call.key_dtype == DType::kFloat8E4M3) {  // TMA sees pairs of them
        shape.head_dim /= 2;
        for (int64_t* stride : {&heads.batch_stride, &heads.token_stride, &heads.head_stride})
          *stride /= 2;
      }
      if (!make_key_map(heads, shape, box_keys, maps.keys[placed][operand])) return false;
    }
  }
  return true;
}

// Its coordinates are (channel, head, token, batch), so that a box has the order of a tile's rows.
bool map_rows(const Heads& rows, int channels, const Shape& shape, const TileSize& tile,
              CUtensorMap& map) {
  return map_heads(rows, {channels, shape.heads, shape.queries, shape.batch},
                   {rows.head_stride, rows.token_stride, rows.batch_stride}, tile.heads.value(),
                   tile.queries, map);
}

}  // namespace

std::optional<HopperPlan> plan_for_hopper(const Context& context, const EngineCall& call) {
  const int multiprocessors = gpu::device_info(context.device).multiprocessors;
  const auto choice = choose_hopper_tiling(call.shape, call.mask, multiprocessors, call.limits());
  if (!choice) return std::nullopt;
  const HopperTiling& tiling = tilings_for(call.limits().format)[choice->tiling];
  return plan_for_hopper(context, call, *choice, tiling.blocks_per_multiprocessor());
}

std::optional<HopperPlan> plan_for_hopper(const Context& context, const EngineCall& call,
                                          const HopperChoice& choice, int resident) {
  HopperPlan plan{choice};
  const TileSize& tile = plan.schedule.tile;
  const int box_keys = call.paged() ? tile.key_alignment : tile.keys;
  if (!map_keys(call, box_keys, plan.maps)) return std::nullopt;
  const int jobs = plan.schedule.jobs();
  const Shape& shape = call.shape;
  const SequenceMask& sequences = call.mask.sequences;
  const bool streams_keys = plan.schedule.works == int64_t{sequences.count} * shape.kv_heads;
  // Long reads from DRAM go a little faster in fewer streams.
  const int blocks = streams_keys && sequences.longest_keys >= kLongStreamKeys ? 1 : resident;
  plan.blocks = lesser(jobs, gpu::device_info(context.device).multiprocessors * blocks);
  plan.params = {.jobs = jobs,
                 .box_keys = box_keys,
                 .has_query_map = !call.negate_q &&
                                  map_rows(call.q, shape.head_dim, shape, tile, plan.maps.queries),
                 .has_out_map = map_rows(call.out, shape.value_dim, shape, tile, plan.maps.out),
                 .streams_keys = streams_keys,
                 .plans_early = !call.mask.reads_memory() && call.gate.word == nullptr &&
                                !call.quantised.present(),
                 .edits_logits = call.edits.scales || call.edits.masks(false),
                 .draws = plan.schedule.uneven && jobs > plan.blocks};
  return plan;
}

void launch_hopper(const Context& context, const EngineCall& call, const HopperPlan& plan) {
  const bool clears = plan.params.draws && !call.needs_preparing();
  if (clears)
    gpu::check_cuda(cudaMemsetAsync(call.next_job, 0, sizeof(int), gpu::stream_of(context)));
  const KeyFormat format = call.limits().format;
  if (format == KeyFormat::kQuantised) {
    return launch_hopper_kernel<DType::kInt8, KeyFormat::kQuantised>(context, call, plan, !clears);
  }
  if (format == KeyFormat::kFloat8) {
    return launch_hopper_kernel<DType::kFloat16, KeyFormat::kFloat8>(context, call, plan, !clears);
  }
  with_half_type(call.dtype, [&](auto type) {
    launch_hopper_kernel<type.value, KeyFormat::kOwn>(context, call, plan, !clears);
  });
}

}  // namespace skiptile::attention
