// What both GPU kernels do with a list.
#pragma once

#include "attention/lists/lists.h"
#include "attention/softmax/softmax.cuh"

namespace skiptile::attention {

// A whole warp calls this.
template <int kKeys>
__device__ __forceinline__ int count_tiles(const ListParams& params, const Work& work) {
  const uint32_t* list = params.list_of(work);
  int blocks = 0;
  for (int word = lane_index(); word < params.list_words; word += gpu::kWarpSize) {
    blocks += count_bits(list[word]);
  }
  return ListWalk<kKeys>::tile_count(__reduce_add_sync(gpu::kAllLanes, blocks), *params.key_count);
}

template <DType, bool, int kCount>
__device__ __forceinline__ void apply_rules(float (&logits)[kCount], const EngineParams& params,
                                            const Work& /*work*/, const ListRules& rules, int steps,
                                            int /*first_row*/) {
  if (steps == ListRules::kShort) {
    const int end = rules.keys - first_column();
    hide_from(logits, {end, end});
  } else if (steps == ListRules::kSummaries) {
    static_assert(kRunKeys == 32 && kBlockRuns == 2, "a thread's pair of columns is one block");
    const float log_of_run = __fdividef(5, params.log2_scale);
    const uint32_t hidden[] = {rules.hidden[0] >> lane_index() % 4,
                               rules.hidden[1] >> lane_index() % 4};
#pragma unroll
    for (int value = 0; value < kCount; ++value) {
      const int block = value / 4 * 4;
      const bool hides = (hidden[block / kWordBlocks] >> block % kWordBlocks & 1) != 0;
      // In place, or the compiler would keep a second copy of the logits.
      asm volatile("add.f32 %0, %0, %1;"
                   : "+f"(logits[value])
                   : "f"(hides ? -kInfinity : log_of_run));
    }
  }
}

}  // namespace skiptile::attention
