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
  return ListWalk<kKeys>::tile_count(__reduce_add_sync(gpu::kAllLanes, blocks), *params.sight);
}

// Hides, in one of a thread's rows, the columns of a box that have no bit in `seen`.
template <class T, int kCount>
__device__ __forceinline__ void hide_unseen(T (&logits)[kCount], int box, int half, uint64_t seen) {
  seen >>= first_column();
#pragma unroll
  for (int value = 0; value < kCount; ++value) {
    if (half_of(value) != half || column_step(value) / kBlockKeys != box) continue;
    if ((seen >> column_step(value) % kBlockKeys & 1) == 0) logits[value] = kHidden<T>;
  }
}

// With kOnlyHides, the caller adds log2_count().
template <bool, bool kOnlyHides = false, class T, int kCount>
__device__ __forceinline__ void apply_rules(T (&logits)[kCount], const EngineParams& params,
                                            const Work& /*work*/, const ListRules& rules, int steps,
                                            int first_row) {
  constexpr int kBoxes = 2 * kCount / kBlockKeys;
  if (steps == ListRules::kHide) {
#pragma unroll
    for (int at = 0; at < 2 * kBoxes; ++at) {
      const auto [shown, reach] = rules.boxes[at / 2];
      hide_unseen(logits, at / 2, at % 2,
                  shown & Sight::lowest(reach + first_row + row_of_half(at % 2)));
    }
  } else if (steps == ListRules::kSummaries) {
    static_assert(kRunKeys == 32 && kBlockRuns == 2, "a thread's pair of columns is one block");
    const float log_of_run = __fdividef(ListRules::log2_count(steps), params.log2_scale);
    const uint32_t shown[] = {
        static_cast<uint32_t>(rules.boxes[0].shown) >> lane_index() % 4,
        static_cast<uint32_t>(rules.boxes[kBoxes - 1].shown) >> lane_index() % 4};
#pragma unroll
    for (int value = 0; value < kCount; ++value) {
      const int block = value / 4 * 4;
      const bool hides = (shown[block / kWordBlocks] >> block % kWordBlocks & 1) == 0;
      if constexpr (kOnlyHides) {
        if (hides) logits[value] = kHidden<T>;
      } else {
        // In place, or the compiler would keep a second copy of the logits.
        asm volatile("add.f32 %0, %0, %1;"
                     : "+f"(logits[value])
                     : "f"(hides ? -kInfinity : log_of_run));
      }
    }
  }
}

}  // namespace skiptile::attention
