#include "attention/forward/tilings.h"

#include <iterator>

namespace skiptile::attention {
namespace {

constexpr int kLeastPageKeys = 8;
constexpr float kChainedJobCycles = 1800;

bool serves(const HopperTiling& tiling, const Shape& shape, int block_size) {
  return tiling.head_dim >= shape.head_dim && tiling.value_dim >= shape.value_dim &&
         block_size % tiling.rows() == 0 && block_size % tiling.keys == 0;
}

}  // namespace

std::optional<HopperChoice> choose_hopper_tiling(const Shape& shape, const Mask& mask,
                                                 int multiprocessors,
                                                 const ScheduleLimits& limits) {
  if (limits.page_size % kLeastPageKeys != 0) return std::nullopt;
  std::optional<HopperChoice> best;
  int narrowest = 0;
  const auto tilings = tilings_for(limits.format);
  for (int index = 0; index < std::ssize(tilings); ++index) {
    const HopperTiling& tiling = tilings[index];
    if (!serves(tiling, shape, mask.sequences.block_size)) continue;
    if (limits.scales_logits && !tiling.has(HopperTiling::kScales)) continue;
    const int channels = tiling.head_dim + tiling.value_dim;
    if (!best) narrowest = channels;
    // A wider kernel can win only by wasting fewer rows, and cannot read narrower blocks.
    if (channels > narrowest &&
        (limits.format != KeyFormat::kOwn || tilings[best->tiling].consumers <= tiling.consumers))
      continue;
    const int blocks = tiling.blocks_per_multiprocessor();
    const float cycles = tensor_cycles(tiling.rows() * blocks, tiling.keys, channels);
    KernelShape kernel{tiling.rows(), tiling.keys, multiprocessors * blocks,
                       cycles / tiling.efficiency};
    if (tiling.has(HopperTiling::kChainsJobs)) kernel.job_cycles = kChainedJobCycles;
    Schedule schedule = make_schedule(shape, mask, kernel, limits);
    if (blocks > 1 && schedule.splits > 1 && schedule.works <= multiprocessors / 2) {
      // One block keeps the memory busy. That leaves room for the merge to start early.
      kernel.resident = multiprocessors;
      kernel.tile_cycles /= static_cast<float>(blocks);
      schedule = make_schedule(shape, mask, kernel, limits);
    }
    if (!best || schedule.cycles < best->schedule.cycles) best = {index, schedule};
  }
  return best;
}

}  // namespace skiptile::attention
